//! The forward proxy beside Squid, with the same clients and the same nginx.

use crate::{Samples, row};
use awf_testkit::{Case, Live, Run, World, eventually};
use std::io::Write;
use std::net::TcpStream;
use std::process::Child;

const ROUNDS: usize = 15;
const ORIGIN: &str = "203.0.113.80:80";
const SQUID: &str = "127.0.0.1:3128";
const OURS: &str = "172.30.0.10:3128";
/// Runs each line of its input, and prints what that printed as one line.
const SHELL: &str = r#"echo ready; while read -r line; do echo $(eval "$line" </dev/null); done"#;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("gateway-tunnel", tunnel).once(),
        Case::new("gateway-keep-alive", keep_alive).once(),
        Case::new("gateway-new-connections", new_connections).once(),
    ]
}

struct Peers {
    /// Shells outside and inside the sandbox.
    host: Live,
    guest: Live,
    squid: Child,
}

impl Peers {
    fn start(world: &World) -> Self {
        world.network.add_name("ok.test", [203, 0, 113, 80].into());
        // With sendfile, a small answer takes two packets, and nginx becomes the bottleneck.
        let nginx = format!(
            "master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
            http {{ access_log off; sendfile on; keepalive_requests 100000000; open_file_cache max=9;
                server {{ listen {ORIGIN} backlog=4096; root www;
                    location = /small {{ sendfile off; }} }} }}"
        );
        world.write(world.dir.join("nginx.conf"), nginx);
        world.admin(
            "mkdir www; mount -t tmpfs tmpfs www; mount -t tmpfs tmpfs /dev/shm
            head -c 1K /dev/zero >www/small; head -c 1G /dev/zero >www/large
            nginx -p $PWD -c nginx.conf -e nginx.log >/dev/null 2>&1",
        );
        let squid = format!(
            "http_port {SQUID}\nacl ok dstdomain .ok.test\nhttp_access allow ok\nhttp_access deny all
            cache deny all\naccess_log stdio:{}/squid.log\ncache_log /dev/null\npid_filename none
            pinger_enable off\nvisible_hostname squid\n",
            world.dir.display()
        );
        let config = world.write(world.dir.join("squid.conf"), squid);
        let squid = world.program("squid").arg("-Nf").arg(config).spawn().unwrap();
        eventually(|| TcpStream::connect(SQUID).map_err(|error| error.to_string()));
        world.write("proxy.lua", "wrk.path = 'http://ok.test/small'; wrk.headers.Host = 'ok.test'");
        let host = world.program("bash").args(["-c", SHELL]).start();
        Self { host, guest: world.command(&["--allow-domains=ok.test"], SHELL).start(), squid }
    }

    fn finish(mut self) {
        self.squid.kill().unwrap();
        self.squid.wait().unwrap();
        self.host.finish().ok();
        let output = self.guest.finish().ok();
        assert!(!output.stderr.contains("size limit"), "not every request was logged");
    }
}

/// The number that follows `label` in the command's output.
fn measure(shell: &mut Live, command: &str, label: &str) -> f64 {
    writeln!(shell.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    let output = shell.line();
    let has_failed = ["Non-2xx", "Socket errors", "(Connect:"].iter().any(|s| output.contains(s));
    let rest = output.split_once(label).filter(|_| !has_failed).map(|(_, rest)| rest);
    let number = rest.and_then(|rest| rest.split_whitespace().next()?.parse().ok());
    number.unwrap_or_else(|| panic!("{command}: {output}"))
}

/// The processor time used so far by the processes whose names start with `name`.
fn cpu_seconds(world: &World, name: &str) -> f64 {
    let ticks = |(pid, _): (i32, String)| {
        let stat = std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
        let times = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
        times.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>()
    };
    let processes = world.processes().into_iter().filter(|process| process.1.starts_with(name));
    processes.map(ticks).sum::<f64>() / 100.0
}

fn tunnel(world: &World) {
    let mut peers = Peers::start(world);
    let download = |shell: &mut Live, flags: &str| {
        let report = "-w '%{size_download} at %{speed_download}'";
        let command = format!("curl -sS {flags} -o /dev/null {report} http://ok.test/large");
        measure(shell, &command, &format!("{} at", 1 << 30)) / 1e9
    };
    let mut other = world.program("bash").args(["-c", SHELL]).start();
    let before = ["awf", "squid"].map(|name| cpu_seconds(world, name));
    let [ours, squid, direct] = Samples::interleave(
        ROUNDS,
        "GB/s",
        [
            &mut || download(&mut peers.guest, &format!("-px {OURS}")),
            &mut || download(&mut peers.host, &format!("-px {SQUID}")),
            &mut || download(&mut other, ""),
        ],
    );
    let [our_cpu, squid_cpu] = [("awf", before[0]), ("squid", before[1])]
        .map(|(name, before)| (cpu_seconds(world, name) - before) / ROUNDS as f64);

    let work = "CONNECT tunnel, 1 GiB";
    row(work, &ours, format!("Squid {squid}"), ours.median() / squid.median(), "≥ 2×");
    row(work, &ours, format!("direct {direct}"), ours.median() / direct.median(), "or ≥ 0.9×");
    let (ours, squid) = (format!("{our_cpu:.2} s"), format!("Squid {squid_cpu:.2} s"));
    row("The proxy's CPU time for it", ours, squid, our_cpu / squid_cpu, "≤ 0.33×");
    peers.finish();
}

fn keep_alive(world: &World) {
    let command = |proxy: &str| format!("wrk -t1 -c32 -d1s -s proxy.lua http://{proxy}");
    requests(world, "HTTP, 32 clients, keep-alive", command, "Requests/sec:", "≥ 3×");
}

fn new_connections(world: &World) {
    let command = |proxy: &str| format!("ab -q -n 8000 -c32 -X {proxy} http://ok.test/small");
    requests(world, "HTTP, a new connection each", command, "Requests per second:", "≥ 2×");
}

fn requests(world: &World, work: &str, command: fn(&str) -> String, label: &str, target: &str) {
    let mut peers = Peers::start(world);
    let [ours, squid] = Samples::interleave(
        ROUNDS,
        "req/s",
        [&mut || measure(&mut peers.guest, &command(OURS), label), &mut || {
            measure(&mut peers.host, &command(SQUID), label)
        }],
    );
    row(work, &ours, format!("Squid {squid}"), ours.median() / squid.median(), target);
    peers.finish();
}
