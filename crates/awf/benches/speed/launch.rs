//! Launch time, memory and density, and work inside the default runtime.

use crate::{Samples, milliseconds, row};
use awf_testkit::{Caller, Case, Run, Runtime, World};
use std::fs;
use std::process::{Command, Stdio};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("launch-default", default_runtime).once(),
        Case::new("launch-microvm", microvm).qemu(),
        Case::new("launch-firecracker", firecracker).on(Runtime::Firecracker, &[Caller::User]),
        Case::new("launch-phases", phases).once().qemu().on(Runtime::Firecracker, &[Caller::User]),
        Case::new("launch-density", density).once(),
        Case::new("inside-build", build).once(),
        Case::new("inside-git-status", git_status).once(),
        Case::new("inside-streams", streams).once(),
    ]
}

fn peers() -> String {
    std::env::var("AWF_BENCH_PEERS").expect("scripts/bench installs Codex and sets this")
}

/// `true` in the sandbox of Codex's native binary.
fn codex(world: &World) -> Command {
    let binary = world.admin(&format!("find {} -type f -name codex -size +1M", peers()));
    let mut codex = world.program(binary.trim());
    codex.args(["sandbox", "--", "true"]);
    codex
}

/// The world names a certificate for its mocks, which a run with default settings does not have.
fn by_default(awf: &mut Command) -> &mut Command {
    awf.env_remove("SSL_CERT_FILE")
}

pub fn launch_time(world: &World, awf: &mut Command) -> f64 {
    time_and_settle(world, by_default(awf))
}

/// Times a run, then lets its teardown end, which would otherwise slow whatever is timed next.
fn time_and_settle(world: &World, awf: &mut Command) -> f64 {
    let elapsed = milliseconds(awf);
    world.assert_no_residue();
    elapsed
}

fn default_runtime(world: &World) {
    let (peers, mut codex) = (peers(), codex(world));
    let true_in = |words: &str| {
        let mut words = words.split(' ');
        milliseconds(world.program(words.next().unwrap()).args(words).arg("true"))
    };
    let settings = r#"{"network": {"allowedDomains": [], "deniedDomains": []},
        "filesystem": {"denyRead": [], "allowWrite": ["."], "denyWrite": []}}"#;
    world.write(world.home.join(".srt-settings.json"), settings);
    let [ours, trusting, codex, bwrap, runsc, srt] = Samples::interleave(
        61,
        "ms",
        [
            &mut || launch_time(world, world.awf().args(["--", "true"])),
            &mut || time_and_settle(world, world.awf().args(["--", "true"])),
            &mut || milliseconds(&mut codex),
            &mut || true_in("bwrap --unshare-all --ro-bind / /"),
            &mut || true_in("runsc --rootless --network=none do"),
            &mut || true_in(&format!("{peers}/bin/srt")),
        ],
    );
    for (name, peer, target) in [
        ("`codex sandbox`, its native binary", &codex, "≤ 0.25×"),
        ("`runsc do`", &runsc, "none"),
        ("srt", &srt, "none"),
        ("bwrap", &bwrap, "floor"),
    ] {
        let ratio = ours.median() / peer.median();
        row("Launch to exit of `true`", &ours, format!("{name}: {peer}"), ratio, target);
    }
    let (work, ratio) = ("The same with `SSL_CERT_FILE` set", trusting.median() / codex.median());
    row(work, trusting, format!("`codex sandbox`: {codex}"), ratio, "≤ 0.25×");
}

/// An initramfs whose init powers off at once.
fn write_floor(world: &World) {
    world.write("../init.c", "#include <sys/reboot.h>\nint main(void) { reboot(RB_AUTOBOOT); }");
    world.admin("cc -static -Os -s -o init init.c; echo init | cpio -o -H newc >floor.cpio");
}

