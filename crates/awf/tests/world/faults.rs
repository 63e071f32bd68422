//! Processes and connections that die at the worst moment.

use awf_testkit::{Caller, Case, Live, Output, Run, Runtime, World, eventually};
use rustix::process::{Pid, Signal, kill_process};
use std::process::{Child, Stdio};
use std::time::Instant;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("upstream-breaks-off", upstream_breaks_off).once(),
        Case::new("guest-is-killed", guest_is_killed).namespace().gvisor().qemu().each_vmm(),
        Case::new("file-server-is-killed", file_server_is_killed).qemu().each_vmm(),
        Case::new("killed-in-each-phase", killed_in_each_phase).qemu().each_vmm(),
        Case::new("killed-at-random", killed_at_random).namespace().qemu(),
        Case::new("any-part-killed-at-random", any_part_killed_at_random)
            .namespace()
            .on(Runtime::Gvisor, &[Caller::User])
            .qemu(),
    ]
}

/// The guest must not take half an answer for a whole one.
fn upstream_breaks_off(world: &World) {
    let sites = ["ok.test", "api.openai.com"].map(|name| {
        world.network.site(name, |_, to| {
            to.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")?;
            to.flush()?;
            Err(std::io::ErrorKind::ConnectionReset.into())
        })
    });
    let script = "for url in http://ok.test/ https://ok.test/ $OPENAI_BASE_URL/v1/models; do
        curl -fs $url >/dev/null || echo broken; done";
    for flag in ["--log-level=info", "--ssl-bump"] {
        let mut awf = world.command(&["--allow-domains=ok.test", flag], script);
        let output = awf.env("OPENAI_API_KEY", "sk-real-key-0123456789").run().ok();
        assert_eq!(output.stdout, "broken\n".repeat(3));
        assert_eq!(sites.each_ref().map(|site| site.requests.take().len()), [2, 1]);
    }
    assert!(world.read(world.logs.join("access.log")).contains("GET 200 TCP_MISS"));
}

fn start_work(world: &World, flags: &[&str], then: &str) -> Live {
    world.command(flags, &format!("echo finished >work; sync; echo ready; {then}")).start()
}

/// The process may have ended by itself.
pub fn signal(pid: i32, signal: Signal) {
    let _ = kill_process(Pid::from_raw(pid).unwrap(), signal);
}

fn process(world: &World, name: &str) -> Result<i32, String> {
    let found = world.processes().into_iter().find(|process| process.1.starts_with(name));
    found.map(|process| process.0).ok_or(format!("there is no {name}"))
}

/// The VMM, or else the supervisor.
pub fn guest_process(world: &World) -> Result<i32, String> {
    process(
        world,
        if world.runtime.is_vm() { &world.runtime.name()[..4] } else { "awf-supervisor" },
    )
}

fn file_server(world: &World) -> Result<i32, String> {
    process(world, "awf-supervisor")
}

fn guest_is_killed(world: &World) {
    let live = start_work(world, &[], "sleep 300");
    signal(guest_process(world).unwrap(), Signal::KILL);
    let output = live.finish().exits(1).says("lost the guest");
    if world.runtime.is_vm() {
        output.says("awf recover");
        world.awf().args(world.runtime_flags()).arg("recover").run().ok();
    }
    assert_eq!(world.read("work"), "finished\n");
}

fn file_server_is_killed(world: &World) {
    let live = start_work(world, &["--host-tools"], "read -r _; exec python3 -V");
    signal(file_server(world).unwrap(), Signal::KILL);
    assert_ne!(live.finish().says("The file server died").code, 0);
    assert_eq!(world.read("work"), "finished\n");
}

