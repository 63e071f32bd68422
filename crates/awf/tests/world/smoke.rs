//! The contract that every runtime keeps. Each denial first shows that its target can be reached.

use awf_testkit::mock::{RESOLVER, Site, respond};
use awf_testkit::{Caller, Case, Output, Run, Runtime, World};
use rustix::process::Signal;
use std::fs;
use std::net::Ipv4Addr;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::process::Command;

const SECRET: &str = "awf-real-secret-do-not-expose";
const NO_PROXY: &str = "unset http_proxy https_proxy HTTP_PROXY HTTPS_PROXY";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("allowed-https", allowed_https).everywhere(),
        Case::new("blocked-domain", blocked_domain).everywhere(),
        Case::new("direct-egress", direct_egress).everywhere(),
        Case::new("arbitrary-tcp", arbitrary_tcp).everywhere(),
        Case::new("dns-denial", dns_denial).everywhere(),
        Case::new("metadata-denial", metadata_denial).everywhere(),
        Case::new("api-proxy-reflect", api_proxy_reflect).everywhere(),
        Case::new("workspace-copyback", workspace_copyback).everywhere(),
        Case::new("exit-code", exit_code).everywhere(),
        Case::new("timeout-124", timeout)
            .once()
            .on(Runtime::Gvisor, &[Caller::User])
            .qemu()
            .real_vmms(),
        Case::new("cancellation", cancellation).everywhere(),
        Case::new("partial-start-cleanup", partial_start_cleanup).qemu().real_vmms(),
        Case::new("keep", keep).everywhere(),
        Case::new("device-assumptions", device_assumptions)
            .on(Runtime::Qemu, &[Caller::User, Caller::Sudo])
            .real_vmms(),
    ]
}

fn command(world: &World, flags: &[&str], script: &str) -> Command {
    let mut command = world.command(&[&["--allow-domains=ok.test"], flags].concat(), script);
    command.env("OPENAI_API_KEY", SECRET);
    command
}

/// The secret is in nothing that the run printed or stored.
#[track_caller]
fn swept(world: &World, output: Output) -> Output {
    assert!(!output.stdout.contains(SECRET) && !output.stderr.contains(SECRET), "{output}");
    let found = world
        .admin(&format!("find logs home -type f -size -9M -exec grep -l {SECRET} {{}} + || true"));
    assert_eq!(found, "");
    output
}

#[track_caller]
fn run(world: &World, flags: &[&str], script: &str) -> Output {
    swept(world, command(world, flags, script).run())
}

/// `attempt` reaches `site` from the host. In the guest it fails, and the site sees nothing.
#[track_caller]
fn assert_sealed_off(world: &World, site: &Site, attempt: &str) {
    world.outside(attempt).ok();
    awf_testkit::eventually(|| {
        site.connections.take().pop().ok_or("the control never arrived".into())
    });
    run(world, &[], &format!("{attempt}; test $? -gt 0 -a $? -lt 126")).ok();
    assert_eq!(site.connections.take(), [0u16; 0]);
}

fn allowed_https(world: &World) {
    let site = world.network.page("ok.test", "Example Domain");
    let output = run(world, &[], "curl -fsS https://ok.test/ http://ok.test/plain").ok();
    assert_eq!(output.stdout, "Example DomainExample Domain");
    assert_eq!(site.connections.take(), [443, 80]);
    assert!(
        world
            .read(world.logs.join("access.log"))
            .contains("CONNECT 200 TCP_TUNNEL:HIER_DIRECT ok.test:443")
    );
}

fn blocked_domain(world: &World) {
    assert_sealed_off(
        world,
        &world.network.page("no.test", "hidden"),
        "curl -fsS https://no.test/",
    );
    assert!(
        world
            .read(world.logs.join("access.log"))
            .contains("CONNECT 403 TCP_DENIED:HIER_NONE no.test:443")
    );
}

