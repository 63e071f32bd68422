//! The virtual machine monitors: their confinement, their failures and their documented use.

use crate::faults::guest_process;
use awf_testkit::{Caller, Case, Run, Runtime, World, repository};
use rustix::process::Signal;
use serde_json::{Value, json};
use std::fs;
use std::process::Command;

pub fn cases() -> Vec<Case> {
    let (firecracker, cloud_hypervisor) = (Runtime::Firecracker, Runtime::CloudHypervisor);
    vec![
        Case::new("security-assertions", security_assertions)
            .qemu()
            .real_vmms()
            .on(firecracker, &[Caller::Root])
            .on(cloud_hypervisor, &[Caller::Root]),
        Case::new("delegated-cgroup", delegated_cgroup).on(cloud_hypervisor, &[Caller::User]),
        Case::new("boot-failure", boot_failure).qemu().each_vmm(),
        Case::new("cancelled-while-booting", cancelled_while_booting)
            .qemu()
            .on(firecracker, &[Caller::Sudo]),
        Case::new("edits-this-repository", edits_this_repository).on(firecracker, &[Caller::Sudo]),
        Case::new("full-command-line", full_command_line)
            .on(firecracker, &[Caller::Sudo])
            .on(cloud_hypervisor, &[Caller::Sudo]),
        Case::new("warm-start", warm_start).on(firecracker, &[Caller::User, Caller::Root]),
        Case::new("config-file", config_file).on(firecracker, &[Caller::User]),
        Case::new("setup-and-doctor", setup_and_doctor).qemu().each_vmm(),
    ]
}

fn vmm_process(world: &World) -> String {
    format!("/proc/{}", guest_process(world).unwrap())
}

/// The value of a cgroup file of the VMM, by its names in version 2 and version 1.
fn limit(process: &str, controller: &str, files: [&str; 2]) -> Option<String> {
    let groups = fs::read_to_string(format!("{process}/cgroup")).unwrap();
    let group = groups
        .lines()
        .find_map(|line| Some(&line[line.find(":/").filter(|_| line.contains("/awf-"))? + 1..]))?;
    let paths = [
        format!("/sys/fs/cgroup{group}/{}", files[0]),
        format!("/sys/fs/cgroup/{controller}{group}/{}", files[1]),
    ];
    paths.iter().find_map(|path| Some(fs::read_to_string(path).ok()?.trim().to_owned()))
}

fn assert_limited(process: &str) {
    let maximum: u64 =
        limit(process, "memory", ["memory.max", "memory.limit_in_bytes"]).unwrap().parse().unwrap();
    let current: u64 = limit(process, "memory", ["memory.current", "memory.usage_in_bytes"])
        .unwrap()
        .parse()
        .unwrap();
    assert!(maximum == (512 + 256) << 20 && (1..=maximum).contains(&current));
    assert!(limit(process, "cpu", ["cpu.max", "cpu.cfs_quota_us"]).unwrap().starts_with("200000"));
    assert_eq!(limit(process, "pids", ["pids.max"; 2]).unwrap(), "257");
}

