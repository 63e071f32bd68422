//! Records that the last release wrote. `scripts/test` builds it, and names it in `AWF_TEST_RELEASED`.

use super::git::repository;
use super::{awf, host};
use awf_testkit::{Case, Run, World, eventually};
use rustix::process::Signal;
use std::process::Command;

const VARIABLE: &str = "AWF_TEST_RELEASED";

pub fn cases() -> Vec<Case> {
    let is_wanted =
        [VARIABLE, "AWF_TEST_REQUIRE_ALL"].iter().any(|name| std::env::var_os(name).is_some());
    let cases = [
        Case::new("workspace-released-applied", applied),
        Case::new("workspace-released-pending", pending),
        Case::new("workspace-released-withheld", withheld),
        Case::new("workspace-released-conflict", conflict),
        Case::new("workspace-released-killed", killed),
    ];
    cases.into_iter().filter(|_| is_wanted).map(Case::namespace).collect()
}

/// A run of the released `awf`, in a new repository.
fn released(world: &World, flags: &[&str], script: &str) -> Command {
    let binary = std::env::var(VARIABLE).expect("scripts/test sets AWF_TEST_RELEASED");
    world.admin(&format!("install -m 755 '{binary}' released"));
    repository(world);
    let mut command = world.through(
        &[world.dir.join("released").to_str().unwrap()],
        &Command::new("--log-level=info"),
    );
    let current = world.awf();
    command.envs(current.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.args(flags).args(["--", script]);
    command
}

fn assert_format_1(world: &World) {
    assert_eq!(host(world, "head -qn1 ~/.local/state/awf/runs/*/summary"), "awf-run 1");
}

const WORK: &str = "echo 2 >top; git mv dir moved; git commit -qam second; echo new >loose";
const STATE: &str = "(git fsck --no-dangling 2>&1; git log --format=%s; git status --porcelain; cat top; ls) | xargs";
const BEFORE: &str = "first 1 dir top";
const AFTER: &str = "second first ?? loose 2 loose moved top";

fn steps_back_and_forth(world: &World) {
    assert_eq!(host(world, STATE), AFTER);
    awf(world, &["undo"]).ok();
    assert_eq!(host(world, STATE), BEFORE);
    awf(world, &["apply"]).ok();
    assert_eq!(host(world, STATE), AFTER);
}

fn applied(world: &World) {
    released(world, &[], WORK).run().ok();
    assert_format_1(world);
    awf(world, &["diff"]).ok().prints("-1\n+2\n");
    steps_back_and_forth(world);
}

fn pending(world: &World) {
    released(world, &["--copy-back=review"], WORK).run().ok();
    assert_format_1(world);
    awf(world, &["diff"]).ok().prints("-1\n+2\n");
    assert_eq!(host(world, STATE), BEFORE);
    awf(world, &["apply"]).ok();
    steps_back_and_forth(world);
}

fn withheld(world: &World) {
    released(world, &[], "echo planted >.envrc; echo 2 >top").run().ok().says("Withheld");
    assert_format_1(world);
    awf(world, &["diff", ".envrc"]).ok().prints("+planted");
    awf(world, &["apply"]).ok();
    assert_eq!(host(world, "ls -A | xargs"), ".git dir top");
    awf(world, &["apply", ".envrc"]).ok();
    assert_eq!(host(world, "cat .envrc top"), "planted\n2");
    awf(world, &["undo"]).ok();
    assert_eq!(host(world, STATE), BEFORE);
}

fn conflict(world: &World) {
    let run = released(world, &[], &format!("{WORK}; echo ready; cat")).start();
    host(world, "sleep 0.2; echo host >top");
    run.finish().exits(1);
    assert_format_1(world);
    awf(world, &["diff", "top"]).ok().prints("-1\n+2\n");
    awf(world, &["apply"]).exits(1).says("top");
    awf(world, &["apply", "--take=guest"]).ok();
    assert_eq!(host(world, STATE), AFTER);
    awf(world, &["undo"]).ok();
    assert_eq!(host(world, STATE), "first M top host dir top");
}

fn killed(world: &World) {
    let run = released(world, &[], &format!("{WORK}; sleep 0.2; echo ready; sleep 60")).start();
    run.signal(Signal::KILL);
    run.finish();
    assert_format_1(world);
    eventually(|| {
        let runs = awf(world, &["runs"]).ok().stdout;
        if runs.contains("recoverable") { Ok(()) } else { Err(runs) }
    });
    awf(world, &["recover"]).ok();
    awf(world, &["diff"]).ok().prints("-1\n+2\n");
    steps_back_and_forth(world);
}
