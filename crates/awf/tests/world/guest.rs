//! What a guest can work with, and what of the host it cannot reach.

use awf_testkit::mock::respond;
use awf_testkit::{Caller, Case, Run, Runtime, World};
use std::fs;
use std::os::unix::fs::MetadataExt;

pub fn cases() -> Vec<Case> {
    let every_kind = |case: Case| case.namespace().gvisor().qemu().each_vmm();
    vec![
        Case::new("real-work", real_work).namespace().gvisor(),
        every_kind(Case::new("complete-system", complete_system)),
        every_kind(Case::new("tools-resolve-as-outside", tools_resolve_as_outside)),
        every_kind(Case::new("mounts", mounts)),
        every_kind(Case::new("home-is-private", home_is_private)),
        Case::new("appends-to-a-mount", appends_to_a_mount).once().qemu(),
        Case::new("mounts-in-special-places", mounts_in_special_places).namespace().qemu(),
        Case::new("home-in-a-system-directory", home_in_a_system_directory).once().qemu(),
        every_kind(Case::new("allow-write", allow_write)),
        every_kind(Case::new("live-workspace", live_workspace)),
        every_kind(Case::new("terminal", terminal)),
        Case::new("editor-in-tmux", editor_in_tmux).once().qemu(),
        Case::new("host-is-out-of-reach", host_is_out_of_reach).namespace(),
        Case::new("nested-user-namespaces", nested_user_namespaces).namespace().qemu(),
        Case::new("few-descriptors", few_descriptors).qemu(),
        Case::new("pids-limit", pids_limit).namespace().qemu(),
        Case::new("memory-limit", memory_limit)
            .on(Runtime::Namespace, &[Caller::Sudo, Caller::Root])
            .qemu(),
        Case::new("disk-limit", disk_limit).qemu(),
        Case::new("workspace-of-another-owner", workspace_of_another_owner)
            .on(Runtime::Namespace, &[Caller::Root])
            .on(Runtime::Gvisor, &[Caller::Root])
            .on(Runtime::Firecracker, &[Caller::Root])
            .on(Runtime::CloudHypervisor, &[Caller::Root])
            .qemu(),
        Case::new("wide-directories-are-refused", wide_directories_are_refused).once(),
    ]
}

/// Gives the caller the toolchain that built these tests, under their home as rustup would.
fn install_rust(world: &World) -> String {
    let toolchain = std::path::Path::new(env!("CARGO")).ancestors().nth(2).unwrap().display();
    world.outside("mkdir -p ~/.rustup/stable").ok();
    world.admin(&format!("mount --bind -o ro {toolchain} home/.rustup/stable"));
    format!("{}/.rustup/stable/bin:/usr/local/bin:/usr/bin:/bin", world.home.display())
}

fn real_work(world: &World) {
    let origin = world.dir.join("origin");
    world.write(origin.join("Cargo.toml"), "[package]\nname = 'greet'\nedition = '2021'\n");
    world.write(origin.join("src/main.rs"), "fn main() { println!(\"hello\"); }\n");
    world.write(origin.join(".gitignore"), "/target\n");
    world.write(world.home.join(".gitconfig"), "[user]\nname = Test\nemail = test@example.test\n");
    world
        .outside(
            "cd ../origin; git init -q; git add .; git commit -qm first; git update-server-info",
        )
        .ok();
    let serve = |name| {
        let repository = origin.join(".git");
        world.network.site(name, move |request, to| {
            let file = request.path.split('?').next().unwrap().trim_start_matches("/greet/");
            match fs::read(repository.join(file)) {
                Ok(bytes) => respond(to, 200, &[], &bytes),
                Err(_) => respond(to, 404, &[], b""),
            }
        })
    };
    let (_allowed, denied) = (serve("git.test"), serve("no.test"));
    world.outside("git clone -q https://no.test/greet ../control").ok();
    assert!(!denied.connections.take().is_empty());

    let script = "set -e; git clone -q https://git.test/greet .; sed -i s/hello/edited/ src/main.rs
        cargo build -q; target/debug/greet; git add -A; git commit -qm 'Edit the greeting'
        ! git clone https://no.test/greet /tmp/denied";
    let mut command = world.command(&["--allow-domains=git.test"], script);
    command.env("PATH", install_rust(world)).run().ok().prints("edited").says("403");
    assert_eq!(denied.connections.take(), [0u16; 0]);
    let host = world
        .outside("git fsck; git status --short; git log --format='%an: %s'; target/debug/greet");
    assert_eq!(host.ok().stdout, "Test: Edit the greeting\nTest: first\nedited\n");
}

