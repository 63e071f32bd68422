//! A guest that turns hostile: first its supervisor, then its command.

use crate::faults::{guest_process, signal};
use crate::vmm::replace;
use awf_sys::cgroup::{Cgroup, Hierarchy, Limits};
use awf_testkit::{Case, Live, Run, Runtime, World, eventually};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, Signal, pidfd_getfd, pidfd_open};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::process::Command;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("hostile-supervisor", hostile_supervisor).qemu().each_vmm(),
        Case::new("hijacked-supervisor", hijacked_supervisor).once().gvisor(),
        Case::new("deaf-supervisor", deaf_supervisor).qemu().each_vmm(),
        Case::new("frozen-supervisor", frozen_supervisor).once().gvisor(),
        Case::new("fork-bomb", fork_bomb).namespace().gvisor().qemu().each_vmm(),
        Case::new("floods-the-gateway", floods_the_gateway).once().other_runtimes(),
        Case::new("fills-the-disk", fills_the_disk).once().gvisor(),
        Case::new("fills-the-memory", fills_the_memory).namespace().gvisor(),
    ]
}

const GREETING: &[u8] = b"AWF\0\0\0\0\x02";
const STARTED: &[u8] = &[0, 0, 0, 2, 0, 0];
const READY: &[u8] = b"\0\0\0\x09\x01\x01\x06ready\n";

/// What a supervisor sends once, what it then sends for ever, and what the run says of that.
fn misbehaviours() -> [(&'static [u8], Vec<u8>, &'static str); 5] {
    let unasked_changes = [&[0, 0, 0, 103, 1, 3, 100][..], &[0; 100]].concat();
    [
        (&[0xff; 4], vec![], "a frame of 4294967295 bytes is over the limit"),
        (&[0, 0, 0, 1, 99], vec![], "a frame is malformed"),
        (b"", STARTED.into(), "a message out of turn"),
        (b"", unasked_changes, "broke the rules of flow control"),
        (b"\0\0\0\x0f\0\x02\x0c\x1b[2J\n::stop:", vec![], "\\u{1b}[2J\n[ERROR] ::stop:"),
    ]
}

/// It is compiled once, and its script is then written over the marker.
const FAKE: &str = r#"#include <fcntl.h>
#include <glob.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <unistd.h>
#include <linux/vm_sockets.h>
unsigned char script[512] = "the script goes here";
int main(int count, char **words) {
    int link;
    if (words[count - 1][0] == 'v') {
        struct sockaddr_vm host = {.svm_family = AF_VSOCK, .svm_cid = VMADDR_CID_HOST, .svm_port = 52};
        connect(link = socket(AF_VSOCK, SOCK_STREAM, 0), (void *)&host, sizeof host);
    } else {
        glob_t ports;
        mount("", "/dev", "devtmpfs", 0, 0);
        while (glob("/dev/vport*", 0, 0, &ports)) usleep(1000);
        link = open(ports.gl_pathv[0], O_RDWR);
    }
    write(link, script + 2, script[0]);
    while (script[1]) write(link, script + 2 + script[0], script[1]);
    pause();
}"#;

/// A run of a virtual machine whose supervisor sends `once`, and then `again` for ever.
fn with_fake_supervisor(world: &World, once: &[u8], again: &[u8]) -> Command {
    world.write("../fake.c", FAKE);
    world.admin("[ -e fake ] || cc -w -static -s -o fake fake.c");
    let mut program = fs::read(world.dir.join("fake")).unwrap();
    let at = program.windows(20).position(|text| text == b"the script goes here").unwrap();
    let lengths = [once, again].map(|part| u8::try_from(part.len()).unwrap());
    let script = [&lengths, once, again].concat();
    program[at..][..script.len()].copy_from_slice(&script);
    let [path, digest] = replace(world, "supervisor", &program);
    world.command(&[&path, &digest], "true")
}

/// A real supervisor finds that a fake one wrote nothing.
fn recover_all(world: &World) {
    while world.awf().args(world.runtime_flags()).arg("recover").run().code == 0 {}
}

fn hostile_supervisor(world: &World) {
    let foreign = with_fake_supervisor(world, b"\0\0\0\x0d{\"version\":1}", b"").run();
    foreign.exits(1).says("supervisor is not AWF's");
    for (once, again, message) in misbehaviours() {
        with_fake_supervisor(world, &[GREETING, once].concat(), &again)
            .run()
            .exits(1)
            .says(message);
    }
    recover_all(world);
}

