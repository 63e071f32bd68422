//! One run, from its settings to its exit code.

mod gateway;
pub mod guest;
mod prepare;
pub mod report;
mod shortages;
pub mod summary;

use crate::cli::RunArguments;
use crate::host::Host;
use crate::options::{Options, refuse_unsupported};
use anyhow::Result;
use awf_runtime::timings::{self, mark};
use awf_runtime::{Interruptions, Problems};
use awf_sys::signal::Signals;
use gateway::GatewayProcess;
use guest::Guest;
use prepare::{Places, Prepared};
use rustix::process::Signal;

pub fn run(host: &Host, options: &Options, arguments: &RunArguments) -> Result<u8> {
    let mut problems = Problems::default();
    refuse_unsupported(options, arguments, &mut problems);
    problems.finish()?;
    mark("settings");
    let name = options.container.container_runtime.unwrap_or_default();
    let places = Places::resolve(host, options)?;
    let runtime = guest::preflight(host, options, name, &places.workspace)?;
    mark("preflight");

    let (signals, resizes) = (catch_signals()?, Signals::catch(&[Signal::WINCH])?);
    let (mut prepared, gateway, job) =
        Prepared::new(host, options, &arguments.command, places, &*runtime)?;
    mark("record and policy");
    let mut guest = match Guest::set_up(host, options, runtime, &prepared.sandbox(host, options)) {
        Ok(guest) => guest,
        Err(error) => {
            prepared.transaction.abandon();
            return Err(error);
        }
    };
    let gateway = GatewayProcess::start(gateway, guest.take_sockets(), &host.caller)?;
    let mut summary = summary::Summary::open(host);
    prepared.confine_this_process(host)?;
    mark("keeper and gateway");

    let interruptions = Interruptions { signals, resizes, gateway: gateway.reasons()? };
    let execution = guest.execute(&mut prepared.sandbox(host, options), job, interruptions);
    mark("command");
    gateway.ask_to_stop();
    guest.collect(&mut prepared.transaction, prepared.live.is_none());
    mark("change set");
    let ended = guest.shut_down(&prepared.audit_dir);
    let traffic = gateway.summary();
    mark("clean-up");

    let code = report::ending(name, options, execution, &ended);
    match traffic {
        Ok(traffic) => {
            summary.traffic(&format!("Run {} on {name}", prepared.transaction.id()), &traffic)
        }
        Err(error) => tracing::error!("{error:#}"),
    }
    let code = report::workspace(
        prepared.transaction,
        &ended,
        options.workspace.copy_back(),
        code,
        &mut summary,
    )?;
    mark("copy back");
    summary.finish(code);
    for (phase, time) in timings::take().into_iter().filter(|_| options.logging.timings) {
        tracing::info!("{:9.1} ms  {phase}", time.as_secs_f64() * 1000.0);
    }
    Ok(code)
}

/// From here on, a signal ends the run in good order.
pub fn catch_signals() -> Result<Signals> {
    Ok(Signals::catch(&[Signal::INT, Signal::TERM, Signal::HUP])?)
}

pub fn new_id() -> Result<String> {
    let mut id = [0; 6];
    rustix::rand::getrandom(&mut id, rustix::rand::GetRandomFlags::empty())?;
    Ok(hex::encode(id))
}