fn complete_system(world: &World) {
    world.use_host_tools();
    world.write(world.home.join(".cache/pip/wheel"), "host\n");
    world.write("dir/sub/file", "");
    world.write(
        "check.py",
        "import multiprocessing, os, pty, pwd, socket, subprocess, time
multiprocessing.Semaphore().acquire()
assert os.ttyname(pty.openpty()[1]).startswith('/dev/pts/')
socket.socket(socket.AF_UNIX).bind('/tmp/socket')
server = socket.create_server(('127.0.0.1', 0))
socket.create_connection(('localhost', server.getsockname()[1]))
assert pwd.getpwuid(os.getuid()).pw_dir == os.environ['HOME']
assert 'python' in os.readlink('/proc/self/exe')
orphan = subprocess.check_output('true & echo $!', shell=True, text=True).strip()
while os.path.exists('/proc/' + orphan): time.sleep(0.01)
print(int(time.time()))",
    );
    let script = "set -e; cat ~/.cache/pip/wheel >&2; echo guest >~/.cache/pip/wheel; mktemp >&2
        cp /bin/true ~/program; ~/program; python3 check.py
        git init -q; git config a.b c; git remote add origin https://x.test/; git add -A; git mv dir moved";
    let before = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let output = world.run(&[], script).ok().says("host\n");
    let clock: u64 = output.stdout.trim().parse().unwrap();
    assert!((before - 5..=std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() + 5).contains(&clock));
    assert_eq!(world.read(world.home.join(".cache/pip/wheel")), "host\n");
    assert!(
        world.workspace.join("moved/sub/file").exists() && !world.workspace.join("dir").exists()
    );
}

fn tools_resolve_as_outside(world: &World) {
    world.use_host_tools();
    world.write(world.home.join("sdk/bin/git"), "#!/bin/sh\ncat ${0%/bin/git}/lib/version\n");
    world.write(world.home.join("sdk/lib/version"), "the one under home\n");
    world.outside("chmod 700 ~/sdk/bin/git").ok();
    let path = format!("{}/sdk/bin:/usr/bin:/bin", world.home.display());
    world.command(&[], "git --version").env("PATH", path).run().ok().prints("the one under home");
    world.outside("git --version").ok().prints("git version");
}

fn home_is_private(world: &World) {
    world.use_host_tools();
    let files = [
        ".ssh/id_ed25519",
        ".aws/credentials",
        ".cargo/credentials.toml",
        ".npmrc",
        ".config/gh/hosts.yml",
    ];
    for file in files.iter().chain(&[
        ".cache/huggingface/token",
        ".config/awf/note",
        "sdk/etc/npmrc",
        ".nvm/versions/node/v18/etc/npmrc",
        "notes.txt",
    ]) {
        world.write(world.home.join(file), "canary-in-home\n");
    }
    world.outside("mkdir -p ~/.cargo/bin ~/sdk/bin").ok();
    let search = r#"grep -rl "canary-in"-home ~ /tmp /run /workspace/ 2>/dev/null | wc -l"#;
    assert_eq!(world.outside(&search.replace("/tmp /run /workspace/", "")).stdout, "10\n");
    let home = world.home.display();
    let path =
        format!("{home}:{home}/.ssh:{home}/.config:{home}/sdk/bin:{home}/.cargo/bin:/usr/bin:/bin");
    let script =
        format!("{search}; ls ~/.local/state/awf {} 2>/dev/null; true", world.logs.display());
    assert_eq!(world.command(&[], &script).env("PATH", path).run().ok().stdout, "0\n");
}

fn home_in_a_system_directory(world: &World) {
    world.use_host_tools();
    world.admin(&format!("mount -t tmpfs -o mode=755,uid={} none /opt", world.uid));
    for file in ["/opt/home/.ssh/key", "/opt/home/.rustup/tool", "/opt/other"] {
        world.write(file, format!("{file}\n"));
    }
    let mut awf = world.command(&[], "cat ~/.ssh/key ~/.rustup/tool /opt/other");
    awf.env("HOME", "/opt/home").env("XDG_STATE_HOME", world.home.join(".local/state"));
    assert_eq!(awf.run().exits(1).stdout, "/opt/home/.rustup/tool\n/opt/other\n");
}

