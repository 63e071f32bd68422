//! Each feature at a usual size and at ten times that. Neither time nor memory may grow faster.

use crate::{Samples, row};
use awf_sys::cgroup::{Cgroup, Hierarchy, Limits};
use awf_testkit::mock::respond;
use awf_testkit::{Case, Output, World};
use std::fmt::Write;
use std::fs;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const LINEAR: &str = "≤ 10×";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("scale-rules", rules).once(),
        Case::new("scale-logs", logs).once(),
        Case::new("scale-changes", changes).once(),
        Case::new("scale-streams", streams).once(),
        Case::new("scale-requests", requests).once(),
        Case::new("scale-host-tools", host_tools).qemu(),
    ]
}

/// The seconds that a command takes, and the largest resident size in MB of an AWF process.
pub fn cost(world: &World, command: &mut Command) -> (f64, f64) {
    let (started, mut peak) = (Instant::now(), 0.0_f64);
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    while child.try_wait().unwrap().is_none() {
        for (pid, _) in world.processes().iter().filter(|process| process.1.starts_with("awf")) {
            let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
            let size = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
            let size = size.and_then(|size| size.trim_end_matches("kB").trim().parse().ok());
            peak = peak.max(size.unwrap_or(0.0) / 1000.0);
        }
        std::thread::sleep(Duration::from_millis(1).max(started.elapsed() / 100));
    }
    let seconds = started.elapsed().as_secs_f64();
    Output::from(child.wait_with_output().unwrap()).ok();
    (seconds, peak)
}

/// Shows the median of three runs at `size`, and of three at a tenth of it between them.
fn tenfold(
    world: &World,
    work: &str,
    size: usize,
    target: &str,
    mut command: impl FnMut(usize) -> Command,
) {
    let mut costs = [Vec::new(), Vec::new()];
    for _ in 0..3 {
        for (costs, size) in costs.iter_mut().zip([size / 10, size]) {
            world.assert_no_residue();
            costs.push(cost(world, &mut command(size)));
        }
    }
    let [small, large] = costs.map(|costs| {
        let (seconds, megabytes): (Vec<_>, Vec<_>) = costs.into_iter().unzip();
        (Samples::new(seconds, "s"), Samples::new(megabytes, "MB").median())
    });
    let show = |(time, megabytes): &(Samples, f64)| match megabytes {
        0.0 => time.to_string(),
        _ => format!("{time}, {megabytes:.0} MB"),
    };
    let ratio = large.0.median() / small.0.median();
    row(work, show(&large), format!("A tenth: {}", show(&small)), ratio, target);
}

fn rules(world: &World) {
    world.network.page("ok.test", "");
    tenfold(world, "100,000 rules, a tenth of them wildcards", 100_000, LINEAR, |count| {
        let mut list = "ok.test\n".to_owned();
        for number in 0..count {
            let star = if number % 10 == 0 { "api-*." } else { "" };
            writeln!(list, "{star}host{number}.zone{}.test", number % 977).unwrap();
        }
        let flag = format!("--allow-domains-file={}", world.write("../rules", list).display());
        world.command(&[&flag], "curl -fsS 'http://ok.test/[1-10]'")
    });
}

fn logs(world: &World) {
    tenfold(world, "`awf logs stats`, 1,000,000 lines", 1_000_000, LINEAR, |count| {
        let mut log = String::new();
        for number in 0..count {
            let host = format!("host{}.test:443", number % 5000);
            let verdict = "1.1 CONNECT 200 TCP_TUNNEL:HIER_DIRECT";
            let time = 1_800_000_000 + number;
            writeln!(
                log,
                "{time}.000 172.30.0.20:4 {host} 192.0.2.1:443 {verdict} {host} \"curl\""
            )
            .unwrap();
        }
        let mut awf = world.awf();
        awf.args(["logs", "stats", "--source"]).arg(world.write("../access.log", log));
        awf
    });
}