/// The supervisor of these runtimes is built in, so the case speaks on a copy of its connection.
fn hijacked_supervisor(world: &World) {
    for (round, (once, again, message)) in misbehaviours().into_iter().enumerate() {
        let live =
            world.command(&[], &format!("echo {round} >work; echo ready; sleep 300")).start();
        let supervisor = Pid::from_raw(guest_process(world).unwrap()).unwrap();
        let supervisor = pidfd_open(supervisor, PidfdFlags::empty()).unwrap();
        let mut link = File::from(pidfd_getfd(supervisor, 0, PidfdGetfdFlags::empty()).unwrap());
        link.write_all(once).unwrap();
        let is_open = |error: std::io::Error| error.kind() == ErrorKind::WouldBlock;
        while !again.is_empty() && link.write_all(&again).map_or_else(is_open, |()| true) {}
        live.finish().exits(1).says(message);
        assert_eq!(world.read("work"), format!("{round}\n"));
        world.assert_no_residue();
    }
}

fn deaf_supervisor(world: &World) {
    let live = with_fake_supervisor(world, &[GREETING, STARTED, READY].concat(), b"").start();
    live.signal(Signal::TERM);
    live.finish().exits(143).says("the guest did not end the command");

    // This one reports an exit, ends its output, and then keeps its changes to itself.
    let exit = [0, 0, 0, 7, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 2, 2, 1, 0, 0, 0, 2, 2, 2];
    let mut live =
        with_fake_supervisor(world, &[GREETING, STARTED, READY, &exit].concat(), b"").start();
    eventually(|| {
        live.signal(Signal::TERM);
        live.child.try_wait().unwrap().ok_or("it outlives the signals".into())
    });
    live.finish().says("a signal interrupted it");
    recover_all(world);
}

fn frozen_supervisor(world: &World) {
    let live = world.command(&[], "echo finished >work; echo ready; sleep 300").start();
    // gVisor's kernel, which holds the supervisor, is in the processes that runsc has started.
    let holder = if world.runtime == Runtime::Gvisor { "exe" } else { "awf-supervisor" };
    for (pid, _) in world.processes().iter().filter(|process| process.1 == holder) {
        signal(*pid, Signal::STOP);
    }
    live.signal(Signal::TERM);
    live.finish().exits(143).says("the guest did not end the command");
    assert_eq!(world.read("work"), "finished\n");
}

/// The bomb stops by itself at 512 processes, so a broken limit fails the case and spares the host.
fn fork_bomb(world: &World) {
    let script = "echo before >work
        sh -c 'for _ in 1 2 3 4 5 6 7 8 9; do sleep 300 & done; echo within the limit' >control
        sh -c 'i=0; while [ $((i += 1)) -lt 512 ]; do sleep 300 & done; echo all >bomb' 2>/dev/null
        echo ready; read -r _";
    let live = world.command(&["--pids-limit=40"], script).start();
    assert!(world.runtime == Runtime::Gvisor || world.processes().len() < 60);
    live.signal(Signal::TERM);
    live.finish().exits(143);
    if world.runtime == Runtime::Gvisor {
        // Root of a user namespace is past gVisor's own limit, and meets the host's.
        world.write("script", script);
        world.run(&["--pids-limit=20"], "rm work control; unshare -r sh script").exits(1);
    }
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
    world
        .run(&[], script)
        .exits(1)
        .says("No space left on device")
        .says("takes the guest's writes, is full");
    world.awf().arg("clean").run().ok();
    let rescue = ["recover", "apply"].map(|step| world.awf().arg(step).run());
    assert!(world.workspace.join("work").exists(), "{rescue:#?}");
    assert_eq!(world.read("work"), "finished\n");
}

/// A cgroup stands for a small host, on which a bystander holds more memory than the hog can get.
fn fills_the_memory(world: &World) {
    let limits = Limits { memory_bytes: Some(400 << 20), ..Limits::default() };
    let name = world.dir.file_name().unwrap().to_str().unwrap();
    let host = Cgroup::plan(&Hierarchy::find().unwrap().unwrap(), "awf-test", name, limits);
    host.create().unwrap();
    let start = |command: &Command| -> Live {
        let gate = ["bash", "-c", r#"echo ready; read -r _; exec "$@""#, "gate"];
        let mut live = world.through(&gate, command).start();
        fs::write(host.leaves()[0].join("cgroup.procs"), live.child.id().to_string()).unwrap();
        writeln!(live.child.stdin.as_mut().unwrap()).unwrap();
        live
    };
    let bystander = || {
        let script = "import sys; held = b'x' * (240 << 20); print(flush=True); sys.stdin.read()";
        let mut live = start(world.program("python3").args(["-c", script]));
        live.line();
        live
    };
    let hog = "echo finished >work; python3 -c 'held = b\"x\" * (300 << 20)'";

    let first = bystander();
    start(world.program("bash").args(["-c", &hog.replace("work", "control")])).finish().ok();
    first.finish().exits(-9);

    let second = bystander();
    let output = start(&world.command(&[], hog)).finish().says("The host ran short of memory");
    assert_ne!(output.code, 0);
    second.finish().ok();
    assert_eq!(world.read("work"), "finished\n");
    world.assert_no_residue();
    host.remove().unwrap();
}