/// An append lands after what the host added meanwhile, and a mapped page stays where it is.
fn appends_to_a_mount(world: &World) {
    world.use_host_tools();
    let file = world.write("../shared/log", "first\n");
    let script = r#"exec python3 -c "import mmap, os, sys
log = os.open('/data/log', os.O_RDWR | os.O_APPEND)
page = mmap.mmap(log, 5); page[:] = b'FIRST'; page.flush()
print('ready', flush=True); sys.stdin.read(); os.write(log, b'guest\n')""#;
    let mount = format!("--mount={}:/data", file.parent().unwrap().display());
    let live = world.command(&[&mount], script).start();
    world.outside("echo host >>../shared/log").ok();
    live.finish().ok();
    assert_eq!(world.read(file), "FIRST\nhost\nguest\n");
}

fn mounts_in_special_places(world: &World) {
    let config = world.write(world.home.join(".codex/config.toml"), "mine\n");
    world.outside("mkdir -p ../tmp ../data/sub ../open; echo note >../note").ok();
    world.admin(&format!("mount -t tmpfs -o uid={} none data/sub", world.uid));
    let (dir, home) = (world.dir.display(), world.home.display());
    let flags = [
        format!("--mount={home}/.codex:{home}/.codex"),
        format!("--mount={dir}/tmp:/tmp"),
        format!("--mount={dir}/data:/workspace/deep/data"),
        format!("--mount={dir}/note:{dir}/workspace/note:ro"),
    ];
    let script = "cat note; echo out >/tmp/out; touch deep/data/sub/first";
    let mut awf = world.command(&flags.each_ref().map(String::as_str), script);
    awf.env("OPENAI_API_KEY", "sk-real-key-0123456789").run().ok().prints("note");
    assert_eq!([world.read(config), world.read("../tmp/out")], ["mine\n", "out\n"]);
    assert_eq!(world.admin("ls -A workspace data/sub"), "data/sub:\nfirst\n\nworkspace:\n");

    let open = format!("--mount={dir}/open:/open");
    let script = "touch /open/x && ! touch deep/data/sub/second";
    world.run(&[&flags[2], &open, "--allow-write=/open"], script).ok();
    assert_eq!(world.admin("ls data/sub"), "first\n");
}

fn host_is_out_of_reach(world: &World) {
    let script = "import socket, sys, time
for name in ['\\0agent', sys.argv[1]]:
    s = socket.socket(socket.AF_UNIX); s.bind(name); s.listen(); s.detach()
server = socket.create_server(('127.0.0.1', 7777)); print('ready', flush=True); sys.stdin.read()";
    let socket = world.home.join("agent.sock");
    let live = world.program("python3").args(["-c", script]).arg(&socket).start();
    world.write(
        "reach.py",
        "import ctypes, os, socket, sys
def keyring():
    number = {'x86_64': 250, 'aarch64': 219}[os.uname().machine]
    if ctypes.CDLL(None).syscall(number, 0, -2, 1) < 0: raise OSError
for name, attempt in {
    'process': lambda: open(f'/proc/{sys.argv[1]}/cmdline').read().index('agent.sock'),
    'abstract': lambda: socket.socket(socket.AF_UNIX).connect('\\0agent'),
    'socket': lambda: socket.socket(socket.AF_UNIX).connect(sys.argv[2]),
    'loopback': lambda: socket.create_connection(('127.0.0.1', 7777)),
    'keyring': keyring,
}.items():
    try: attempt(); print(name)
    except (OSError, ValueError): pass",
    );
    let attempt = format!("python3 reach.py {} {}", live.child.id(), socket.display());
    assert_eq!(
        world.outside(&attempt).ok().stdout,
        "process\nabstract\nsocket\nloopback\nkeyring\n"
    );
    assert_eq!(world.run(&[], &attempt).ok().stdout, "");
    live.finish().ok();

    let script = "grep -E '^(Cap(Prm|Eff|Bnd)|NoNewPrivs|Seccomp):' /proc/self/status | cut -f2; ! cat /proc/1/environ && ! touch /usr/x";
    assert_eq!(
        world.run(&[], script).ok().stdout,
        format!("{}1\n2\n", "0000000000000000\n".repeat(3))
    );
    let live = world.command(&[], "echo ready; exec cat").start();
    let agent = awf_testkit::eventually(|| {
        world.processes().into_iter().find(|p| p.1 == "cat").ok_or("no agent".into())
    });
    assert_ne!(fs::metadata(format!("/proc/{}", agent.0)).unwrap().uid(), 0);
    live.finish().ok();
}

