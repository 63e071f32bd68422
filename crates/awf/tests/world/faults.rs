//! A guest that turns hostile, and processes that die at the worst moment.

use crate::vmm::replace;
use awf_testkit::{Case, Live, Run, World, eventually};
use rustix::process::{Pid, Signal, kill_process};
use std::process::Stdio;
use std::time::Instant;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("hostile-supervisor", hostile_supervisor).qemu(),
        Case::new("deaf-supervisor", deaf_supervisor).qemu(),
        Case::new("fork-bomb", fork_bomb).namespace().qemu().each_vmm(),
        Case::new("floods-the-gateway", floods_the_gateway).once().other_runtimes(),
        Case::new("fills-the-disk", fills_the_disk).once().gvisor(),
        Case::new("upstream-breaks-off", upstream_breaks_off).once(),
        Case::new("guest-is-killed", guest_is_killed).namespace().gvisor().qemu().each_vmm(),
        Case::new("file-server-is-killed", file_server_is_killed).qemu().each_vmm(),
        Case::new("killed-at-random", killed_at_random).namespace().qemu(),
    ]
}

const GREETING: &[u8] = b"AWF\0\0\0\0\x01";
const STARTED: &[u8] = &[0, 0, 0, 2, 0, 0];

/// The flags for a supervisor that sends `once`, and then `again` for ever.
fn fake_supervisor(world: &World, once: &[u8], again: &[u8]) -> [String; 2] {
    let list = |bytes: &[u8]| bytes.iter().map(|byte| format!("{byte},")).collect::<String>();
    let (once, again) = (list(once), list(again));
    let source = format!(
        r#"#include <fcntl.h>
        #include <glob.h>
        #include <sys/mount.h>
        #include <unistd.h>
        unsigned char once[] = {{{once}}}, again[] = {{{again}}};
        int main(void) {{
            glob_t ports;
            mount("", "/dev", "devtmpfs", 0, 0);
            while (glob("/dev/vport*", 0, 0, &ports)) usleep(1000);
            int link = open(ports.gl_pathv[0], O_RDWR);
            for (write(link, once, sizeof once);; write(link, again, sizeof again)) if (!sizeof again) pause();
        }}"#
    );
    world.write("../fake.c", source);
    world.admin("cc -w -static -s -o fake fake.c");
    replace(world, "supervisor", &std::fs::read(world.dir.join("fake")).unwrap())
}

fn hostile_supervisor(world: &World) {
    let unasked_changes = [&[0, 0, 0, 103, 1, 3, 100][..], &[0; 100]].concat();
    let complaint = b"\0\0\0\x0f\0\x02\x0c\x1b[2J\n::stop:";
    let behaviours: [(&[&[u8]], _, _); 6] = [
        (&[b"\0\0\0\x0d{\"version\":1}"], &b""[..], "supervisor is not AWF's"),
        (&[GREETING, &[0xff; 4]], b"", "a frame of 4294967295 bytes is over the limit"),
        (&[GREETING, &[0, 0, 0, 1, 99]], b"", "a frame is malformed"),
        (&[GREETING], STARTED, "a message out of turn"),
        (&[GREETING, STARTED], &unasked_changes, "broke the rules of flow control"),
        (&[GREETING, complaint], b"", "\\u{1b}[2J\n[ERROR] ::stop:"),
    ];
    for (once, again, message) in behaviours {
        let [path, digest] = fake_supervisor(world, &once.concat(), again);
        world.run(&[&path, &digest], "true").exits(1).says(message);
    }
    // A real supervisor finds that these guests wrote nothing.
    while world.awf().args(world.runtime_flags()).arg("recover").run().code == 0 {}
}

fn deaf_supervisor(world: &World) {
    let ready = b"\0\0\0\x09\x01\x01\x06ready\n";
    let [path, digest] = fake_supervisor(world, &[GREETING, STARTED, ready].concat(), b"");
    let live = world.command(&[&path, &digest], "true").start();
    live.signal(Signal::TERM);
    live.finish().exits(143).says("the guest did not end the command");
    world.awf().args(world.runtime_flags()).arg("recover").run().ok();

    // This one reports an exit, ends its output, and then keeps its changes to itself.
    let exit = [0, 0, 0, 7, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 1, 0, 0, 0, 2, 2, 2];
    let [path, digest] = fake_supervisor(world, &[GREETING, STARTED, ready, &exit].concat(), b"");
    let mut live = world.command(&[&path, &digest], "true").start();
    eventually(|| {
        live.signal(Signal::TERM);
        live.child.try_wait().unwrap().ok_or("it outlives the signals".into())
    });
    live.finish().says("a signal interrupted it");
    world.awf().args(world.runtime_flags()).arg("recover").run().ok();
}

/// The bomb stops by itself at 512 processes, so a broken limit fails the case and spares the host.
fn fork_bomb(world: &World) {
    let script = "echo before >work
        sh -c 'for _ in 1 2 3 4 5 6 7 8 9; do sleep 300 & done; echo within the limit' >control
        sh -c 'i=0; while [ $((i += 1)) -lt 512 ]; do sleep 300 & done; echo all >bomb' 2>/dev/null
        echo ready; read -r _";
    let live = world.command(&["--pids-limit=40"], script).start();
    assert!(world.processes().len() < 60);
    live.signal(Signal::TERM);
    live.finish().exits(143);
    assert_eq!([world.read("work"), world.read("control")], ["before\n", "within the limit\n"]);
    assert!(!world.workspace.join("bomb").exists());
}

