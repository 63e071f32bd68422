//! Transactions against real overlays and the real git.

mod conflicts;
mod crashes;
mod differential;
mod diffs;
mod fidelity;
mod git;
mod hostile;
mod planted;
mod records;
mod reftables;
mod repositories;
mod script;
mod snapshots;
mod world;