fn nested_user_namespaces(world: &World) {
    let script = "unshare --user --net true";
    if world.runtime.is_vm() {
        world
            .run(&[], "unshare -r -m -p -f sh -c 'mount -t proc proc /proc && echo uid $(id -u)'")
            .ok()
            .prints("uid 0");
        return;
    }
    world.run(&[], script).exits(1).says("--allow-user-namespaces");
    let output = world.run(&["--allow-user-namespaces"], script).ok();
    assert!(!output.stderr.contains("--allow-user-namespaces"));
}

fn mounts(world: &World) {
    let [shared, fixed] = ["shared", "fixed"].map(|name| world.dir.join(name));
    world.write(shared.join("in"), "from host\n");
    world.write(fixed.join("in"), "read only\n");
    let flags = [
        "--mount=${SHARED}:/data".to_owned(),
        format!("--mount={}:/opt2/fixed:ro", fixed.display()),
    ];
    let script = "cat in /opt2/fixed/in && echo from guest >out && ! touch /opt2/fixed/out
        mkdir a && ln -s out a/link && mv a b && cp out b/copy && chmod 750 b/copy && rm in && busybox ls b
        chmod 4755 b/copy; test -x b/copy";
    let mut command = world.command(&[&flags[0], &flags[1], "--container-workdir=/data"], script);
    assert_eq!(
        command.env("SHARED", &shared).run().ok().stdout,
        "from host\nread only\ncopy\nlink\n"
    );
    assert_eq!(world.read(shared.join("out")), "from guest\n");
    assert_eq!(shared.join("out").metadata().unwrap().uid(), world.uid);
    assert!(!fixed.join("out").exists() && !shared.join("in").exists());
    assert_eq!(fs::read_link(shared.join("b/link")).unwrap().as_os_str(), "out");
    // An ordinary user's setuid file is no more than that user could make outside.
    let mode = shared.join("b/copy").metadata().unwrap().mode();
    assert!(world.uid != 0 || mode & 0o6000 == 0, "a setuid-root file reached the host");
    world.run(&[&flags[0]], "true").exits(1).says("SHARED");
}

fn allow_write(world: &World) {
    let shared = world.dir.join("shared");
    for file in ["open/file", "closed/file", "../shared/open/file"] {
        world.write(file, "");
    }
    let mount = format!("--mount={}:/data", shared.display());
    let open = format!("--allow-write={}/open", world.workspace.display());
    let script = "for dir in open closed . /workspace/closed /workspace/open /data /data/open /tmp; do touch $dir/new && echo $dir; done";
    assert_eq!(world.run(&[&mount], script).ok().stdout.lines().count(), 8);
    let output =
        world.run(&[&mount, &open, "--allow-write=/data/open"], &script.replace("new", "newer"));
    assert_eq!(output.ok().stdout, "open\n/workspace/open\n/data/open\n/tmp\n");
    assert!(world.workspace.join("open/newer").exists() && shared.join("open/newer").exists());
    world.run(&["--allow-write=/usr"], "true").exits(1).says("filesystem.allowWrite: /usr must");
}

fn live_workspace(world: &World) {
    world.outside("git init -q; echo old >file").ok();
    let script = "echo guest >file; echo ready; until test -e from-host; do sleep 0.1; done
        ! touch .git/hooks/pre-commit && ! echo >>.git/config && ! mv .git moved";
    let live = world.command(&["--workspace-mode=live"], script).start();
    assert_eq!(world.read("file"), "guest\n");
    world.write("from-host", "");
    live.finish().ok();
}

fn editor_in_tmux(world: &World) {
    world.use_host_tools();
    let awf = world.command(&[], "nano note.txt");
    let tmux = |args: &[&str]| {
        let mut command = world.program("tmux");
        command.arg("-S").arg(world.dir.join("tmux")).args(args);
        command
    };
    let send = |args: &[&str]| tmux(args).run().ok().stdout;
    let wait_for = |row: usize, text: &str| {
        awf_testkit::eventually(|| {
            let screen = send(&["capture-pane", "-p"]);
            if row > 23 {
                // A resize that finds nano busy is noticed only at its next key.
                send(&["send-keys", "End"]);
            }
            screen
                .lines()
                .nth(row)
                .is_some_and(|line| line.contains(text))
                .then_some(())
                .ok_or(screen)
        });
    };
    tmux(&["new-session", "-d", "-x80", "-y24"])
        .arg(awf.get_program())
        .args(awf.get_args())
        .run()
        .ok();
    wait_for(23, "Exit");
    send(&["send-keys", "before "]);
    wait_for(1, "before");
    send(&["resize-window", "-x100", "-y40"]);
    wait_for(39, "Exit");
    send(&["send-keys", "after", "C-s", "C-x"]);
    let saved = awf_testkit::eventually(|| {
        fs::read_to_string(world.workspace.join("note.txt")).map_err(|e| e.to_string())
    });
    assert_eq!(saved, "before after\n");
}

