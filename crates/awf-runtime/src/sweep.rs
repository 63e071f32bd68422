//! Removes what a run left because its keeper was killed, or because it was asked to.

use crate::{Cleanup, Keeper, Plan, Result, host};
use awf_sys::caller::Caller;
use awf_sys::cgroup::{Cgroup, Limits};
use std::path::{Path, PathBuf};

const RUNTIMES: [&str; 5] = ["namespace", "gvisor", "firecracker", "cloud-hypervisor", "qemu"];

/// Sweeps up after the run with this `record`, which must have ended, and counts what went.
pub fn sweep(caller: &Caller, id: &str, record: &Path, holds_work: bool) -> Result<usize> {
    let mut removed = 0;
    let all = Limits { memory_bytes: Some(1), cpus: Some(1), pids: Some(1) };
    for hierarchy in host::cgroups(caller)?.iter() {
        for runtime in RUNTIMES {
            let cgroup = Cgroup::plan(hierarchy, &format!("awf-{runtime}"), id, all);
            removed += usize::from(cgroup.leaves().iter().any(|leaf| leaf.exists()));
            caller.privileged(|| cgroup.remove())??;
        }
    }
    let namespace = Path::new("/run/netns").join(format!("awffc-{id}"));
    if caller.has_root() && namespace.exists() {
        caller.privileged(|| crate::keeper::forget_namespace(&namespace))??;
        removed += 1;
    }
    let throwaway = crate::sandbox::throwaway(record);
    let scratch = if holds_work { PathBuf::new() } else { record.join("scratch") };
    if throwaway.exists() || scratch.exists() {
        // The guest's files may belong to other ids, which only a keeper has rights over.
        let plan = Plan { run_dir: Some(throwaway.clone()), throwaway, scratch, ..Plan::default() };
        Keeper::start(caller, plan)?.0.finish(Cleanup::default())?;
        removed += 1;
    }
    Ok(removed)
}
