//! `--secret`, the guest's environment, and the host's other credentials.

use super::canary::{BASIC, KEY, assert_swept, guest_sweep};
use awf_testkit::mock::{Connection, Request, respond};
use awf_testkit::{Case, Output, Run, World};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("credentials-secret-sweep-finds-a-plant", sweep_finds_a_plant).once().qemu(),
        Case::new("credentials-secret-git-clone-and-push", git_clone_and_push).namespace(),
        Case::new("credentials-secret-goes-to-its-host-alone", its_host_alone).once().qemu(),
        Case::new("credentials-secret-echo-is-scrubbed", echo_is_scrubbed).once(),
        Case::new("credentials-secret-needs-a-verified-host", needs_a_verified_host).once(),
        Case::new("credentials-secret-stays-out-of-processes", stays_out_of_processes)
            .namespace()
            .qemu(),
        Case::new("credentials-secret-files-and-ssh-agent", files_and_ssh_agent).namespace(),
        Case::new("credentials-secret-environment-flags", environment_flags).once(),
    ]
}

fn lend(world: &World, flags: &[&str], script: &str) -> Output {
    let flags = [&["--secret=TOKEN@git.test"], flags].concat();
    let script = format!("({script}) || exit; {}", guest_sweep());
    assert_swept(world, world.command(&flags, &script).env("TOKEN", KEY).run().ok())
}

/// The control for every other sweep.
fn sweep_finds_a_plant(world: &World) {
    let script = format!("echo $PLANT > ~/plant; {}", guest_sweep());
    let output = world.run(&[&format!("--env=PLANT={KEY}")], &script);
    output.ok().prints("/plant\n").prints("/environ\n");
}

fn git_backend(root: &Path, request: &Request, to: &mut dyn Connection) -> io::Result<()> {
    if request.header("authorization") != Some(BASIC) {
        return respond(to, 401, &[("www-authenticate", "Basic realm=\"git\"")], b"");
    }
    crate::git_server::http_backend(root, request, to)
}

fn git_clone_and_push(world: &World) {
    world.admin("git init -q --bare -b main server/repo");
    let root = world.dir.join("server");
    world.network.site("git.test", move |request, to| git_backend(&root, request, to));
    let clone = "GIT_TERMINAL_PROMPT=0 git clone -q https://git.test/repo /tmp/repo";
    world.run(&["--allow-domains=git.test"], clone).exits(128).says("could not read Username");

    let commit = "git -c user.name=Agent -c user.email=agent@example.test commit -q --allow-empty";
    lend(
        world,
        &[],
        &format!("{clone} && cd /tmp/repo && {commit} -m pushed && git push -q origin HEAD:main"),
    );
    assert_eq!(world.admin("git -C server/repo log --format=%s"), "pushed\n");
}

fn its_host_alone(world: &World) {
    let (granted, other) =
        (world.network.page("git.test", ""), world.network.page("other.test", ""));
    let script = r#"for url in https://git.test http://git.test https://other.test; do
        curl -fsS -H "authorization: token $TOKEN" -H "x-note: $TOKEN" -d $TOKEN $url/$TOKEN || exit
    done
    curl -v https://other.test 2>&1 | grep issuer:"#;
    let output = lend(world, &["--allow-domains=git.test,other.test"], script);
    output.prints("AWF test authority");

    let requests = [granted.requests.take(), other.requests.take()].concat();
    assert_eq!(requests[0].header("authorization"), Some(&*format!("token {KEY}")));
    assert_eq!(format!("{requests:?}").matches(KEY).count(), 1);
    assert!(requests.len() == 4 && requests.iter().all(|request| request.body != KEY.as_bytes()));
}

