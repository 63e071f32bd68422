//! One run, from its settings to its exit code.

mod gateway;
pub mod guest;
mod prepare;
pub mod report;

use crate::cli::RunArguments;
use crate::host::Host;
use crate::options::{Options, refuse_unsupported};
use anyhow::Result;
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
    let name = options.container.container_runtime.unwrap_or_default();
    let places = Places::resolve(host, options)?;
    let runtime = guest::preflight(host, options, name, &places.workspace)?;

    let (signals, resizes) = (catch_signals()?, Signals::catch(&[Signal::WINCH])?);
    let (mut prepared, gateway, job) =
        Prepared::new(host, options, &arguments.command, places, &*runtime)?;
    let mut guest = match Guest::set_up(host, options, runtime, &prepared.sandbox(host, options)) {
        Ok(guest) => guest,
        Err(error) => {
            prepared.transaction.abandon();
            return Err(error);
        }
    };
    let gateway = GatewayProcess::start(gateway, guest.take_sockets(), &host.caller)?;
    prepared.confine_this_process(host)?;

    let interruptions = Interruptions { signals, resizes, gateway: gateway.reasons()? };
    let execution = guest.execute(&mut prepared.sandbox(host, options), job, interruptions);
    let traffic = gateway.stop();
    guest.collect(&mut prepared.transaction, prepared.live.is_none());
    let ended = guest.shut_down(&prepared.audit_dir);

    report::traffic(traffic);
    let code = report::ending(name, options, execution, &ended);
    report::workspace(prepared.transaction, &ended, options.workspace.copy_back(), code)
}

/// From here on, a signal ends the run in good order.
pub fn catch_signals() -> Result<Signals> {
    Ok(Signals::catch(&[Signal::INT, Signal::TERM, Signal::HUP])?)
}
