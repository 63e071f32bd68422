//! Streams, exit codes, and what remains when a run is cut short.

use awf_testkit::{Case, Run, World, eventually};
use rustix::process::{Pid, Signal, kill_process};
use std::fs::{self, File};
use std::time::{Duration, Instant};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("streams-are-exact", streams_are_exact).once().other_runtimes(),
        Case::new("shell-source-or-argv", shell_source_or_argv).once().qemu(),
        Case::new("killed-by-signal", killed_by_signal).once().other_runtimes(),
        Case::new("closed-stdout", closed_stdout).once().qemu(),
        Case::new("interrupt-has-grace", interrupt_has_grace).once().qemu(),
        Case::new("awf-is-killed", awf_is_killed).namespace().other_runtimes(),
        Case::new("keeper-is-killed", keeper_is_killed).namespace().qemu(),
        Case::new("gateway-is-killed", gateway_is_killed).once(),
        Case::new("conflict-overwrites-nothing", conflict_overwrites_nothing)
            .once()
            .other_runtimes(),
        Case::new("secret-in-environment", secret_in_environment).once().qemu(),
        Case::new("parallel-runs", parallel_runs).once().other_runtimes(),
        Case::new("first-act-is-a-request", first_act_is_a_request).once().other_runtimes(),
    ]
}

fn streams_are_exact(world: &World) {
    let mut rng = fastrand::Rng::with_seed(7);
    let sent: Vec<u8> = std::iter::repeat_with(|| rng.u8(..)).take(3_000_001).collect();
    let input = File::open(world.write(world.dir.join("input"), &sent)).unwrap();
    let output =
        world.command(&["--log-level=error"], "tee /dev/stderr").stdin(input).output().unwrap();
    assert!(output.status.success() && output.stdout == sent && output.stderr == sent);
}

fn shell_source_or_argv(world: &World) {
    assert_eq!(world.run(&[], "echo $((6 * 7))").ok().stdout, "42\n");
    assert_eq!(
        world.command(&[], "printf").args(["%s|", "$HOME", "a b", "*"]).run().ok().stdout,
        "$HOME|a b|*|"
    );
    world.command(&[], "no-such-program").arg("x").run().exits(127).says("not found");
}

fn killed_by_signal(world: &World) {
    world.run(&[], "(sleep 300 &); kill -KILL $$").exits(137);
}

fn closed_stdout(world: &World) {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    world.command(&[], "echo before >work; yes").stdout(writer).run().exits(141);
    assert_eq!(world.read("work"), "before\n");
}

fn interrupt_has_grace(world: &World) {
    let live = world
        .command(
            &[],
            "trap 'echo in-grace >work' INT; echo ready; while :; do sleep 300 & wait; done",
        )
        .start();
    let sent = Instant::now();
    live.signal(Signal::INT);
    live.finish().exits(130);
    assert!(sent.elapsed() >= Duration::from_secs(3));
    assert_eq!(world.read("work"), "in-grace\n");
}

const WORK_THEN_WAIT: &str = "echo finished >work; sync work; echo ready; sleep 300";

fn assert_recovered(world: &World) {
    assert!(!world.workspace.join("work").exists());
    world.awf().args(world.runtime_flags()).arg("recover").run().ok();
    assert_eq!(world.read("work"), "finished\n");
}

fn awf_is_killed(world: &World) {
    let live = world.command(&[], WORK_THEN_WAIT).start();
    live.signal(Signal::KILL);
    live.finish().exits(-9);
    eventually(|| match &world.residue()[..] {
        [only] if only.ends_with("/scratch") => Ok(()),
        left => Err(format!("{left:?}")),
    });
    assert_recovered(world);
}

/// The keeper is the run's first child, and the gateway its second.
fn kill_child(live: &awf_testkit::Live, index: usize) {
    let children =
        fs::read_to_string(format!("/proc/{0}/task/{0}/children", live.child.id())).unwrap();
    let pid = children.split(' ').nth(index).unwrap().parse().unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

fn keeper_is_killed(world: &World) {
    let live = world.command(&[], WORK_THEN_WAIT).start();
    kill_child(&live, 0);
    live.finish().exits(1).says("awf recover");
    assert!(world.residue().iter().any(|left| left.ends_with("/work")));
    world.awf().arg("clean").run().ok().says("Kept the work");
    assert_recovered(world);
}

fn gateway_is_killed(world: &World) {
    let live = world.command(&[], WORK_THEN_WAIT).start();
    kill_child(&live, 1);
    live.finish().exits(1).says("the gateway died");
    assert_eq!(world.read("work"), "finished\n");
}

fn conflict_overwrites_nothing(world: &World) {
    world.write("both", "base\n");
    let live = world.command(&[], "echo guest >both; echo guest >new; echo ready; cat").start();
    world.write("both", "host\n");
    live.finish().exits(1).says("both");
    assert_eq!(world.read("both"), "host\n");
    assert!(!world.workspace.join("new").exists());
}

fn secret_in_environment(world: &World) {
    let run = |value: &str| {
        let mut command = world.command(&["--env", &format!("NOTE={value}")], "echo $NOTE >ran");
        command.env("ANTHROPIC_API_KEY", "sk-ant-real-key-0123456789").run()
    };
    let refused = run("the key is sk-ant-real-key-0123456789").exits(1);
    refused.says("Refusing to pass a real provider credential through").says("guest variable NOTE");
    assert!(!world.workspace.join("ran").exists());
    run("harmless").ok();
    assert_eq!(world.read("ran"), "harmless\n");
}

fn parallel_runs(world: &World) {
    let sites: Vec<_> = (0..8).map(|n| world.network.page(&format!("site{n}.test"), "")).collect();
    let start = |n| {
        let script = format!(
            "echo ready; cat; for n in `seq 0 7`; do curl -fs http://site$n.test/from{n} && echo $n; done >out{n}; true"
        );
        world.command(&[&format!("--allow-domains=site{n}.test")], &script).start()
    };
    let runs: Vec<_> = (0..8).map(start).collect();
    for (n, live) in runs.into_iter().enumerate() {
        live.finish().ok();
        assert_eq!(world.read(format!("out{n}")), format!("{n}\n"));
    }
    for (n, site) in sites.iter().enumerate() {
        assert_eq!(
            site.requests.take().iter().map(|r| r.path.clone()).collect::<Vec<_>>(),
            [format!("/from{n}")]
        );
    }
}

fn first_act_is_a_request(world: &World) {
    let site = world.network.page("ok.test", "");
    // An emulated boot takes seconds.
    let rounds = if world.runtime.is_vm() { 3 } else { 100 };
    for _ in 0..rounds {
        world
            .command(&["--allow-domains=ok.test"], "curl")
            .args(["-fsS", "http://ok.test/"])
            .run()
            .ok();
    }
    assert_eq!(site.requests.take().len(), rounds);
}