fn security_assertions(world: &World) {
    let mut command = world.command(&[], "echo ready; exec sleep 300");
    let live = command.env("OPENAI_API_KEY", "sk-real-key-0123456789").start();
    let process = vmm_process(world);
    let status = fs::read_to_string(format!("{process}/status")).unwrap();
    let field = |name: &str| {
        status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t")).unwrap()
    };
    for ids in [field("Uid"), field("Gid"), field("Groups")] {
        assert!(
            ids.split_whitespace()
                .all(|id| id != "0" && (world.uid == 0 || id == world.uid.to_string())),
            "{status}"
        );
    }
    for set in ["CapInh", "CapPrm", "CapEff", "CapAmb"] {
        assert_eq!(field(set), "0000000000000000");
    }
    assert_eq!(field("NoNewPrivs"), "1");
    // Under the jailer the only filter is Firecracker's own. A build for glibc installs an empty one.
    assert_eq!(field("Seccomp"), "2");
    assert_eq!(fs::read(format!("{process}/environ")).unwrap(), b"");
    assert!(!fs::exists(format!("{process}/root{}", world.dir.display())).unwrap());
    let interfaces = world.admin(&format!(
        "tail -n +3 {process}/net/dev | cut -d: -f1 | tr -d ' ' | grep -xE 'lo|tap.*|veth.*|eth.*'"
    ));
    assert_eq!(interfaces, "lo\ntap0\n");
    if world.caller != Caller::User {
        assert_limited(&process);
    }

    let ask = |path: &str| -> Value {
        let socket = format!("{process}/root/run/api.sock");
        serde_json::from_str(
            &world.admin(&format!("curl -fsS --unix-socket {socket} http://localhost{path}")),
        )
        .unwrap()
    };
    let each = |list: &Value, key: &str| -> Value {
        list.as_array().unwrap().iter().map(|item| item[key].clone()).collect()
    };
    if world.runtime == Runtime::CloudHypervisor {
        let config = &ask("/api/v1/vm.info")["config"];
        assert_eq!(config["landlock_enable"], true);
        assert_eq!(each(&config["disks"], "readonly"), json!([true, true, false]));
        assert_eq!(each(&config["disks"], "image_type"), json!(["Raw", "Raw", "Raw"]));
        assert_eq!(
            (each(&config["net"], "tap"), &config["vsock"]["cid"]),
            (json!(["tap0"]), &json!(3))
        );
        assert!(config["fs"].is_null() && config["devices"].is_null());
    } else if world.runtime == Runtime::Firecracker {
        let config = ask("/vm/config");
        let drives = config["drives"].as_array().unwrap();
        let is_right = |drive: &Value| drive["is_read_only"] == (drive["drive_id"] != "scratch");
        assert!(drives.len() == 3 && drives.iter().all(is_right), "{drives:?}");
        assert_eq!(each(&config["network-interfaces"], "host_dev_name"), json!(["tap0"]));
        assert!(config["vsock"]["guest_cid"] == 3 && config["mmds-config"].is_null());
        // The jailer leaves this file, and the launcher does not.
        assert_eq!(
            fs::exists(format!("{process}/root/firecracker.pid")).unwrap(),
            world.caller != Caller::User
        );
    }
    live.signal(Signal::TERM);
    let output = live.finish().exits(143);
    assert_eq!(
        output.stderr.contains("No cgroup is delegated for memory, CPU, pid limits"),
        world.caller == Caller::User
    );
}

fn delegated_cgroup(world: &World) {
    let group = format!("/sys/fs/cgroup/test-{}", world.dir.file_name().unwrap().display());
    let (uid, own) = (world.uid, std::process::id());
    world.admin(&format!(
        "echo +cpu +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
        mkdir -p {group}/session; chown -R {uid} {group}; echo {own} >{group}/session/cgroup.procs"
    ));
    let live = world.command(&[], "echo ready; cat").start();
    assert_limited(&vmm_process(world));
    assert!(!live.finish().ok().stderr.contains("No cgroup"));
    world.assert_no_residue();
    world.admin(&format!("echo {own} >/sys/fs/cgroup/cgroup.procs; echo $$ >/sys/fs/cgroup/cgroup.procs; rmdir {group}/*/ {group}"));
}

/// The flags that put a file of the test's in the place of an artifact.
pub fn replace(world: &World, part: &str, contents: &[u8]) -> [String; 2] {
    let (runtime, path) = (world.runtime.name(), world.write(world.dir.join(part), contents));
    let digest = world.admin(&format!("chmod 755 {part}; sha256sum {part}"))[..64].to_owned();
    [
        format!("--{runtime}-{part}={}", path.display()),
        format!("--{runtime}-{}-sha256={digest}", part.replace("jailer-binary", "jailer")),
    ]
}

