//! `awf clean`: removes the caches, and what killed runs and `--keep-containers` left. Unapplied work stays.

use crate::host::Host;
use anyhow::Result;
use awf_workspace::Status;

pub fn run(host: &Host) -> Result<u8> {
    let store = host.store()?;
    let mut removed = 0;
    for run in store.runs()?.iter().filter(|run| run.status != Status::Running) {
        let record = host.state_dir.join("runs").join(&run.id);
        let holds_work = run.status == Status::Recoverable;
        removed += awf_runtime::sweep(&host.caller, &run.id, &record, holds_work)?;
        if holds_work {
            tracing::info!("Kept the work of run {0}; `awf recover {0}` gets it", run.id);
        }
    }
    removed += host.caller.unprivileged(|| {
        anyhow::Ok(store.prune_snapshots(true)? + store.prune_dependencies(true)?)
    })??;
    tracing::info!("Removed {removed} leftovers");
    Ok(0)
}
