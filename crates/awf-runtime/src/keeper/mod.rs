//! The run's handle on its keeper.
//!
//! The keeper is the one process with privilege. It is process 1 of a pid namespace that holds the
//! guest, so nothing outlives it, and it cleans up as soon as the run is gone. It takes its plan
//! along when it is forked; afterwards the run can only pick steps from it.

mod network;
mod serve;

pub(crate) use network::{
    GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, LINK_PREFIX, TAP, Tap, forget_namespace,
};

use crate::{Error, Result, Sandbox, host};
use awf_gateway::Endpoint;
use awf_sys::caller::Caller;
use awf_sys::cgroup::Cgroup;
use awf_sys::channel::Channel;
use awf_sys::launch::Launch;
use awf_sys::process::{Child, fork};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

/// Everything that the keeper may be asked to do.
#[derive(Default)]
pub struct Plan {
    pub(crate) endpoints: Vec<Endpoint>,
    pub(crate) local_ranges: Vec<(Ipv4Addr, u8)>,
    pub(crate) tap: Option<Tap>,
    /// The guest, then its helpers. The cgroup holds the guest.
    pub(crate) launches: Vec<Launch>,
    pub(crate) cgroup: Option<Cgroup>,
    /// The layers that the keeper's exporter reads.
    pub(crate) overlays: Vec<awf_changes::Overlay>,
    pub(crate) scratch: PathBuf,
    /// If the run dies while this exists, `scratch` stays.
    pub(crate) work_mark: PathBuf,
    /// Removed after the run has been answered.
    pub(crate) throwaway: PathBuf,
    /// Removed before that.
    pub(crate) run_dir: Option<PathBuf>,
    /// The name under which the network namespace can be kept.
    pub(crate) namespace_name: Option<String>,
}

impl Plan {
    pub(crate) fn new(sandbox: &Sandbox<'_>) -> Self {
        Self {
            endpoints: sandbox.endpoints.to_vec(),
            local_ranges: sandbox.local_ranges.to_vec(),
            scratch: sandbox.transaction.scratch(),
            work_mark: sandbox.transaction.work_mark(),
            throwaway: sandbox.throwaway(),
            ..Self::default()
        }
    }
}

/// What the run leaves when it ends in good order.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Cleanup {
    /// The guest's changes are stored, so its scratch space can go.
    pub work_is_safe: bool,
    /// Leave everything for inspection.
    pub keep: bool,
}

#[derive(Debug, Serialize, Deserialize)]
enum Request {
    Launch(usize),
    Stop(usize, Duration),
    Export,
    DescribeNetwork,
    Finish(Cleanup),
}

type Reply = std::result::Result<Vec<u8>, String>;

pub struct Keeper {
    channel: Channel,
    process: Child,
}

impl Keeper {
    /// Forks the keeper, and returns it with the sockets for the plan's endpoints.
    pub fn start(caller: &Caller, plan: Plan) -> Result<(Self, Vec<OwnedFd>)> {
        let (channel, theirs) = Channel::pair()?;
        let mut namespaces = UnshareFlags::NEWPID | UnshareFlags::NEWNET;
        namespaces.set(UnshareFlags::NEWUSER, !caller.has_root());
        let keep = [theirs.as_fd().as_raw_fd()];
        let serve = move || serve::serve(caller, &plan, &theirs);
        let process = caller
            .privileged(|| fork(namespaces, &keep, serve))?
            .map_err(|error| host::explain_namespaces(caller, &awf_sys::chain(&error)))?;
        let keeper = Self { channel, process };
        match keeper.reply() {
            Ok((_, sockets)) => Ok((keeper, sockets)),
            Err(error) => {
                keeper.process.wait()?;
                Err(error)
            }
        }
    }

    /// Starts one of the plan's programs. The result is readable once that has exited.
    pub(crate) fn launch(&self, index: usize, fds: &[BorrowedFd<'_>]) -> Result<OwnedFd> {
        let (_, mut fds) = self.ask(&Request::Launch(index), fds)?;
        fds.pop().ok_or_else(|| Error::Keeper("the keeper sent no process".into()))
    }

    /// Ends a program, if it was started: first SIGTERM, and after `grace` SIGKILL.
    pub(crate) fn stop(&self, index: usize, grace: Duration) -> Result<()> {
        self.ask(&Request::Stop(index, grace), &[]).map(drop)
    }

    /// Has the change stream written to `stream`, and any error to `errors`.
    pub(crate) fn export(&self, stream: BorrowedFd<'_>, errors: BorrowedFd<'_>) -> Result<()> {
        self.ask(&Request::Export, &[stream, errors]).map(drop)
    }

    pub(crate) fn describe_network(&self) -> Result<Vec<u8>> {
        Ok(self.ask(&Request::DescribeNetwork, &[])?.0)
    }

    /// Cleans up, and reports every step of that which failed.
    pub fn finish(self, cleanup: Cleanup) -> Result<()> {
        self.ask(&Request::Finish(cleanup), &[]).map(drop)
    }

    fn ask(&self, request: &Request, fds: &[BorrowedFd<'_>]) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        // If the keeper is gone, the missing reply says so.
        let _ = self.channel.send(request, fds);
        self.reply()
    }

    fn reply(&self) -> Result<(Vec<u8>, Vec<OwnedFd>)> {
        match self.channel.receive::<Reply>()? {
            Some((reply, fds)) => Ok((reply.map_err(Error::Keeper)?, fds)),
            None => Err(Error::Keeper("the keeper died; `awf clean` removes what it left".into())),
        }
    }
}