/// The floor is the same kernel and QEMU, with no devices.
fn microvm(world: &World) {
    let counter = awf_sys::kvm::TimestampCounter::read();
    write_floor(world);
    let khz = counter.khz();
    let mut floor = world.program("qemu-system-x86_64");
    floor.args("-M microvm,rtc=on -accel tcg -cpu max -m 512 -nodefaults -display none -no-reboot -serial stdio".split(' '));
    floor.arg("-kernel").arg(world.bundle.join("vmlinux.bin")).args([
        "-initrd",
        "../floor.cpio",
        "-append",
    ]);
    floor.arg(format!(
        "console=ttyS0 quiet 8250.nr_uarts=1 reboot=t pci=off no_timer_check tsc_early_khz={khz} tsc=reliable"
    ));
    let [ours, floor] = Samples::interleave(
        11,
        "ms",
        [
            &mut || launch_time(world, &mut world.command(&["--qemu-accel=tcg"], "true")),
            &mut || milliseconds(&mut floor),
        ],
    );
    row(
        "Launch to exit in QEMU, emulated",
        &ours,
        format!("Bare QEMU: {floor}"),
        ours.median() / floor.median(),
        "≤ 1.25×",
    );
}

fn firecracker(world: &World) {
    write_floor(world);
    let config = serde_json::json!({
        "boot-source": {
            "kernel_image_path": world.bundle.join("vmlinux.bin"),
            "initrd_path": "../floor.cpio",
            "boot_args": "console=ttyS0 quiet 8250.nr_uarts=1 reboot=k pci=off no_timer_check",
        },
        "drives": [],
        "machine-config": { "vcpu_count": 1, "mem_size_mib": 512 },
    });
    let mut floor = world.program(world.bundle.join("firecracker"));
    floor.args(["--no-api", "--config-file"]).arg(world.write("../floor.json", config.to_string()));
    let launch = |flags: &[&str]| launch_time(world, &mut world.command(flags, "true"));
    launch(&["--firecracker-warm-start"]);
    let [cold, warm, floor] = Samples::interleave(
        15,
        "ms",
        [&mut || launch(&[]), &mut || launch(&["--firecracker-warm-start"]), &mut || {
            milliseconds(&mut floor)
        }],
    );
    let (work, ratio) = ("Launch to exit in Firecracker, cold", cold.median() / floor.median());
    row(work, &cold, format!("Bare Firecracker: {floor}"), ratio, "≤ 1.25×");
    let ratio = warm.median() / cold.median();
    row("The same from a snapshot", &warm, format!("Cold: {cold}"), ratio, "≤ 0.4×");
}

fn phases(world: &World) {
    let is_firecracker = world.runtime == Runtime::Firecracker;
    let flags =
        ["--timings", if is_firecracker { "--firecracker-warm-start" } else { "--timings" }];
    let report = |_| {
        world.assert_no_residue();
        by_default(&mut world.command(&flags, "true")).run().ok().stderr
    };
    let reports: Vec<_> = (0..9).map(report).collect();
    let timed = reports.iter().flat_map(|report| report.lines());
    let timed = timed.filter_map(|line| line.strip_prefix("[INFO]")?.trim().split_once(" ms  "));
    let timed: Vec<_> = timed.collect();
    let phases = timed.iter().rev().take(timed.len() / reports.len()).rev().map(|(_, phase)| {
        let times =
            timed.iter().filter(|other| other.1 == *phase).map(|(time, _)| time.parse().unwrap());
        format!("{phase} {:.1}", Samples::new(times.collect(), "ms").median())
    });
    println!("| {} | {} |", world.runtime.name(), phases.collect::<Vec<_>>().join(", "));
}

/// The proportional set size of all AWF's processes.
pub fn megabytes(world: &World) -> f64 {
    let pss = |(pid, _): &(i32, String)| {
        let rollup = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        let size = rollup.lines().find_map(|line| line.strip_prefix("Pss:"))?;
        size.trim_end_matches("kB").trim().parse::<f64>().ok()
    };
    let processes = world.processes();
    processes.iter().filter(|(_, name)| name.starts_with("awf")).filter_map(pss).sum::<f64>()
        / 1000.0
}

