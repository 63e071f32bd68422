//! What the run says at its end, and its exit code.

use super::guest::{Ended, Work};
use super::summary::Summary;
use crate::FAILURE;
use crate::options::Options;
use crate::options::container::RuntimeName;
use anyhow::Result;
use awf_protocol::message::Exit;
use awf_runtime::{Ending, Error};
use awf_workspace::{CopyBack, Transaction};
use tracing::{Level, debug, error, info, warn};

const TIMED_OUT: u8 = 124;
const KILLED: u8 = 137;

/// Says how the command ended, and returns the exit code for that.
pub fn ending(
    runtime: RuntimeName,
    options: &Options,
    execution: awf_runtime::Result<Exit>,
    ended: &Ended,
) -> u8 {
    let signalled = |number: i32| u8::try_from(128 + number).unwrap_or(FAILURE);
    let exit = match execution {
        Ok(exit) => Some(exit),
        Err(Error::Interrupted(number)) => return signalled(number),
        Err(error) => {
            let stage = if ended.work == Work::None { "start" } else { "finish" };
            error!("[{runtime}] The command did not {stage}: {}", awf_sys::chain(&error));
            if runtime == RuntimeName::Gvisor
                && matches!(error, Error::Link(awf_protocol::Error::Closed))
            {
                warn!("One cause is too many processes: gVisor crashes some way past --pids-limit");
            }
            if !ended.remains.last_words.is_empty() {
                error!("[{runtime}] The guest's last output:\n{}", ended.remains.last_words);
            }
            None
        }
    };
    troubles(runtime, exit, ended);
    match (&ended.ending, exit) {
        (Some(Ending::Signalled(number)), _) => signalled(*number),
        (Some(Ending::TimedOut), _) => {
            let minutes = options.container.agent_timeout.map_or(0, std::num::NonZeroU32::get);
            warn!("[{runtime}] Agent command timed out after {minutes} min (--agent-timeout)");
            TIMED_OUT
        }
        (Some(Ending::Stopped(reason)), _) => {
            error!("[{runtime}] Ended the command: {reason}");
            FAILURE
        }
        (_, Some(Exit { code, .. })) if options.machine(runtime).is_none() => {
            debug!("[{runtime}] Agent command exited with code {code}");
            code
        }
        (_, Some(Exit { code, .. })) => {
            info!("[{runtime}] Agent command exited with code {code}");
            code
        }
        (_, None) => FAILURE,
    }
}

fn troubles(runtime: RuntimeName, exit: Option<Exit>, ended: &Ended) {
    let troubles = exit.unwrap_or_default().troubles;
    if troubles.out_of_memory || ended.remains.troubles.out_of_memory {
        let size = if matches!(runtime, RuntimeName::Namespace | RuntimeName::Gvisor) {
            String::new()
        } else {
            format!("--{runtime}-memory-mib and any ")
        };
        warn!("The guest ran out of memory and a process was killed; raise {size}--memory-limit");
    } else if ended.shortages.out_of_memory && exit.is_none_or(|exit| exit.code == KILLED) {
        warn!("The host ran short of memory during the run, and kills a guest's processes first");
    }
    if ended.shortages.out_of_disk {
        warn!("The disk of AWF's state directory, which takes the guest's writes, is full");
    }
    if troubles.out_of_disk {
        warn!("The guest's disk filled up; raise --disk-size");
    }
    if troubles.lost_host_files {
        warn!("The file server died, so the guest lost the host's tools and its mounts");
    }
    if troubles.user_namespace_refused {
        warn!(
            "The command was refused a user namespace, as an agent's own sandbox needs; turn that \
             sandbox off, use a virtual machine, or pass --allow-user-namespaces"
        );
    }
}

/// Ends the transaction. A failure to clean up or to copy back outranks the command's success.
pub fn workspace(
    transaction: Transaction,
    ended: &Ended,
    copy_back: CopyBack,
    code: u8,
    summary: &mut Summary,
) -> Result<u8> {
    ended.errors.iter().for_each(|error| error!("{error:#}"));
    let code = if ended.errors.is_empty() || code != 0 { code } else { FAILURE };
    if ended.work != Work::Safe {
        if ended.work == Work::Stranded {
            warn!("The guest's work is kept; `awf recover {}` gets it", transaction.id());
        }
        transaction.abandon();
        return Ok(code);
    }
    let finish = || transaction.finish(copy_back, code.into());
    let outcome = crate::progress::show("Checking the changes", finish)?;
    let level = if outcome.needs_attention() { Level::WARN } else { Level::INFO };
    summary.say(if outcome.is_conflict() { Level::ERROR } else { level }, &outcome.to_string());
    Ok(if outcome.is_conflict() { FAILURE } else { code })
}