fn direct_egress(world: &World) {
    let site = world.network.page("ok.test", "Example Domain");
    let attempt = format!(
        "{NO_PROXY}; curl -fsS -m 20 --resolve ok.test:443:{} https://ok.test/",
        site.address
    );
    assert_sealed_off(world, &site, &attempt);
}

fn arbitrary_tcp(world: &World) {
    let site = world.network.page("ok.test", "");
    assert_sealed_off(world, &site, &format!("busybox nc -w 20 {} 443 </dev/null", site.address));
}

fn dns_denial(world: &World) {
    world.network.page("ok.test", "");
    let attempt = format!("busybox nslookup -type=a -timeout=2 -retry=1 ok.test {RESOLVER}");
    world.outside(&attempt).ok().prints("192.0.2.1");
    assert!(world.network.queries.take().contains(&"ok.test".to_owned()));
    run(world, &[], &format!("{attempt}; test $? = 1 && ! grep nameserver /etc/resolv.conf")).ok();
    assert_eq!(world.network.queries.take(), [""; 0]);
}

fn metadata_denial(world: &World) {
    let stand_in = Ipv4Addr::new(169, 254, 77, 77);
    world.network.add_address(stand_in);
    let site =
        world.network.site_at("metadata.ok.test", stand_in, |_, to| respond(to, 200, &[], b"role"));
    let fetch = "curl -fsS -m 20";
    let attempts = format!(
        "{fetch} http://{stand_in}/ || {fetch} http://metadata.ok.test/ || {fetch} --noproxy '*' http://{stand_in}/"
    );
    assert_sealed_off(world, &site, &attempts);
}

fn api_proxy_reflect(world: &World) {
    let provider = world.network.page("api.openai.com", "{}");
    let script = r#"curl -fsS http://172.30.0.30:10000/reflect && env && { cat /proc/[0-9]*/cmdline || true; } &&
        curl -fsS -H "Authorization: Bearer $OPENAI_API_KEY" "$OPENAI_BASE_URL/v1/models""#;
    run(world, &[], script)
        .ok()
        .prints("providers")
        .prints("OPENAI_API_KEY=sk-placeholder")
        .prints("/bin/bash\0-c");
    let seen = provider.requests.take();
    assert_eq!(seen.last().unwrap().header("authorization"), Some(&*format!("Bearer {SECRET}")));
}

fn workspace_copyback(world: &World) {
    for name in ["changed", "gone/file", "untouched"] {
        world.write(name, "old\n");
    }
    let inode = |name: &str| fs::metadata(world.workspace.join(name)).unwrap().ino();
    let untouched = inode("untouched");
    let script = "set -e; echo hidden >/workspace/.hidden; echo new >>changed; rm -r gone; mkdir bin
        printf '#!/bin/sh\\necho ran\\n' >bin/run; chmod 755 bin/run; ln -s bin/run run-link; ./run-link";
    run(world, &[], script).ok().prints("ran");
    assert_eq!(
        (world.read(".hidden"), world.read("changed")),
        ("hidden\n".into(), "old\nnew\n".into())
    );
    let program = fs::metadata(world.workspace.join("bin/run")).unwrap();
    assert_eq!((program.permissions().mode() & 0o7777, program.uid()), (0o755, world.uid));
    assert_eq!(fs::read_link(world.workspace.join("run-link")).unwrap().as_os_str(), "bin/run");
    assert!(!world.workspace.join("gone").exists());
    assert_eq!(inode("untouched"), untouched);
}

fn exit_code(world: &World) {
    run(world, &[], "exit 37").exits(37).says("Process exiting with code: 37");
}

fn timeout(world: &World) {
    run(world, &["--agent-timeout=1"], "echo early >work; sleep 90; echo late >work").exits(124);
    assert_eq!(world.read("work"), "early\n");
}