fn density(world: &World) {
    const IDLE: &str = "echo ready; exec cat";
    let idle = || {
        let mut awf = world.command(&[], IDLE);
        by_default(&mut awf);
        awf
    };
    let size_of = |mut awf: Command| {
        let (run, size) = (awf.start(), megabytes(world));
        run.finish().ok();
        world.assert_no_residue();
        size
    };
    let [alone, trusting] = Samples::interleave(
        9,
        "MB",
        [&mut || size_of(idle()), &mut || size_of(world.command(&[], IDLE))],
    );
    let one = alone.median();
    for (work, size) in
        [("Memory of an idle run (PSS)", alone), ("The same with `SSL_CERT_FILE` set", trusting)]
    {
        row(work, &size, "The target: 14 MB", size.median() / 14.0, "≤ 1×");
    }

    let started = std::time::Instant::now();
    let spawn = |_| {
        idle().stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    };
    let mut runs: Vec<_> = (0..200).map(spawn).collect();
    for run in &mut runs {
        std::io::Read::read_exact(run.stdout.as_mut().unwrap(), &mut [0; 6]).unwrap();
    }
    let (each, seconds) = (megabytes(world) / 200.0, started.elapsed().as_secs_f64());
    for run in runs {
        awf_testkit::Output::from(run.wait_with_output().unwrap()).ok();
    }
    row(
        &format!("200 runs at once, all up in {seconds:.1} s"),
        format!("{each:.1} MB each"),
        format!("One alone: {one:.1} MB"),
        each / one,
        "no failure",
    );
}

fn build(world: &World) {
    world.outside("tar xf /usr/src/linux-source-6.1.tar.xz --strip-components=1; make -s tinyconfig prepare; sync").ok();
    let script = "rm -f mm/*.o; make -s -j2 mm/";
    let [ours, outside] = Samples::interleave(
        11,
        "ms",
        [&mut || launch_time(world, &mut world.command(&[], script)), &mut || {
            milliseconds(world.program("bash").args(["-c", script]))
        }],
    );
    let work = "Building Linux's `mm/`, with launch and copy-back";
    row(work, &ours, format!("Outside: {outside}"), ours.median() / outside.median(), "≤ 1.1×");
}

fn git_status(world: &World) {
    let make = "for d in `seq 310`; do mkdir $d; for f in `seq 100`; do echo $d $f >$d/$f; done; done; sleep 1
        git init -q; git add .; git -c user.name=t -c user.email=t@t -c gc.auto=0 commit -qm all; git status; sync";
    world.outside(make).ok();
    let script = "git status -s; start=${EPOCHREALTIME/./}; for n in {1..20}; do git status -s; done; echo $((${EPOCHREALTIME/./} - start))";
    let each =
        |output: awf_testkit::Output| output.ok().stdout.trim().parse::<f64>().unwrap() / 20_000.0;
    let bare = format!(
        "cd ..; rm -rf upper work; mkdir upper work
        unshare -Urm bash -ec 'mount -t overlay -o userxattr,volatile,lowerdir=workspace,upperdir=upper,workdir=work none workspace
            cd workspace; exec unshare --map-user={0} --map-group={0} bash -c \"$0\"' '{script}'
        chmod -R u+rwx work",
        world.uid
    );
    let caching = format!("git config --global core.untrackedCache true; {script}");
    let [ours, caching, outside, bare] = Samples::interleave(
        9,
        "ms",
        [
            &mut || each(world.run(&[], script)),
            &mut || each(world.run(&[], &caching)),
            &mut || each(world.outside(script)),
            &mut || each(world.outside(&bare)),
        ],
    );
    for (name, peer, target) in
        [("Outside", &outside, "≤ 1.3×"), ("On a bare overlay", &bare, "floor")]
    {
        let (work, ratio) =
            ("A repeated `git status`, 31,000 files", ours.median() / peer.median());
        row(work, &ours, format!("{name}: {peer}"), ratio, target);
    }
    let (work, ratio) =
        ("The same with `core.untrackedCache`", caching.median() / outside.median());
    row(work, caching, format!("Outside, without it: {outside}"), ratio, "none");
}

fn streams(world: &World) {
    let through = |program: String| {
        milliseconds(
            world
                .program("bash")
                .args(["-c", &format!("head -c 1G /dev/zero | {program} | wc -c")]),
        )
    };
    let awf = format!("{} -- cat", world.awf_path.display());
    let [ours, plain] =
        Samples::interleave(5, "ms", [&mut || through(awf.clone()), &mut || through("cat".into())]);
    row(
        "1 GiB through standard input and output",
        &ours,
        format!("`cat`: {plain}"),
        ours.median() / plain.median(),
        "none",
    );
}
