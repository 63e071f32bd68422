//! The run's conversation with the supervisor. Nothing that the guest says is trusted.

mod changes;
mod stdio;

pub use stdio::terminal_size;

use crate::{Error, Result, timings};
use awf_protocol::message::{Exit, FromGuest, Job, Machine, ToGuest};
use awf_protocol::{Link, Stream};
use awf_sys::Context;
use awf_sys::process::first_ready;
use awf_sys::signal::Signals;
use rustix::process::Signal;
use std::io::{BufRead, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

/// How long a guest may take to boot, to start the command, or to answer at all.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);
/// Between the first signal to the command and SIGKILL.
const GRACE: Duration = Duration::from_secs(3);
/// How long a killed command's guest may take to say so.
const LAST_CALL: Duration = Duration::from_secs(15);

pub struct Connection {
    pub(crate) stream: UnixStream,
    pub(crate) machine: Option<Machine>,
}

/// What can end a command from outside.
pub struct Interruptions {
    pub signals: Signals,
    /// SIGWINCH, which ends nothing.
    pub resizes: Signals,
    /// A line from here is the gateway's reason to end the run. End of file means that it died.
    pub gateway: UnixStream,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ending {
    Finished,
    TimedOut,
    Signalled(i32),
    /// The gateway ended the run.
    Stopped(String),
}

enum Event {
    Greeted,
    Guest(std::result::Result<FromGuest, awf_protocol::Error>),
    Interrupt(Ending),
    Resized,
    OutputEnded,
}

pub struct Session {
    link: Link<ToGuest>,
    events: Receiver<Event>,
    report: SyncSender<Event>,
    started: bool,
    exit: Option<Exit>,
    ending: Ending,
    is_signalled: Arc<AtomicBool>,
}

impl Session {
    pub fn open(Connection { stream, machine }: Connection) -> Result<Self> {
        let reader = stream.try_clone().to("share the supervisor's link")?;
        stream.set_write_timeout(Some(PATIENCE)).to("bound writes to the guest")?;
        let mut greeter = stream.try_clone().to("share the supervisor's link")?;
        let (link, mut inbound) = Link::new(reader, stream);
        let (report, events) = mpsc::sync_channel(16);
        let guest = report.clone();
        thread::spawn(move || {
            let greeting = awf_protocol::expect_greeting(&mut greeter);
            guest.send(Event::Greeted)?;
            let mut next = greeting.and_then(|()| inbound.receive());
            while let Ok(message) = next {
                guest.send(Event::Guest(Ok(message)))?;
                next = inbound.receive();
            }
            drop(inbound);
            guest.send(Event::Guest(next))
        });
        let session = Self {
            link,
            events,
            report,
            started: false,
            exit: None,
            ending: Ending::Finished,
            is_signalled: Arc::default(),
        };
        if let Some(machine) = machine {
            session.send(&ToGuest::Prepare(Box::new(machine)));
        }
        Ok(session)
    }

    /// Runs the command with this process's standard streams, until it has ended and its output
    /// has been written.
    pub fn execute(
        &mut self,
        job: Job,
        limit: Option<Duration>,
        interruptions: Interruptions,
    ) -> Result<Exit> {
        let _terminal = job.terminal.map(|_| stdio::RawTerminal::enter());
        self.send(&ToGuest::Execute(Box::new(job)));
        self.listen(interruptions);
        let mut outputs = stdio::relay(&self.link, &self.report);
        let (mut deadline, mut killed) = (Some(Instant::now() + PATIENCE), false);
        let mut greeted = false;
        while self.exit.is_none() || outputs > 0 {
            let event = match deadline {
                Some(at) => {
                    self.events.recv_timeout(at.saturating_duration_since(Instant::now())).ok()
                }
                None => self.events.recv().ok(),
            };
            let interrupted = self.ending != Ending::Finished;
            match event {
                Some(Event::Greeted) => {
                    greeted = true;
                    timings::mark("guest start");
                }
                Some(Event::OutputEnded) => outputs -= 1,
                Some(Event::Resized) => self.send(&ToGuest::Resize(terminal_size())),
                Some(Event::Guest(Ok(FromGuest::Started))) if !self.started => {
                    self.started = true;
                    timings::mark("guest set-up and probe");
                    tracing::debug!("Guest supervisor, proxy, and API proxy connectivity verified");
                    if interrupted {
                        deadline = Some(self.ask_to_stop());
                    } else {
                        deadline = limit.and_then(|limit| Instant::now().checked_add(limit));
                    }
                }
                Some(Event::Guest(Ok(FromGuest::Exited(exit))))
                    if self.started && self.exit.is_none() =>
                {
                    self.exit = Some(exit);
                    deadline = if interrupted { Some(Instant::now() + GRACE) } else { deadline };
                }
                Some(Event::Guest(Ok(FromGuest::Failed(reason)))) => {
                    return Err(Error::Guest(reason));
                }
                Some(Event::Guest(Ok(_))) => {
                    return Err(Error::Guest("a message out of turn".into()));
                }
                Some(Event::Guest(Err(awf_protocol::Error::Closed))) if !self.started => {
                    return Err(Error::ExitedEarly("the guest"));
                }
                Some(Event::Interrupt(Ending::Signalled(number))) if !greeted => {
                    return Err(Error::Interrupted(number));
                }
                Some(Event::Guest(Err(error))) => return Err(error.into()),
                Some(Event::Interrupt(ending)) if !interrupted => {
                    self.ending = ending;
                    deadline = Some(self.ask_to_stop());
                }
                None if !interrupted && self.started => {
                    self.ending = Ending::TimedOut;
                    deadline = Some(self.ask_to_stop());
                }
                // Whoever should read the output has had the grace period to do so.
                _ if self.exit.is_some() => break,
                None if !interrupted => return Err(silent("start the command", PATIENCE)),
                _ if !self.started => return Err(silent("start the command", GRACE)),
                None if killed => return Err(silent("end the command", LAST_CALL)),
                _ => {
                    self.send(&ToGuest::Signal(Signal::KILL.as_raw()));
                    (deadline, killed) = (Some(Instant::now() + LAST_CALL), true);
                }
            }
        }
        Ok(self.exit.unwrap_or_default())
    }

    pub fn has_started(&self) -> bool {
        self.started
    }

    pub fn has_exited(&self) -> bool {
        self.exit.is_some()
    }

    pub fn ending(&self) -> &Ending {
        &self.ending
    }

    pub(crate) fn export(&self, only: &[PathBuf]) -> changes::Changes {
        self.is_signalled.store(false, Ordering::Relaxed);
        self.send(&ToGuest::Export(only.iter().map(Into::into).collect()));
        changes::Changes::new(self.link.incoming(Stream::Changes), self.is_signalled.clone())
    }

    /// The supervisor's own account of a failure, if it has sent one.
    pub fn complaint(&self) -> Option<Error> {
        self.events.try_iter().take(32).find_map(|event| match event {
            Event::Guest(Ok(FromGuest::Failed(reason))) => Some(Error::Guest(reason)),
            _ => None,
        })
    }

    /// Returns the end of the grace period.
    fn ask_to_stop(&self) -> Instant {
        let is_interrupt = self.ending == Ending::Signalled(Signal::INT.as_raw());
        self.send(&ToGuest::Signal(if is_interrupt { Signal::INT } else { Signal::TERM }.as_raw()));
        Instant::now() + GRACE
    }

    /// A link that fails to send also fails to receive, and that is reported with its cause.
    fn send(&self, message: &ToGuest) {
        let _ = self.link.send(message);
    }

    fn listen(&self, Interruptions { signals, resizes, gateway }: Interruptions) {
        let (report, is_signalled) = (self.report.clone(), self.is_signalled.clone());
        thread::spawn(move || -> Option<()> {
            let mut sources = vec![signals.as_fd(), resizes.as_fd(), gateway.as_fd()];
            loop {
                let event = match first_ready(&sources, None).ok()?? {
                    0 => {
                        is_signalled.store(true, Ordering::Relaxed);
                        Event::Interrupt(Ending::Signalled(signals.next().ok()?))
                    }
                    1 => resizes.next().ok().map(|_| Event::Resized)?,
                    _ => {
                        sources.pop();
                        let line = BufReader::new(&gateway).lines().next().and_then(|l| l.ok());
                        Event::Interrupt(Ending::Stopped(line.unwrap_or("the gateway died".into())))
                    }
                };
                report.send(event).ok()?;
            }
        });
    }
}

fn silent(action: &str, limit: Duration) -> Error {
    Error::TimedOut { what: format!("the guest did not {action}"), limit }
}