fn boot_failure(world: &World) {
    let [path, digest] = replace(world, "supervisor", b"not a program");
    let output = world.run(&[&path, &digest, "--diagnostic-logs"], "true").exits(1);
    output.says("guest disconnected before readiness").says("Kernel panic");
    let console =
        if world.runtime == Runtime::Firecracker { "jailer-stdout.log" } else { "serial.log" };
    assert!(
        world.read(world.logs.join(world.runtime.name()).join(console)).contains("Kernel panic")
    );
    let [path, digest] = replace(world, "kernel", b"not a kernel");
    world.run(&[&path, &digest], "true").exits(1).says("The command did not start");
}

fn cancelled_while_booting(world: &World) {
    let child = world.command(&[], "sleep 300").spawn().unwrap();
    awf_testkit::eventually(|| guest_process(world));
    rustix::process::kill_process(rustix::process::Pid::from_child(&child), Signal::TERM).unwrap();
    assert_eq!(child.wait_with_output().unwrap().status.code(), Some(143));
}

fn edits_this_repository(world: &World) {
    let (source, uid) = (repository(), world.uid);
    let source = source.display();
    world.admin(&format!(
        "printf '[safe]\\ndirectory = *\\n' >gitconfig
        GIT_CONFIG_GLOBAL=$PWD/gitconfig git clone -q --no-hardlinks {source} checkout
        rmdir workspace; mv checkout workspace; chown -R {uid}:{uid} workspace"
    ));
    world.run(&[], "sed -i 's/^version = .*/version = \"9.9.9\"/' Cargo.toml").ok();
    assert_eq!(world.outside("git status --short").ok().stdout, " M Cargo.toml\n");
    assert!(world.read("Cargo.toml").contains("version = \"9.9.9\""));
}

/// Only the required flags and the lab's timeout, each as two words, and through the real sudo.
fn full_command_line(world: &World) {
    let site = world.network.page("example.com", "Example Domain");
    let uid = world.uid;
    world.admin(&format!(
        "cp /etc/passwd passwd; echo 'operator:x:{uid}:{uid}::{}:/bin/sh' >>passwd; mount --bind passwd /etc/passwd
        printf 'Defaults !fqdn, !pam_acct_mgmt, !pam_session\\noperator ALL=(ALL) NOPASSWD:SETENV: ALL\\n' >sudoers
        chmod 440 sudoers; mount --bind sudoers /etc/sudoers",
        world.home.display()
    ));
    let flags = world.runtime_flags().into_iter().filter(|flag| !flag.contains("-vcpus"));
    let mut sudo = world.program("sudo");
    sudo.arg("-E").arg(&world.awf_path);
    for flag in flags {
        let supervisor = if world.runtime == Runtime::Firecracker {
            "/awf-firecracker-supervisor"
        } else {
            "/awf-supervisor"
        };
        sudo.args(flag.replace("/awf-supervisor", supervisor).splitn(2, '='));
    }
    sudo.args((world.runtime == Runtime::CloudHypervisor).then_some("--enable-api-proxy"));
    sudo.args(["--allow-domains", "example.com", "--", "curl", "-s", "https://example.com"]);
    let exited = format!("[{}] Agent command exited with code 0", world.runtime.name());
    assert_eq!(sudo.run().ok().says(&exited).stdout, "Example Domain");
    assert_eq!(site.connections.take(), [443]);
    world.assert_no_residue();
    assert_eq!(world.admin(&format!("find home workspace ! -uid {uid}")), "");
}

fn config_file(world: &World) {
    let file = |name: &str| world.bundle.join(name);
    let config = json!({
        "containerRuntime": "firecracker",
        "firecracker": {
            "previewEnabled": true,
            "firecrackerBinary": file("firecracker"),
            "jailerBinary": file("jailer"),
            "kernelPath": file("vmlinux.bin"),
            "rootfsPath": file("rootfs.ext4"),
            "supervisorPath": file("awf-firecracker-supervisor"),
            "vcpuCount": 2,
            "memoryMib": 512,
            "apiTimeoutMs": 60000,
            "sha256": {
                "firecracker": world.digest("firecracker"),
                "jailer": world.digest("jailer"),
                "kernel": world.digest("vmlinux.bin"),
                "rootfs": world.digest("rootfs.ext4"),
                "supervisor": world.digest("awf-firecracker-supervisor"),
            },
        },
    });
    let path = world.write(world.dir.join("awf.json"), config.to_string());
    let output =
        world.awf().arg("--config").arg(path).args(["--", "echo $AWF_RUNTIME; nproc"]).run();
    assert_eq!(output.ok().stdout, "firecracker\n2\n");
}