/// A virtual machine may give free memory back to its host, and is then ten times slower to use it
/// again. That would fall on the large size alone, so many files go to memory that has just been
/// used, and a large file goes through a small page cache.
fn changes(world: &World) {
    let files = "for d in `seq $((N / 100))`; do mkdir $d; for f in {1..100}; do echo $f >$d/$f; done; done";
    let scripts = [files, "cp -r . ../e; sync -f ."];
    copied_back(world, "100,000 new files, copied back", 100_000, scripts, |command| {
        world.outside("dd if=/dev/zero of=warm bs=1M count=2000 status=none; rm warm").ok();
        command
    });

    let limits = Limits { memory_bytes: Some(128 << 20), ..Limits::default() };
    let hierarchy = Hierarchy::find().unwrap().expect("this needs a memory cgroup");
    let cgroup = Cgroup::plan(&hierarchy, "awf-bench", "page-cache", limits);
    cgroup.create().unwrap();
    let copy_back = "cp large pack; sync pack; rm large; cp pack large; sync large";
    let scripts = ["yes | head -c ${N}MB >large", copy_back];
    copied_back(world, "One new file of 4 GB, copied back", 4000, scripts, |command| {
        let join = ["sh", "-ec", r#"echo 0 >&0; exec "$@" </dev/null"#, "sh"];
        let mut joined = world.through(&join, &command);
        joined.stdin(fs::File::create(cgroup.leaves()[0].join("cgroup.procs")).unwrap());
        joined
    });
    world.assert_no_residue();
    cgroup.remove().unwrap();
}

/// How the file system itself copes with the size shows in the same writes without a sandbox.
fn copied_back(
    world: &World,
    work: &str,
    size: usize,
    [script, copy_back]: [&str; 2],
    prepare: impl Fn(Command) -> Command,
) {
    let afresh = |size| {
        world.outside("rm -rf d e ~/.local/state/awf; sync").ok();
        format!("N={size}; mkdir d; cd d; {script}")
    };
    tenfold(world, work, size, LINEAR, |size| prepare(world.command(&[], &afresh(size))));
    let work = "The same writes and copies, by `cp` without a sandbox";
    tenfold(world, work, size, "floor", |size| {
        let mut shell = world.program("bash");
        shell.args(["-ec", &format!("{}; {copy_back}", afresh(size))]);
        prepare(shell)
    });
}

fn streams(world: &World) {
    tenfold(world, "1 GB through standard input and output", 1000, LINEAR, |megabytes| {
        let mut shell = world.program("bash");
        let awf = world.awf_path.display();
        shell.args(["-c", &format!("head -c {megabytes}MB /dev/zero | {awf} -- cat")]);
        shell
    });
}

fn requests(world: &World) {
    world.network.site("ok.test", |_, to| respond(to, 200, &[], &[b'x'; 100_000]));
    for (work, flag, before) in [
        ("2,000 downloads of 100 kB, tunnelled", "--log-level=warn", ""),
        ("The same, intercepted", "--ssl-bump", ""),
        ("The same, `--transparent`", "--transparent", "unset https_proxy HTTPS_PROXY;"),
    ] {
        tenfold(world, work, 2000, LINEAR, |count| {
            // Without -k, curl spends its time loading certificates for each connection.
            let script = format!("{before} curl -fsSk 'https://ok.test/[1-{count}]' >/dev/null");
            world.command(&["--allow-domains=ok.test", flag], &script)
        });
    }
}

/// The first start fetches its files from the host, and the second finds them in the guest's cache.
fn host_tools(world: &World) {
    for (work, program) in [
        ("A Python import over `--host-tools`, emulated", "python3 -c 'import asyncio, json, ssl'"),
        ("A Node start over `--host-tools`, emulated", "node -e 0"),
    ] {
        let script = format!("TIMEFORMAT=%R; for n in 1 2; do time {program}; done 2>&1");
        let times = world.run(&["--host-tools"], &script).ok().stdout;
        let times: Vec<f64> = times.lines().map(|line| line.parse().unwrap()).collect();
        let (first, again) = (format!("{:.2} s", times[0]), format!("Again: {:.2} s", times[1]));
        row(work, first, again, times[0] / times[1], "none");
    }
}
