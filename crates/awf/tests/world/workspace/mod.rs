//! The workspace as a transaction.

mod afterwards;
mod fidelity;
mod git;
mod later;
mod meanwhile;
mod released;
mod room;
#[path = "../../../../awf-workspace/tests/workspace/script.rs"]
mod script;

use awf_testkit::{Case, Output, Run, World};

pub fn cases() -> Vec<Case> {
    [
        fidelity::cases(),
        git::cases(),
        later::cases(),
        meanwhile::cases(),
        afterwards::cases(),
        room::cases(),
        released::cases(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

/// `awf` with a subcommand, in the workspace.
fn awf(world: &World, arguments: &[&str]) -> Output {
    world.awf().args(arguments).run()
}

/// What a script prints outside any sandbox. It must succeed.
#[track_caller]
fn host(world: &World, script: &str) -> String {
    world.outside(script).ok().stdout.trim_end().to_owned()
}

/// A run during which `meanwhile` happens on the host, after the guest has run `script`.
fn race(world: &World, script: &str, meanwhile: &str) -> Output {
    race_then(world, script, meanwhile, "true")
}

/// The same, and then the guest runs `after`.
fn race_then(world: &World, script: &str, meanwhile: &str, after: &str) -> Output {
    let run = world.command(&[], &format!("{script}; echo ready; cat; {after}")).start();
    host(world, &format!("sleep 0.2; {meanwhile}"));
    run.finish()
}
