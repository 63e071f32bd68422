//! Process 1 of every guest. It connects to the run, prepares the machine if there is one, runs
//! the command and reports how it ended.
#![forbid(unsafe_code)]

mod boot;
mod job;
mod machine;
mod probe;
mod rename;
mod stdio;

use awf_protocol::message::{FromGuest, ToGuest};
use awf_protocol::{Link, greet};
use awf_sys::{Context, chain};
use job::Running;
use machine::Prepared;
use std::fs::File;
use std::process::ExitCode;

type Failure = Box<dyn std::error::Error>;

fn main() -> ExitCode {
    match supervise() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("awf-supervisor: {}", chain(&*error));
            ExitCode::FAILURE
        }
    }
}

fn supervise() -> Result<(), Failure> {
    if !rustix::process::getpid().is_init() {
        return Err("this program runs only as process 1 of an AWF guest".into());
    }
    awf_sys::process::protect_memory()?;
    let connection = match std::env::args().next_back().as_deref() {
        Some("socket") => {
            rustix::io::fcntl_dupfd_cloexec(std::io::stdin(), 0).to("take the link")?
        }
        Some("vsock") => boot::over_vsock()?,
        Some("serial") => boot::over_serial_port()?,
        _ => return Err("the last argument must be socket, vsock or serial".into()),
    };
    let mut connection = File::from(connection);
    greet(&mut connection)?;
    let (link, mut inbound) = Link::new(connection.try_clone()?, connection);
    let mut supervisor = Supervisor { link, machine: None, job: None };
    loop {
        let message = match inbound.receive() {
            Err(awf_protocol::Error::Closed) => return Ok(()),
            received => received?,
        };
        if let Err(error) = supervisor.obey(message) {
            supervisor.link.send(&FromGuest::Failed(chain(&*error)))?;
            // Half prepared, the guest must run nothing. It stays up so that the report arrives.
            while inbound.receive().is_ok() {}
            return Ok(());
        }
    }
}

struct Supervisor {
    link: Link<FromGuest>,
    machine: Option<Prepared>,
    job: Option<Running>,
}

impl Supervisor {
    fn obey(&mut self, message: ToGuest) -> Result<(), Failure> {
        match (message, &self.machine, &self.job) {
            (ToGuest::Prepare(machine), None, None) => {
                self.machine = Some(Prepared::new(*machine, self.link.clone())?);
            }
            (ToGuest::Execute(job), machine, None) => {
                probe::gateway(&job)?;
                let user = machine.as_ref().map(|machine| machine.user);
                self.job = Some(job::start(&job, user, &self.link)?);
            }
            (ToGuest::Signal(number), ..) => job::signal_all(number),
            (ToGuest::Resize(size), _, Some(job)) => job.resize(size)?,
            (ToGuest::Export, Some(machine), _) => machine.export()?,
            _ => return Err("the run sent a message out of turn".into()),
        }
        Ok(())
    }
}
