//! A guest from its start to its removal. Each step runs whatever became of the one before.

use super::shortages::Shortages;
use crate::host::Host;
use crate::options::Options;
use crate::options::container::RuntimeName;
use crate::progress;
use anyhow::{Context, Result};
use awf_protocol::message::{Exit, Job, Troubles};
use awf_runtime::artifact::Declared;
use awf_runtime::vm::{Engine, Settings, Snapshots, VirtualMachine};
use awf_runtime::{
    Cleanup, Ending, Inquiry, Interruptions, Keeper, Namespace, Remains, Runtime, Sandbox, Session,
};
use awf_sys::signal::Signals;
use awf_workspace::Transaction;
use std::fs::{self, DirBuilder, File};
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::time::Duration;

pub fn preflight(
    host: &Host,
    options: &Options,
    name: RuntimeName,
    workspace: &Path,
) -> Result<Box<dyn Runtime>> {
    let Some(settings) = options.machine(name) else {
        return Ok(Box::new(match name {
            RuntimeName::Gvisor => Namespace::on_gvisor(&host.caller, workspace)?,
            RuntimeName::Sbx => anyhow::bail!(
                "sbx needs Docker Sandboxes; the firecracker runtime is a microVM too"
            ),
            _ => Namespace::default(),
        }));
    };
    Ok(Box::new(machine(host, options, settings, workspace)?))
}

pub fn machine(
    host: &Host,
    options: &Options,
    mut settings: Settings,
    workspace: &Path,
) -> Result<VirtualMachine> {
    let verifier = host.verifier();
    if options.firecracker.warm_start && matches!(settings.engine, Engine::Firecracker { .. }) {
        let (dir, verified) = (host.data_dir.join("snapshots"), verifier.memory.clone());
        settings.snapshots = Some(Snapshots { dir, verified });
    }
    if let Some(image) = options.container.image(host)? {
        let name = "the image".to_owned();
        let (path, sha256) = (Some(image.path), Some(image.sha256));
        settings.rootfs = Declared { name, path, sha256, ..settings.rootfs };
        settings.root_filesystem = image.filesystem;
    }
    Ok(VirtualMachine::preflight(settings, &verifier, workspace)?)
}

pub struct Guest {
    runtime: Box<dyn Runtime>,
    keeper: Keeper,
    sockets: Vec<OwnedFd>,
    session: Option<Session>,
    time_limit: Option<Duration>,
    keep: bool,
    diagnose: bool,
    went_well: bool,
    /// Only some of the work is read, so the scratch space stays.
    is_partial: bool,
    shortages: Shortages,
    ended: Ended,
}

/// What became of the guest's work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Work {
    /// The command never started.
    #[default]
    None,
    /// It is only in the scratch space, for `awf recover`.
    Stranded,
    Safe,
}

#[derive(Default)]
pub struct Ended {
    pub work: Work,
    pub ending: Option<Ending>,
    pub remains: Remains,
    /// What the host ran short of.
    pub shortages: Troubles,
    /// What went wrong after the command had ended.
    pub errors: Vec<anyhow::Error>,
}

impl Guest {
    /// Forks the keeper, and gives up this process's own privilege.
    pub fn set_up(
        host: &Host,
        options: &Options,
        mut runtime: Box<dyn Runtime>,
        sandbox: &Sandbox<'_>,
    ) -> Result<Self> {
        let (keeper, sockets) = Keeper::start(&host.caller, runtime.plan(sandbox)?)?;
        host.caller.give_up_root()?;
        awf_sys::process::protect_memory()?;
        let minutes = options.container.agent_timeout;
        let keep = options.container.keep_containers;
        let diagnose = keep || options.logging.diagnostic_logs;
        let work = if sandbox.recovering { Work::Stranded } else { Work::None };
        Ok(Self {
            runtime,
            keeper,
            sockets,
            session: None,
            time_limit: minutes.map(|minutes| Duration::from_mins(minutes.get().into())),
            keep,
            diagnose,
            went_well: false,
            is_partial: !sandbox.only.is_empty(),
            shortages: Shortages::watch(&host.state_dir),
            ended: Ended { work, ..Ended::default() },
        })
    }