/// The gateway takes a sixth of its descriptor limit in connections, which is 100 here.
fn floods_the_gateway(world: &World) {
    world.use_host_tools();
    world.network.page("ok.test", "still served");
    let script = r#"ask() { printf 'GET http://%s/ HTTP/1.1\r\nHost: %s\r\n\r\n' $1 $1 >&$fd; }
        connect() { exec {fd}<>/dev/tcp/172.30.0.10/3128; }
        # On gVisor a blocking read sometimes ends early with EAGAIN.
        reply() { until read -r -u $fd line 2>/dev/null; do :; done; }
        (for n in {1..150}; do connect; done; reply; echo $line)
        until curl -fs ok.test >/dev/null; do sleep 0.1; done
        for n in {1..300}; do connect; ask host$n.test; reply; exec {fd}<&-; done
        connect; ask ok.test; reply; echo $line"#;
    let awf = world.command(&["--allow-domains=ok.test"], script);
    let output = world.through(&["prlimit", "--nofile=600"], &awf).run().ok();
    let output = output.prints("HTTP/1.1 503").prints("HTTP/1.1 200").says("The firewall denied");
    assert!(output.stderr.lines().count() < 30, "{output}");
}

fn fills_the_disk(world: &World) {
    world.outside("mkdir -p ~/.local/state").ok();
    let uid = world.uid;
    world.admin(&format!("mount -t tmpfs -o size=32m,uid={uid},gid={uid} none home/.local/state"));
    let script = "echo finished >work; cat /dev/zero >/tmp/fill";
    world.run(&[], script).exits(1).says("No space left on device");
    world.awf().arg("clean").run().ok();
    let rescue = ["recover", "apply"].map(|step| world.awf().arg(step).run());
    assert!(world.workspace.join("work").exists(), "{rescue:#?}");
    assert_eq!(world.read("work"), "finished\n");
}

/// The guest must not take half an answer for a whole one.
fn upstream_breaks_off(world: &World) {
    for name in ["ok.test", "api.openai.com"] {
        world.network.site(name, |_, to| {
            to.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")?;
            to.flush()?;
            Err(std::io::ErrorKind::ConnectionReset.into())
        });
    }
    let script = "for url in http://ok.test/ https://ok.test/ $OPENAI_BASE_URL/v1/models; do
        curl -fs $url >/dev/null || echo broken; done";
    for flag in ["--log-level=info", "--ssl-bump"] {
        let mut awf = world.command(&["--allow-domains=ok.test", flag], script);
        let output = awf.env("OPENAI_API_KEY", "sk-real-key-0123456789").run().ok();
        assert_eq!(output.stdout, "broken\n".repeat(3));
    }
    assert!(world.read(world.logs.join("access.log")).contains("GET 200 TCP_MISS"));
}

fn start_work(world: &World, flags: &[&str], then: &str) -> Live {
    world.command(flags, &format!("echo finished >work; sync; echo ready; {then}")).start()
}

fn kill_first(world: &World, name: &str) {
    let (pid, _) =
        world.processes().into_iter().find(|process| process.1.starts_with(name)).unwrap();
    kill_process(Pid::from_raw(pid).unwrap(), Signal::KILL).unwrap();
}

fn guest_is_killed(world: &World) {
    let live = start_work(world, &[], "sleep 300");
    kill_first(
        world,
        if world.runtime.is_vm() { &world.runtime.name()[..4] } else { "awf-supervisor" },
    );
    let output = live.finish().exits(1).says("lost the guest");
    if world.runtime.is_vm() {
        output.says("awf recover");
        world.awf().args(world.runtime_flags()).arg("recover").run().ok();
    }
    assert_eq!(world.read("work"), "finished\n");
}

fn file_server_is_killed(world: &World) {
    let live = start_work(world, &["--host-tools"], "read -r _; exec python3 -V");
    kill_first(world, "awf-supervisor");
    assert_ne!(live.finish().says("The file server died").code, 0);
    assert_eq!(world.read("work"), "finished\n");
}

/// `AWF_TEST_KILLS` sets how many runs are killed, and a tenth of that in a virtual machine.
fn killed_at_random(world: &World) {
    let rounds: usize = std::env::var("AWF_TEST_KILLS").map_or(30, |count| count.parse().unwrap());
    let script = |round| format!("echo {round} >work; sync work; echo finished");
    let started = Instant::now();
    world.run(&[], &script(rounds)).ok();
    let (usual, mut rng) = (started.elapsed(), fastrand::Rng::with_seed(11));
    for round in 0..if world.runtime.is_vm() { rounds / 10 } else { rounds } {
        let mut run = world
            .command(&[], &script(round))
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        std::thread::sleep(usual.mul_f64(rng.f64() * 1.1));
        run.kill().unwrap();
        let finished = !run.wait_with_output().unwrap().stdout.is_empty();
        eventually(|| match world.residue().iter().find(|left| left.starts_with('(')) {
            Some(process) => Err(format!("{process} outlived the run")),
            None => Ok(()),
        });
        let rescue = ["clean", "recover", "apply"]
            .map(|step| world.awf().args(world.runtime_flags()).arg(step).run());
        assert!(
            !finished || world.read("work") == format!("{round}\n"),
            "round {round}: {rescue:#?}"
        );
        eventually(|| {
            world
                .residue()
                .is_empty()
                .then_some(())
                .ok_or_else(|| format!("{:?} after {rescue:#?}", world.residue()))
        });
    }
}
