//! The launcher: the one way in which AWF starts a confined program.

use crate::mount::{Namespaces, enter_with};
use crate::process::{Child, fork};
use crate::userns::IdMap;
use crate::view::View;
use crate::{
    Context, Ids, Result, caller, cgroup::Cgroup, chain, checked, confine, seccomp, signal,
};
use rustix::thread::{self, LinkNameSpaceType, UnshareFlags};
use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

/// A program and its confinement. It gets new mount, pid, IPC, UTS and cgroup namespaces, its own
/// session, `no_new_privs` and an empty environment, and shares the launcher's network namespace.
#[derive(Clone, Debug)]
pub struct Launch {
    /// A path inside `view`.
    pub program: PathBuf,
    pub args: Vec<OsString>,
    pub view: View,
    pub identity: Identity,
    pub filter: Option<seccomp::Profile>,
}

#[derive(Clone, Copy, Debug)]
pub enum Identity {
    /// The launcher's own user, without capabilities.
    Same,
    /// Another user, without capabilities or other groups. Needs root.
    User(Ids),
    /// These ids inside a user namespace with this map, without capabilities. Needs root.
    Mapped(IdMap, Ids),
    /// Root of a user namespace in which only these host ids, or the launcher's own, exist. That
    /// namespace owns none of the others.
    NamespaceRoot(Option<Ids>),
    /// Still root, for a program that drops privilege itself.
    Root,
}

impl Launch {
    /// Starts the program, with `fds` as its descriptors 0, 1, 2 and so on. It is process 1 of its
    /// pid namespace, so its descendants end with it.
    pub fn spawn(&self, fds: Vec<OwnedFd>, cgroup: Option<&Cgroup>) -> Result<Child> {
        let (mut failure, mut report) = io::pipe().to("create a pipe")?;
        let keep: Vec<_> = fds.iter().map(AsRawFd::as_raw_fd).chain([report.as_raw_fd()]).collect();
        let namespaces = UnshareFlags::NEWNS
            | UnshareFlags::NEWPID
            | UnshareFlags::NEWIPC
            | UnshareFlags::NEWUTS;
        let child = fork(namespaces, &keep, move || {
            // Clear of the numbers that `fds` will take.
            if let Ok(moved) = rustix::io::fcntl_dupfd_cloexec(&report, 64) {
                report = moved.into();
            }
            let Err(error) = self.become_program(&fds, cgroup);
            report.write_all(chain(&error).as_bytes()).map_or(126, |()| 127)
        })?;
        let mut message = String::new();
        failure.read_to_string(&mut message).to("hear from a child")?;
        if message.is_empty() {
            return Ok(child);
        }
        child.wait()?;
        Err(io::Error::other(message)).to(format_args!("start {}", self.program.display()))
    }

    fn become_program(&self, fds: &[OwnedFd], cgroup: Option<&Cgroup>) -> Result<Infallible> {
        rustix::process::setsid().to("start a session")?;
        cgroup.map(Cgroup::join).transpose()?;
        // SAFETY: a new cgroup namespace does not affect descriptors or memory.
        unsafe { thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }.to("hide the host's cgroups")?;
        rustix::system::sethostname(b"awf").to("set the host name")?;

        let mut namespaces = Namespaces::default();
        let mapping = match self.identity {
            Identity::Mapped(map, _) => Some(map),
            Identity::NamespaceRoot(Some(host)) => Some(IdMap::Single { inside: Ids::ROOT, host }),
            _ => None,
        };
        // A map is written through /proc, which the view may not have.
        let mapped = mapping.map(|map| namespaces.get(map)?.try_clone().to("hold a namespace"));
        let mapped = mapped.transpose()?;
        enter_with(&self.view, &mut namespaces)?;
        if let Some(namespace) = mapped {
            thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::User))
                .to("enter a user namespace")?;
        }
        match self.identity {
            Identity::Root => {}
            Identity::Same => confine::drop_capabilities(|| Ok(()))?,
            Identity::User(ids) | Identity::Mapped(_, ids) => {
                confine::drop_capabilities(|| caller::become_user(ids))?;
            }
            Identity::NamespaceRoot(Some(_)) => caller::become_user(Ids::ROOT)?,
            Identity::NamespaceRoot(None) => crate::userns::nest_as_root()?,
        }
        thread::set_no_new_privs(true).to("set no_new_privs")?;
        self.filter.map(seccomp::Profile::install).transpose()?;
        renumber(fds).to("pass descriptors")?;
        signal::reset();
        Err(Command::new(&self.program).args(&self.args).env_clear().exec()).to("execute it")
    }
}

fn renumber(fds: &[OwnedFd]) -> io::Result<()> {
    let moved = fds.iter().map(|fd| rustix::io::fcntl_dupfd_cloexec(fd, 64));
    for (number, fd) in (0..).zip(moved.collect::<rustix::io::Result<Vec<_>>>()?) {
        // SAFETY: whatever had this number is not used again before the program is executed.
        checked(unsafe { libc::dup2(fd.as_raw_fd(), number) })?;
    }
    Ok(())
}
