//! The gateway's process: in the host's network namespace, and able to write only its open logs.

use anyhow::{Context, Result, anyhow};
use awf_gateway::{Gateway, Summary};
use awf_sys::caller::{Caller, become_user};
use awf_sys::process::{Child, fork_without};
use awf_sys::userns::IdMap;
use std::io::{self, PipeReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

pub struct GatewayProcess {
    _process: Child,
    control: UnixStream,
    summary: PipeReader,
}

impl GatewayProcess {
    pub fn start(gateway: Gateway, sockets: Vec<OwnedFd>, caller: &Caller) -> Result<Self> {
        let (control, stop) = UnixStream::pair()?;
        let (summary, writer) = io::pipe()?;
        let serve = move || -> Result<Summary> {
            let mut readable: Vec<PathBuf> =
                ["/etc", "/usr", "/lib", "/lib64"].map(Into::into).into();
            readable.extend(gateway.read_paths());
            rustix::process::setsid()?;
            if caller.ids.uid == 0 {
                become_user(IdMap::NOBODY)?;
            }
            awf_sys::process::protect_memory()?;
            awf_sys::process::prefer_throughput();
            awf_sys::confine::restrict_files(&readable, &[])?;
            Ok(gateway.serve(sockets, stop)?)
        };
        let (process, (control, summary)) = fork_without((control, summary), move || {
            let outcome = serve().map_err(|error| format!("{error:#}"));
            serde_json::to_writer(io::BufWriter::new(writer), &outcome).is_err().into()
        })?;
        Ok(Self { _process: process, control, summary })
    }

    /// Where the gateway says that the run should end.
    pub fn reasons(&self) -> Result<UnixStream> {
        Ok(self.control.try_clone()?)
    }

    pub fn ask_to_stop(&self) {
        // If it has died, the missing summary says so.
        let _ = self.control.shutdown(Shutdown::Write);
    }

    /// Waits until the logs are written.
    pub fn summary(self) -> Result<Summary> {
        let text = io::read_to_string(self.summary)?;
        let outcome: Result<Summary, String> =
            serde_json::from_str(&text).ok().context("the gateway died")?;
        outcome.map_err(|reason| anyhow!("the gateway failed: {reason}"))
    }
}