fn warm_start(world: &World) {
    const TAKING: &str = "Taking a snapshot";
    let site = world.network.page("ok.test", "page");
    let snapshots = world.home.join(".local/share/awf/snapshots");
    let run = |more: &[&str], marker: &str| {
        let flags = ["--firecracker-warm-start", "--diagnostic-logs", "--allow-domains=ok.test"];
        let script = format!(
            "date +%s; head -c 16 /dev/urandom | md5sum; cat /proc/sys/kernel/random/boot_id
            echo {marker} >>work; ls /tmp; touch /tmp/{marker}"
        );
        let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let (before, output) = (now(), world.run(&[&flags, more].concat(), &script).ok());
        let time: u64 = output.stdout.lines().next().unwrap().parse().unwrap();
        assert!((before..=now()).contains(&time) && output.stdout.lines().count() == 3, "{output}");
        assert!(world.read(world.logs.join("firecracker/runtime.json")).contains("Start\": true"));
        output
    };
    let first = run(&[], "first-marker").says(TAKING);
    let second = run(&[], "second-marker");
    assert!(!second.stderr.contains(TAKING), "{second}");
    let mut random = first.stdout.lines().zip(second.stdout.lines()).skip(1);
    assert!(random.all(|(first, second)| first != second), "{first}{second}");
    assert_eq!(world.read("work"), "first-marker\nsecond-marker\n");
    let flags = ["--firecracker-warm-start", "--allow-domains=ok.test"];
    world.run(&flags, "curl -fsS ok.test").ok().prints("page");
    assert_eq!(site.connections.take(), [80]);
    if world.caller == Caller::Root {
        return;
    }

    run(&["--firecracker-memory-mib=96"], "smaller-marker").says(TAKING);
    let small = format!("$(find {} -size 96M)", snapshots.display());
    let holds = |text: &str| world.outside(&format!("grep -qF -e {text} {small}")).code == 0;
    assert!(holds("awf-supervisor") && !holds("smaller-marker"));
    world.outside(&format!("echo x | dd of={small} conv=notrunc bs=1M seek=80")).ok();
    run(&["--firecracker-memory-mib=96"], "last").says("its memory file SHA-256 mismatch");
}

fn setup_and_doctor(world: &World) {
    let runtime = world.runtime.name();
    let doctor = |command: &mut Command, code| -> Value {
        let report: Value = serde_json::from_str(
            &command.args(["doctor", "--json", runtime]).run().exits(code).stdout,
        )
        .unwrap();
        report["runtimes"][0].clone()
    };
    let before = doctor(&mut world.awf(), 1);
    assert!(
        before["ready"] == false && before.to_string().contains("`awf setup` records it"),
        "{before}"
    );

    let settings = r#"{"logging": {"logLevel": "info"},
        "firecracker": {"apiTimeoutMs": 60000}, "cloudHypervisor": {"apiTimeoutMs": 60000}}"#;
    let config = world.write(world.home.join(".config/awf/config.json"), settings);
    world
        .awf()
        .args(["setup", runtime, "--bundle"])
        .arg(&world.bundle)
        .run()
        .ok()
        .says("Importing")
        .says("Ready");
    assert!(
        world.read(&config).contains("logLevel")
            && world.read(&config).contains(&world.digest("vmlinux.bin"))
    );
    let after = doctor(&mut world.awf(), 0);
    assert_eq!(
        after["checks"].as_array().unwrap().last().unwrap(),
        &json!({ "name": "trial run", "ok": true, "required": true })
    );
    world.awf().args(["--container-runtime", runtime, "--", "uname -r"]).run().ok().prints("6.1.");
    world.assert_no_residue();
    assert_eq!(world.admin(&format!("find home ! -uid {}", world.uid)), "");
}