fn echo_is_scrubbed(world: &World) {
    world.admin(&format!("printf 'you sent {KEY}' | gzip > echo.gz"));
    let compressed = fs::read(world.dir.join("echo.gz")).unwrap();
    world.network.site("git.test", move |request, to| {
        let sent = request.header("authorization").unwrap_or_default();
        let head = "HTTP/1.1 200 OK\r\nContent-Encoding: gzip\r\nTransfer-Encoding: chunked";
        write!(to, "{head}\r\nX-Sent: {sent}\r\n\r\n")?;
        for byte in &compressed {
            to.write_all(&[b'1', b'\r', b'\n', *byte, b'\r', b'\n'])?;
        }
        to.write_all(b"0\r\n\r\n")
    });
    let ask = r#"curl -isS --compressed -H "authorization: Bearer $TOKEN" https://git.test"#;
    world.outside(&format!("TOKEN=unused; {ask}")).ok().prints(KEY);
    let output = lend(world, &[], &format!(r#"{ask} | sed "s/$TOKEN/PLACEHOLDER/""#));
    output.prints("Bearer PLACEHOLDER").prints("you sent PLACEHOLDER");
}

fn needs_a_verified_host(world: &World) {
    let impostor = world.network.page("impostor.test", "welcome");
    world.network.add_name("git.test", impostor.address);
    let ask = r#"curl -ksS -H "authorization: Bearer $TOKEN" https://git.test || true"#;
    world.outside(ask).ok().prints("welcome");
    impostor.requests.take();
    impostor.connections.take();
    lend(world, &[], ask);
    assert!(!impostor.connections.take().is_empty() && impostor.requests.take().is_empty());
}

/// Only `awf`'s own processes hold the key, and none of them can leave a core dump.
fn stays_out_of_processes(world: &World) {
    let mut command = world.command(&["--secret=TOKEN@git.test"], "echo ready; cat");
    let live = command.env("TOKEN", KEY).env("OPENAI_API_KEY", KEY).start();

    let mut holders = 0;
    for (pid, name) in world.processes() {
        let path = |file| format!("/proc/{pid}/{file}");
        let read = |file| String::from_utf8_lossy(&fs::read(path(file)).unwrap()).into_owned();
        assert!(!read("cmdline").contains(KEY), "{name}");
        if read("environ").contains(KEY) {
            holders += 1;
            assert_eq!(name, "awf");
            // The kernel gives a process's files to root once it may not be dumped or traced.
            assert_eq!(fs::metadata(path("mem")).unwrap().uid(), 0, "{}", read("status"));
        }
    }
    assert!(holders > 0, "the search must find awf itself");
    live.finish().ok();
}

fn files_and_ssh_agent(world: &World) {
    let files = [
        ".ssh/id_ed25519",
        ".aws/credentials",
        ".netrc",
        ".npmrc",
        ".git-credentials",
        ".config/gh/hosts.yml",
        ".claude/.credentials.json",
        ".codex/auth.json",
        ".cargo/credentials.toml",
    ];
    for file in files {
        world.write(world.home.join(file), KEY);
    }
    // Its toolchain is on PATH, so the guest sees this directory.
    world.write(world.home.join(".cargo/bin/tool"), "");
    let socket = world.home.join(".ssh/agent");
    let _agent = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    world.admin(&format!("chmod 777 {}", socket.display()));
    let dial = r#"/usr/bin/python3 -c 'import os, socket
socket.socket(socket.AF_UNIX).connect(os.environ["SSH_AUTH_SOCK"]); print("agent reached")'"#;
    let script = format!("{dial}; {}", guest_sweep());
    let run = |command: &mut Command| {
        let path = format!("{}/.cargo/bin:/usr/bin:/bin", world.home.display());
        command.env("SSH_AUTH_SOCK", &socket).env("PATH", path).run().ok().prints("swept")
    };

    let look = format!("{dial}; cat ~/.netrc; echo swept");
    run(world.program("bash").args(["-c", &look])).prints("agent reached").prints(KEY);
    assert_eq!(run(&mut world.command(&["--env-all"], &script)).stdout, "swept\n");
}

fn environment_flags(world: &World) {
    let file = world.write(world.dir.join("env"), "\u{feff}# note\r\nA=file\r\nB=file\r\n");
    let file = format!("--env-file={}", file.display());
    let run = |flags: &[&str]| {
        let mut command = world.command(flags, "echo $A,$B,$C,$D,$GH_TOKEN.");
        command.envs([("B", "host"), ("C", "host"), ("D", "host"), ("GH_TOKEN", KEY)]).run()
    };
    run(&[]).ok().prints(",,,,.");
    let flags = [&file, "--env-all", "-e", "C=flag,1", "--exclude-env=D", "-e", "GH_TOKEN=x"];
    run(&flags).ok().prints("file,host,flag,1,,.").says("Ignoring --env GH_TOKEN");

    let refused = run(&["-e", &format!("COPY=<{KEY}>")]).exits(1);
    assert!(refused.stdout.is_empty() && !refused.stderr.contains(KEY), "{refused}");
    refused.says("Refusing to pass a real provider credential").says("guest variable COPY");
}