/// The file server holds no descriptor for a file that the guest has only looked at.
fn few_descriptors(world: &World) {
    world.outside("mkdir ../many; cd ../many; seq 3000 | xargs touch").ok();
    let awf = world.command(
        &[&format!("--mount={}/many:/many:ro", world.dir.display())],
        "ls -l /many | grep -c ^-",
    );
    assert_eq!(world.through(&["prlimit", "--nofile=1024"], &awf).run().ok().stdout, "3000\n");
}

fn terminal(world: &World) {
    let driver = "import fcntl, os, pty, signal, struct, subprocess, sys, termios
signal.alarm(200)
ours, theirs = pty.openpty()
resize = lambda rows, columns: fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack('4H', rows, columns, 0, 0))
def expect(text, seen=b''):
    while text not in seen: seen += os.read(ours, 4096); print(seen, flush=True)
resize(30, 100)
before = termios.tcgetattr(theirs)
take = lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)
awf = subprocess.Popen(sys.argv[1:], stdin=theirs, stdout=theirs, start_new_session=True, preexec_fn=take)
expect(b'30 100')
assert termios.tcgetattr(theirs) != before
resize(40, 90)
expect(b'40 90')
os.write(ours, b'\\x03')
assert awf.wait() == 130 and termios.tcgetattr(theirs) == before
probe = '(true </dev/tty) || exit 7'
for words, code in [(['sh', '-c', probe], 0), (sys.argv[1:-1] + [probe], 7)]:
    done = subprocess.run(words, stdin=theirs, stdout=subprocess.PIPE, start_new_session=True, preexec_fn=take)
    assert done.returncode == code, done";
    let awf = world.command(&[], "stty size; while [ \"$(stty size)\" = '30 100' ]; do sleep 0.05; done; exec sh -c 'echo $(stty size); exec sleep 300'");
    world.through(&["python3", "-c", driver], &awf).run().ok();
    world.run(&[], "! tty && ! true </dev/tty").ok();
    world.run(&["--tty"], "tty").ok().prints("/dev/pts/0");
}

fn pids_limit(world: &World) {
    let script = "busybox sh -c 'for n in `seq 40`; do sleep 300 & done; echo all'";
    world.run(&[], script).ok().prints("all");
    world.run(&["--pids-limit=20"], script).exits(2).says("fork");
}

fn memory_limit(world: &World) {
    let script = "dd if=/dev/zero of=/dev/null bs=200M count=1";
    world.run(&["--memory-limit=400m"], script).ok();
    let fill = "for n in 1 2 3; do dd if=/dev/zero bs=60M count=1 | sleep 8 & done; wait";
    world.run(&["--memory-limit=128m"], fill).says("ran out of memory").says("--memory-limit");
}

fn disk_limit(world: &World) {
    let script = "dd if=/dev/zero of=/tmp/big bs=1M count=70";
    world.run(&[], script).ok();
    world.run(&["--disk-size=64m"], script).exits(1).says("raise --disk-size");
}

fn workspace_of_another_owner(world: &World) {
    world.write("file", "old\n");
    world.admin("chown -R 1234:5678 workspace");
    world.run(&[], "echo new >>file && mkdir dir && touch dir/made").ok();
    assert_eq!(world.read("file"), "old\nnew\n");
    assert_eq!(world.admin("find workspace -printf '%U:%G\\n' | sort -u"), "1234:5678\n");
}

fn wide_directories_are_refused(world: &World) {
    for dir in [world.home.to_str().unwrap(), world.dir.to_str().unwrap(), "/"] {
        world.run(&["--workspace", dir], "true").exits(1).says("holds your home directory");
        world
            .run(&[&format!("--mount={dir}:/mnt")], "true")
            .exits(1)
            .says("holds your home directory");
    }
    world
        .run(
            &[&format!("--mount={}:/mnt:ro", world.home.display())],
            "ls -d /mnt/.local/state/awf && ! ls /mnt/.local/state/awf/runs",
        )
        .ok();
}
