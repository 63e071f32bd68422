//! Process 1 of every guest. It connects to the run, prepares the machine if there is one, runs
//! the command and reports how it ended. On the host, the same program serves files to a virtual
//! machine and stands around gVisor.
#![forbid(unsafe_code)]

mod boot;
mod files;
mod job;
mod machine;
mod probe;
mod rename;
mod stdio;
mod strays;

use awf_protocol::message::{FromGuest, ToGuest};
use awf_protocol::{Link, VSOCK_PORT, greet};
use awf_sys::{Context, chain};
use boot::Transport;
use job::Running;
use machine::Prepared;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::process::ExitCode;

type Failure = Box<dyn std::error::Error>;

fn main() -> ExitCode {
    take_role().unwrap_or_else(|error| {
        eprintln!("awf-supervisor: {}", chain(&*error));
        ExitCode::FAILURE
    })
}

fn take_role() -> Result<ExitCode, Failure> {
    if !rustix::process::getpid().is_init() {
        return Err("this program runs only as process 1 of an AWF guest".into());
    }
    awf_sys::process::protect_memory()?;
    let args: Vec<_> = std::env::args_os().skip(1).collect();
    let words: Vec<_> = args.iter().map(|word| word.to_str().unwrap_or_default()).collect();
    match words[..] {
        ["files", uid, gid, ..] => files::serve(uid, gid, &args[3..])?,
        ["around", watch, tasks, _, ..] => {
            return Ok(job::around(&args[3..], watch == "renames", tasks.parse()?)?.into());
        }
        ["socket"] => supervise(None)?,
        ["socket", "signal-keys"] => {
            stdio::SEND_SIGNAL_KEYS.store(true, std::sync::atomic::Ordering::Relaxed);
            supervise(None)?;
        }
        // A kernel passes on the words of its own command line that it does not know.
        [.., "vsock"] => supervise(Some(Transport::Vsock))?,
        [.., "serial"] => supervise(Some(Transport::Serial))?,
        _ => return Err("the arguments name no role".into()),
    }
    Ok(ExitCode::SUCCESS)
}

fn supervise(transport: Option<Transport>) -> Result<(), Failure> {
    let Some(transport) = transport else {
        let link = rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 0).to("take the link")?;
        return serve(link, None).map(drop);
    };
    boot::leave_initramfs()?;
    boot::bring_up_interfaces()?;
    // Restoring a snapshot resets the connection on which the supervisor was waiting.
    while serve(transport.connect(VSOCK_PORT)?, Some(transport))? == Ended::Unused {}
    Ok(())
}

#[derive(PartialEq)]
enum Ended {
    Unused,
    Used,
}

fn serve(connection: OwnedFd, transport: Option<Transport>) -> Result<Ended, Failure> {
    let mut connection = File::from(connection);
    greet(&mut connection)?;
    let (link, mut inbound) = Link::new(connection.try_clone()?, connection);
    let mut supervisor = Supervisor { link, transport, machine: None, job: None };
    loop {
        let message = match inbound.receive() {
            Err(awf_protocol::Error::Closed) if supervisor.machine.is_none() => {
                return Ok(Ended::Unused);
            }
            Err(awf_protocol::Error::Closed) => return Ok(Ended::Used),
            received => received?,
        };
        if let Err(error) = supervisor.obey(message) {
            supervisor.link.send(&FromGuest::Failed(chain(&*error)))?;
            // Half prepared, the guest must run nothing. It stays up so that the report arrives.
            while inbound.receive().is_ok() {}
            return Ok(Ended::Used);
        }
    }
}

struct Supervisor {
    link: Link<FromGuest>,
    transport: Option<Transport>,
    machine: Option<Prepared>,
    job: Option<Running>,
}

impl Supervisor {
    fn obey(&mut self, message: ToGuest) -> Result<(), Failure> {
        match (message, &self.machine, &self.job) {
            (ToGuest::Prepare(machine), None, None) => {
                let transport = self.transport.ok_or("this guest is not a virtual machine")?;
                self.machine = Some(Prepared::new(*machine, transport, self.link.clone())?);
            }
            (ToGuest::Execute(job), machine, None) => {
                probe::gateway(&job)?;
                let user = machine.as_ref().map(|machine| machine.user);
                self.job = Some(job::start(&job, user, &self.link)?);
            }
            (ToGuest::Signal(number), ..) => job::signal_all(number),
            (ToGuest::Resize(size), _, Some(job)) => job.resize(size)?,
            (ToGuest::Export(only), Some(machine), _) => machine.export(only)?,
            _ => return Err("the run sent a message out of turn".into()),
        }
        Ok(())
    }
}
