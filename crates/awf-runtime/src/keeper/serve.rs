//! The keeper process. It parses nothing that a guest wrote.

use super::{Cleanup, Plan, Reply, Request, network};
use crate::{Problems, Result, host};
use awf_sys::caller::Caller;
use awf_sys::cgroup::Cgroup;
use awf_sys::channel::Channel;
use awf_sys::fs::remove_tree;
use awf_sys::process::{self, Child, fork};
use awf_sys::{Context, chain, confine};
use rustix::process::Signal;
use rustix::thread::UnshareFlags;
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::time::Duration;

/// Where the exporter is filed among the plan's programs.
const EXPORTER: usize = usize::MAX;

struct State<'a> {
    caller: &'a Caller,
    plan: &'a Plan,
    children: BTreeMap<usize, Child>,
}

pub(super) fn serve(caller: &Caller, plan: &Plan, channel: &Channel) -> u8 {
    let mut state = State { caller, plan, children: BTreeMap::new() };
    let answer = |result: Result<(Vec<u8>, Vec<OwnedFd>)>| {
        let (reply, fds): (Reply, _) = match result {
            Ok((bytes, fds)) => (Ok(bytes), fds),
            Err(error) => (Err(chain(&error)), Vec::new()),
        };
        // If the run is gone, the next receive says so.
        let _ = channel.send(&reply, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>());
    };
    let sockets = state.settle_in();
    let settled = sockets.is_ok();
    answer(sockets.map(|sockets| (Vec::new(), sockets)));
    // The run has work of its own meanwhile. It hears of a failure when it asks for a launch.
    let mut prepared = if settled { state.prepare() } else { Ok(()) };

    while let Some(Ok(Some((request, fds)))) = settled.then(|| channel.receive()) {
        let nothing = |()| (Vec::new(), Vec::new());
        match request {
            Request::Launch(_) if prepared.is_err() => {
                answer(prepared.map(nothing));
                prepared = Err("the sandbox could not be prepared".to_owned().into());
            }
            Request::Launch(index) => answer(state.launch(index, fds).map(|fd| (vec![], vec![fd]))),
            Request::Stop(index, grace) => answer(state.stop(index, grace).map(nothing)),
            Request::Export => answer(state.export(fds).map(nothing)),
            Request::DescribeNetwork => answer(Ok((network::describe(plan), Vec::new()))),
            Request::Finish(cleanup) => {
                answer(state.release(cleanup).map(nothing));
                return state.discard(cleanup).is_err().into();
            }
        }
    }
    let released = state.release(Cleanup::default());
    state.discard(Cleanup::default()).and(released).is_err().into()
}

impl State<'_> {
    fn settle_in(&self) -> Result<Vec<OwnedFd>> {
        rustix::process::setsid().to("leave the caller's session")?;
        // Whoever reads the run's output must not have to wait for the keeper.
        let null = File::options().read(true).write(true).open("/dev/null").to("open /dev/null")?;
        rustix::stdio::dup2_stdin(&null)
            .and_then(|()| rustix::stdio::dup2_stdout(&null))
            .and_then(|()| rustix::stdio::dup2_stderr(&null))
            .to("detach the keeper")?;
        let explain = |error| host::explain_namespaces(self.caller, &chain(&error));
        if !self.caller.has_root() {
            awf_sys::userns::map_self(self.caller.ids, self.caller.ids).map_err(explain)?;
        }
        process::yield_memory_first()?;
        process::protect_memory()?;
        network::create(self.plan).map_err(explain)?;
        Ok(network::listen(&self.plan.endpoints)?)
    }

    fn prepare(&self) -> Result<()> {
        self.plan.cgroup.as_ref().map(Cgroup::create).transpose()?;
        self.plan.tap.as_ref().map_or(Ok(()), |tap| tap.create(self.plan))
    }

    fn launch(&mut self, index: usize, fds: Vec<OwnedFd>) -> Result<OwnedFd> {
        let launch = self.plan.launches.get(index).filter(|_| !self.children.contains_key(&index));
        let launch = launch.ok_or_else(|| format!("program {index} is not due to start"))?;
        let child = launch.spawn(fds, self.plan.cgroup.as_ref().filter(|_| index == 0))?;
        let watch = child.as_fd().try_clone_to_owned().to("share a process");
        self.children.insert(index, child);
        Ok(watch?)
    }

    fn stop(&mut self, index: usize, grace: Duration) -> Result<()> {
        self.children.remove(&index).map(|child| child.stop(grace)).transpose()?;
        Ok(())
    }

    /// Forks a reader of the upper layers. Only the keeper's rights can read all that is in them.
    fn export(&mut self, fds: Vec<OwnedFd>) -> Result<()> {
        let keep: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).collect();
        let [stream, errors] = <[OwnedFd; 2]>::try_from(fds)
            .map_err(|_| "an export takes two descriptors".to_owned())?;
        let overlays = &self.plan.overlays;
        let export = move || -> std::result::Result<(), Box<dyn std::error::Error>> {
            let layers = overlays.iter().flat_map(|o| o.lowers.iter().chain([&o.upper]).cloned());
            confine::restrict_files(&layers.collect::<Vec<_>>(), &[])?;
            process::raise_file_limit()?;
            let mut stream = BufWriter::with_capacity(128 << 10, File::from(stream));
            awf_changes::export(overlays, &mut stream)?;
            Ok(stream.flush()?)
        };
        let exporter = fork(UnshareFlags::empty(), &keep, move || {
            let report = |error: Box<dyn std::error::Error>| {
                File::from(errors).write_all(chain(&*error).as_bytes())
            };
            export().map_err(report).is_err().into()
        })?;
        self.children.insert(EXPORTER, exporter);
        Ok(())
    }

    /// The part of the clean-up that the run waits for. It runs every step, whichever fail.
    fn release(&mut self, cleanup: Cleanup) -> Result<()> {
        let Plan { scratch, throwaway, cgroup, .. } = self.plan;
        let mut problems = Problems::default();
        let mut step = |result: awf_sys::Result<()>| problems.check(result.map_err(|e| chain(&e)));
        for child in self.children.values() {
            step(child.signal(Signal::KILL));
        }
        // A run that did not wait for its guest's end does not wait for the cgroup's either.
        if let Some(cgroup) = cgroup.as_ref().filter(|_| !self.children.contains_key(&0)) {
            step(cgroup.remove());
        }
        if (cleanup.work_is_safe || !self.plan.work_mark.exists()) && scratch.exists() {
            let moved = fs::create_dir_all(throwaway)
                .and_then(|()| fs::rename(scratch, throwaway.join("images")));
            step(moved.to("release the scratch space"));
        }
        if cleanup.keep {
            step(self.plan.namespace_name.as_deref().map_or(Ok(()), network::keep));
        } else if let Some(dir) = &self.plan.run_dir {
            step(self.reap().and_then(|()| remove_tree(dir)));
        }
        Ok(problems.finish()?)
    }

    /// The rest, which can take long on a large tree or a slow disk. If it fails, `awf clean` tries
    /// again and says why.
    fn discard(&mut self, cleanup: Cleanup) -> Result<()> {
        self.reap()?;
        self.plan.cgroup.as_ref().map(Cgroup::remove).transpose()?;
        Ok(if cleanup.keep { Ok(()) } else { remove_tree(&self.plan.throwaway) }?)
    }

    fn reap(&mut self) -> awf_sys::Result<()> {
        std::mem::take(&mut self.children)
            .into_values()
            .try_for_each(|child| child.wait().map(drop))
    }
}