    /// The listening sockets for the gateway.
    pub fn take_sockets(&mut self) -> Vec<OwnedFd> {
        std::mem::take(&mut self.sockets)
    }

    pub fn start(
        &mut self,
        sandbox: &mut Sandbox<'_>,
        signals: &Signals,
    ) -> awf_runtime::Result<()> {
        let connection = self.runtime.start(sandbox, &self.keeper, signals)?;
        self.session = connection.map(Session::open).transpose()?;
        Ok(())
    }

    pub fn execute(
        &mut self,
        sandbox: &mut Sandbox<'_>,
        mut job: Job,
        interruptions: Interruptions,
    ) -> awf_runtime::Result<Exit> {
        progress::show("Starting the guest", || self.start(sandbox, &interruptions.signals))?;
        let session = self.session.as_mut().ok_or(awf_protocol::Error::Closed)?;
        job.watch = self.runtime.watch(sandbox);
        sandbox.transaction.expect_work()?;
        let exit = session.execute(job, self.time_limit, interruptions);
        self.ended.ending = Some(session.ending().clone());
        self.ended.work = if session.has_started() { Work::Stranded } else { Work::None };
        self.went_well = exit.is_ok() && *session.ending() == Ending::Finished;
        exit
    }

    /// Stores the guest's changes, if it `has_changes` to give and can still give them.
    pub fn collect(&mut self, transaction: &mut Transaction, has_changes: bool) {
        if self.ended.work != Work::Stranded {
            return;
        }
        let mut receive = || {
            if has_changes {
                let mut stream = self.runtime.changes(&self.keeper, self.session.as_ref())?;
                transaction.receive(&mut stream, &self.runtime.upper_layers())?;
                if transaction.shares_files() {
                    self.runtime.await_end(&self.keeper)?;
                }
            }
            anyhow::Ok(())
        };
        match progress::show("Reading the changes", &mut receive) {
            Ok(()) => self.ended.work = Work::Safe,
            Err(error) => {
                let cause =
                    self.session.as_ref().and_then(Session::complaint).map_or(error, Into::into);
                self.ended.errors.push(cause.context("cannot read the guest's changes"));
            }
        }
    }

    pub fn shut_down(mut self, audit_dir: &Path) -> Ended {
        let mut ended = self.ended;
        ended.shortages = self.shortages.found();
        let inquiry = if self.diagnose {
            Inquiry::Diagnostics
        } else if self.went_well && ended.work != Work::Stranded {
            Inquiry::None
        } else {
            // This also waits for the VMM's end, and a recovery needs the disks to itself.
            Inquiry::LastWords
        };
        match self.runtime.stop(&self.keeper, inquiry) {
            Ok(remains) => ended.remains = remains,
            Err(error) => ended.errors.push(error.into()),
        }
        let dir = audit_dir.join(self.runtime.name());
        ended.errors.extend(save_diagnostics(&dir, &ended.remains.diagnostics).err());
        let cleanup = Cleanup {
            work_is_safe: ended.work != Work::Stranded && !self.is_partial,
            keep: self.keep,
        };
        ended.errors.extend(self.keeper.finish(cleanup).context("cannot clean up").err());
        for (what, place) in ended.remains.keepable.iter().filter(|_| self.keep) {
            tracing::info!("[{}] Preserved {what}: {place}", self.runtime.name());
        }
        ended
    }
}

fn save_diagnostics(dir: &Path, files: &[(&str, Vec<u8>)]) -> Result<()> {
    for (name, contents) in files {
        let path = dir.join(name);
        let save = || {
            DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
            // What an earlier run left under this name may have any mode, or be a link.
            let _ = fs::remove_file(&path);
            File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(&path)?
                .write_all(contents)
        };
        save().with_context(|| format!("cannot write {}", path.display()))?;
    }
    if !files.is_empty() {
        tracing::info!("Diagnostics are in {}", dir.display());
    }
    Ok(())
}