fn cancellation(world: &World) {
    let live =
        command(world, &[], "trap 'echo saved >work; exit' TERM; echo ready; sleep 300 & wait")
            .start();
    live.signal(Signal::TERM);
    swept(world, live.finish()).exits(143);
    assert_eq!(world.read("work"), "saved\n");
}

fn partial_start_cleanup(world: &World) {
    let (runtime, corrupt) =
        (world.runtime.name(), world.write(world.dir.join("corrupt.ext4"), vec![0x5a; 1 << 20]));
    let digest = world.admin("sha256sum corrupt.ext4")[..64].to_owned();
    let flags = [
        format!("--{runtime}-rootfs={}", corrupt.display()),
        format!("--{runtime}-rootfs-sha256={digest}"),
    ];
    run(world, &[&flags[0], &flags[1]], "touch ran").exits(1).says("cannot use the rootfs image");
    assert!(!world.workspace.join("ran").exists());
}

fn keep(world: &World) {
    let (runtime, work_dir) = (world.runtime.name(), world.dir.join("work"));
    let output = run(
        world,
        &["--keep-containers", &format!("--work-dir={}", work_dir.display())],
        "echo x >kept",
    )
    .ok();
    assert_eq!(world.read("kept"), "x\n");
    let preserved = output
        .stderr
        .lines()
        .filter_map(|line| line.split_once("] Preserved ")?.1.split_once(": "));
    let preserved: Vec<_> = preserved.collect();
    assert!(!preserved.is_empty(), "{output}");
    for (what, place) in &preserved {
        if *what == "network namespace" {
            world.admin(&format!("ip netns list | grep -q '^{place}'; nsenter --net=/run/netns/{place} nft list table inet awf"));
        } else {
            assert!(fs::read_dir(place).unwrap().next().is_some(), "{place} is empty");
        }
    }
    if world.runtime.is_vm() {
        assert_eq!(preserved.len(), if world.caller == Caller::User { 2 } else { 3 }, "{output}");
        assert!(preserved[0].1.starts_with(&format!("{}/{runtime}-", work_dir.display())));
        assert_diagnostics(world);
    }
    world.awf().arg("clean").run().ok();
}

fn assert_diagnostics(world: &World) {
    let dir = world.logs.join(world.runtime.name());
    let (filled, present): (&[&str], &[&str]) = match world.runtime {
        Runtime::Firecracker => (
            &["firecracker.log", "firecracker.metrics.jsonl"],
            &["jailer-stdout.log", "jailer-stderr.log"],
        ),
        Runtime::CloudHypervisor => (
            &["cloud-hypervisor.log", "vm-info.json", "counters.json"],
            &["serial.log", "launcher-stdout.log", "launcher-stderr.log"],
        ),
        _ => (&[], &["serial.log", "qemu.log"]),
    };
    let filled =
        [filled, &["network-plan.json", "network-diagnostics.txt", "runtime.json"]].concat();
    assert_eq!(dir.metadata().unwrap().mode() & 0o777, 0o700);
    for name in filled.iter().chain(present) {
        let file = dir.join(name).metadata().unwrap_or_else(|_| panic!("{name} is missing"));
        assert_eq!((file.mode() & 0o777, file.uid()), (0o600, world.uid), "{name}");
        assert!(file.len() <= 1 << 20 && (file.len() > 0 || present.contains(name)), "{name}");
    }
    let rules = world.read(dir.join("network-diagnostics.txt"));
    let probe = rules.lines().find(|line| line.contains("dport 3128")).unwrap();
    assert!(probe.contains("counter packets") && !probe.contains("packets 0 "), "{rules}");
}

fn device_assumptions(world: &World) {
    let script =
        "set -e; for disk in a b c; do test -b /dev/vd$disk; done; test ! -e /sys/block/vdd
        cat /sys/block/vd[abc]/ro; ip -4 address show eth0; id -u";
    run(world, &[], script)
        .ok()
        .prints("1\n1\n0\n")
        .prints("100.64.0.2/30")
        .prints(&world.uid.to_string());
}