/// A run that records `round` as its work, and then says that it has.
fn spawn_round(world: &World, flags: &[&str], round: usize, first: &str) -> Child {
    let script = format!("{first} echo {round} >work && sync work && echo finished");
    world.command(flags, &script).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// Whatever was killed: the run ends, success means that the work is in place, a failure is
/// explained, finished work can be had, and nothing is left.
fn assert_survives(world: &World, run: Child, round: usize) -> Output {
    let output = Output::from(run.wait_with_output().unwrap());
    let work = || std::fs::read_to_string(world.workspace.join("work")).ok();
    let has_work = || work() == Some(format!("{round}\n"));
    match output.code {
        0 => assert!(has_work(), "round {round}: {output}"),
        1 => assert!(output.stderr.contains("[ERROR]"), "round {round}: {output}"),
        code => assert!([-9, 137].contains(&code), "round {round}: {output}"),
    }
    eventually(|| match world.residue().iter().find(|left| left.starts_with('(')) {
        Some(process) => Err(format!("{process} outlived the run: {output}")),
        None => Ok(()),
    });
    let rescue = ["clean", "recover", "apply"]
        .map(|step| world.awf().args(world.runtime_flags()).arg(step).run());
    assert!(output.stdout.is_empty() || has_work(), "round {round}: {output}\n{rescue:#?}");
    eventually(|| match world.residue() {
        left if left.is_empty() => Ok(()),
        left => Err(format!("{left:?} after {output}\n{rescue:#?}")),
    });
    output
}

/// The VMM and the file server, each while the guest boots and while it sends its changes.
fn killed_in_each_phase(world: &World) {
    let mount = format!("--mount={}:/mnt:ro", world.write("../shared", "").display());
    for (index, victim) in [guest_process, file_server].into_iter().enumerate() {
        let run = spawn_round(world, &[&mount], index, "cat /mnt || exit 137;");
        signal(eventually(|| victim(world)), Signal::KILL);
        assert_ne!(assert_survives(world, run, index).code, 0);

        let known = world.records();
        let mut run = spawn_round(world, &[&mount], index + 2, "yes | head -c 8388608 >large;");
        let is_receiving = |record: &std::path::PathBuf| record.join("pack").exists();
        while !world.records().iter().filter(|new| !known.contains(new)).any(is_receiving) {
            assert!(run.try_wait().unwrap().is_none(), "the run ended without changes");
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        victim(world).into_iter().for_each(|pid| signal(pid, Signal::KILL));
        assert_survives(world, run, index + 2).prints("finished");
        world.outside("test $(wc -c <large) = 8388608; rm large").ok();
    }
}

fn killed_at_random(world: &World) {
    kill_at_random(world, |run, _| run.kill().unwrap());
}

/// The keeper, the gateway, the supervisor or the VMM, the exporter, or the command.
fn any_part_killed_at_random(world: &World) {
    kill_at_random(world, |run, rng| {
        let mut parts = world.processes();
        // gVisor can hang if one of its stubs, which have no command line, is killed.
        let is_stub = |pid| {
            std::fs::read(format!("/proc/{pid}/cmdline"))
                .is_ok_and(|line| line.iter().all(|byte| *byte == 0))
        };
        parts.retain(|(pid, _)| pid.cast_unsigned() != run.id() && !is_stub(*pid));
        rng.choice(parts).into_iter().for_each(|(pid, _)| signal(pid, Signal::KILL));
    });
}

/// `AWF_TEST_KILLS` sets how many runs are hit, and a tenth of that in a virtual machine.
fn kill_at_random(world: &World, kill: impl Fn(&mut Child, &mut fastrand::Rng)) {
    let rounds: usize = std::env::var("AWF_TEST_KILLS").map_or(30, |count| count.parse().unwrap());
    let started = Instant::now();
    Output::from(spawn_round(world, &[], rounds, "").wait_with_output().unwrap()).ok();
    let (usual, mut rng) = (started.elapsed(), fastrand::Rng::with_seed(11));
    for round in 0..if world.runtime.is_vm() { rounds / 10 } else { rounds } {
        let mut run = spawn_round(world, &[], round, "");
        std::thread::sleep(usual.mul_f64(rng.f64() * 1.1));
        kill(&mut run, &mut rng);
        assert_survives(world, run, round);
    }
}
