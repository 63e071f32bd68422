//! What is refused before anything starts, and in which words.

use crate::vmm::replace;
use awf_testkit::{Caller, Case, Output, Run, Runtime, World};
use std::fs;

pub fn cases() -> Vec<Case> {
    let (firecracker, cloud_hypervisor, user) =
        (Runtime::Firecracker, Runtime::CloudHypervisor, &[Caller::User]);
    vec![
        Case::new("artifact-policy", artifact_policy).on(Runtime::Qemu, user),
        Case::new("changed-artifact", changed_artifact).qemu(),
        Case::new("version-pins", version_pins).on(Runtime::Qemu, user),
        Case::new("host-requirements", host_requirements).on(Runtime::Qemu, user),
        Case::new("api-timeout", api_timeout).on(firecracker, user).on(cloud_hypervisor, user),
        Case::new("refusals", refusals).once(),
        Case::new("user-namespaces-unusable", user_namespaces_unusable).once(),
        Case::new("settings", settings).once(),
        Case::new("bundle-is-reproducible", bundle_is_reproducible).qemu(),
    ]
}

/// The run fails, and the command does not start.
#[track_caller]
fn refused(world: &World, flags: &[&str]) -> Output {
    let output = world.run(flags, "touch ran").exits(1);
    assert!(!world.workspace.join("ran").exists());
    output
}

fn artifact_policy(world: &World) {
    let bundle = world.bundle.display();
    world.admin(&format!(
        "for name in writable foreign private open/kernel; do install -Dm644 {bundle}/vmlinux.bin $name; done
        chmod 664 writable; chown 77 foreign; chmod 777 open; chmod 640 private; chgrp {} private; ln -s {bundle}/vmlinux.bin link",
        world.uid
    ));
    for (file, message) in [
        ("writable", "QEMU guest kernel must not be group- or world-writable"),
        ("open/kernel", "must not lie in directories group- or world-writable"),
        ("foreign", "must be owned by root or you; uid 77"),
        ("private", "must be readable"),
        ("link", "must be a regular file and not a symbolic link"),
        ("open", "must be a regular file"),
        ("missing", "No such file"),
    ] {
        refused(world, &[&format!("--qemu-kernel={}", world.dir.join(file).display())])
            .says(message);
    }
    let (wrong, right) = ("0".repeat(64), world.digest("rootfs.ext4"));
    refused(
        world,
        &[
            "--qemu-kernel=vmlinux",
            &format!("--qemu-rootfs-sha256={wrong}"),
            "--qemu-supervisor-sha256=abc",
        ],
    )
    .says("3 problems")
    .says("absolute path")
    .says(&format!("QEMU guest rootfs SHA-256 mismatch: expected {wrong}, got {right}"))
    .says("--qemu-supervisor-sha256 must be 64 hexadecimal digits");
    world.run(&[&format!("--qemu-rootfs-sha256={}", right.to_uppercase())], "true").ok();
}

/// A digest is remembered, but not across a change that keeps the size and the modification time.
fn changed_artifact(world: &World) {
    let [path, digest] =
        replace(world, "supervisor", &fs::read(world.bundle.join("awf-supervisor")).unwrap());
    std::thread::sleep(std::time::Duration::from_secs(3));
    world.run(&[&path, &digest], "true").ok();
    assert!(
        world.home.join(".local/state/awf/verified").join(world.digest("awf-supervisor")).exists()
    );
    world.admin("cp -p supervisor before; printf X | dd of=supervisor conv=notrunc; touch -r before supervisor");
    refused(world, &[&path, &digest]).says("SHA-256 mismatch");
}

/// A program that prints `version`, notes that it ran, and otherwise waits. Returns its digest.
fn stand_in(world: &World, name: &str, version: &str) -> String {
    let marker = world.dir.join(format!("{name}.ran"));
    let source = format!(
        "#include <stdio.h>\n#include <unistd.h>\nint main(int count, char **words) {{
            if (count > 2) pause();
            fopen({marker:?}, \"w\"); puts({version:?}); }}"
    );
    world.write(world.dir.join("stand-in.c"), source);
    world.admin(&format!("cc -static -o {name} stand-in.c; sha256sum {name}"))[..64].to_owned()
}

fn version_pins(world: &World) {
    for (runtime, flag, digest_flag, version, message) in [
        (
            "firecracker",
            "binary",
            "binary",
            "Firecracker v1.17.0",
            "Firecracker is pinned to v1.16.1; found v1.17.0",
        ),
        (
            "firecracker",
            "jailer-binary",
            "jailer",
            "Jailer v1.16.0",
            "jailer is pinned to v1.16.1; found v1.16.0",
        ),
        (
            "cloud-hypervisor",
            "binary",
            "binary",
            "cloud-hypervisor v52.0",
            "Cloud Hypervisor is pinned to v53.0; found v52.0",
        ),
    ] {
        let digest = stand_in(world, "vmm", version);
        let attempt = |digest: &str| {
            let (path, select) = (world.dir.join("vmm"), format!("--container-runtime={runtime}"));
            let (path, digest) = (
                format!("--{runtime}-{flag}={}", path.display()),
                format!("--{runtime}-{digest_flag}-sha256={digest}"),
            );
            refused(world, &[&select, &format!("--{runtime}-preview"), &path, &digest])
        };
        attempt(&"1".repeat(64)).says("SHA-256 mismatch");
        assert!(!world.dir.join("vmm.ran").exists(), "it ran before its digest was checked");
        attempt(&digest)
            .says(message)
            .says(&format!("--{runtime}-kernel with --{runtime}-kernel-sha256 is required"));
        fs::remove_file(world.dir.join("vmm.ran")).unwrap();
        world.admin("chmod 644 vmm");
        attempt(&digest).says("must be executable");
    }
}

fn host_requirements(world: &World) {
    let firecracker = ["--container-runtime=firecracker", "--firecracker-preview"];
    let cloud_hypervisor = ["--container-runtime=cloud-hypervisor", "--cloud-hypervisor-preview"];
    world.admin(
        "touch closed; chmod 0 closed; echo 'flags : fpu' >cpuinfo; mount --bind cpuinfo /proc/cpuinfo
        for path in /dev/kvm /dev/net/tun; do test ! -e $path || mount --bind closed $path; done
        for tool in nft mke2fs; do mount --bind /dev/null $(command -v $tool); done
        umount --recursive --lazy /sys/fs/cgroup",
    );
    refused(world, &firecracker)
        .says("Firecracker requires readable and writable /dev/kvm")
        .says("neither vmx nor svm")
        .says("requires readable and writable /dev/net/tun")
        .says(r#"required host tool "nft" was not found on PATH"#)
        .says(r#"required host tool "mke2fs" was not found on PATH"#);
    let output = refused(world, &cloud_hypervisor)
        .says("Cloud Hypervisor requires the cgroup v2 unified hierarchy");
    assert_eq!(output.stderr.contains("Landlock"), awf_sys::confine::landlock_version() < Some(3));

    let awf = world.command(&cloud_hypervisor, "true");
    let without_landlock =
        ["strace", "-o/dev/null", "--inject=landlock_create_ruleset:error=EOPNOTSUPP"];
    let output = world.through(&without_landlock, &awf).run();
    output.exits(1).says("The running kernel does not report Landlock in /sys/kernel/security/lsm");
    world
        .awf()
        .args(["doctor", "firecracker"])
        .run()
        .exits(1)
        .prints("FAIL  /dev/kvm")
        .prints("usermod -aG kvm");
}

fn api_timeout(world: &World) {
    let runtime = world.runtime.name();
    let digest = stand_in(
        world,
        "vmm",
        if world.runtime == Runtime::Firecracker { "v1.16.1" } else { "v53.0" },
    );
    let (path, digest) = (
        format!("--{runtime}-binary={}/vmm", world.dir.display()),
        format!("--{runtime}-binary-sha256={digest}"),
    );
    refused(world, &[&path, &digest, &format!("--{runtime}-api-timeout-ms=300")])
        .says("API socket was not ready within 300 ms");
}

fn refusals(world: &World) {
    let enclaves = format!(
        "--config={}",
        world.write("../enclaves.json", r#"{"enclaves": [{"script": {}}]}"#).display()
    );
    let runner = format!(
        "--config={}",
        world.write("../runner.yaml", "runner: {topology: arc-dind}").display()
    );
    for (runtime, title) in
        [("firecracker", "Firecracker"), ("cloud-hypervisor", "Cloud Hypervisor")]
    {
        let (select, gate) =
            (format!("--container-runtime={runtime}"), format!("--{runtime}-preview"));
        refused(world, &[&select]).says(&format!("requires the opt-in {gate}"));
        for (flag, message) in [
            (enclaves.as_str(), "topology peers and enclaves are disabled"),
            (&runner, "does not support Docker-in-Docker or split filesystems"),
            (
                "--docker-host-path-prefix=/host",
                "does not support Docker-in-Docker or split filesystems",
            ),
            ("--enable-dind", &format!("{title} and Docker-in-Docker are mutually exclusive")),
            ("--dns-over-https", "does not support DNS-over-HTTPS"),
            (
                "--no-enable-api-proxy",
                &format!("{title} preview requires API proxy credential isolation"),
            ),
            ("--legacy-security", "requires strict --network-isolation security"),
            ("--no-network-isolation", "requires strict --network-isolation security"),
        ] {
            refused(world, &[&select, &gate, flag]).says(message);
        }
    }
    world.run(&["--legacy-security", "--network-isolation", "--enable-api-proxy"], "true").ok();
}

/// As under Ubuntu's AppArmor policy: the namespace is created, and then nothing is allowed in it.
fn user_namespaces_unusable(world: &World) {
    world.awf().arg("doctor").run().ok().prints("namespace: ready");
    world.admin(
        "mkdir kernel; cp -r --no-preserve=mode /proc/sys/kernel/seccomp kernel; echo 1 >kernel/apparmor_restrict_unprivileged_userns
        mount --bind kernel /proc/sys/kernel",
    );
    let awf = world.command(&[], "touch ran");
    let restricted = [
        "strace",
        "-fo/dev/null",
        "--trace-path=/proc/self/setgroups",
        "--inject=openat:error=EACCES",
    ];
    let output = world.through(&restricted, &awf).run().exits(1);
    output
        .says("AppArmor restricts user namespaces")
        .says("sudo -E awf")
        .says("--apparmor-profile");
    assert!(!world.workspace.join("ran").exists());
    world
        .awf()
        .args(["doctor", "--apparmor-profile"])
        .run()
        .ok()
        .prints("userns,")
        .prints(world.awf_path.to_str().unwrap());
}

fn settings(world: &World) {
    let directory = |flags: &[&str]| world.run(flags, "pwd").ok().stdout;
    world.write(
        world.home.join(".config/awf/config.yaml"),
        "\u{feff}container:\r\n  containerWorkDir: /usr\r\n",
    );
    let file = format!(
        "--config={}",
        world.write("../run.JSON", r#"{"container": {"containerWorkDir": "/etc"}}"#).display()
    );
    assert_eq!(directory(&[]), "/usr\n");
    assert_eq!(directory(&[&file]), "/etc\n");
    assert_eq!(directory(&[&file, "--container-workdir=/tmp"]), "/tmp\n");
    world.write("../run.JSON", r#"{"container": {"agentTimeout": "soon"}}"#);
    refused(world, &[&file]).says("container.agentTimeout");
    refused(world, &["--agent-timeout=0"]).says("--agent-timeout");
}

fn bundle_is_reproducible(world: &World) {
    let mut build = std::process::Command::new(&world.awf_path);
    build.args(["bundle", "build"]).arg(world.dir.join("again")).env_remove("SUDO_UID").run().ok();
    for name in ["vmlinux.bin", "rootfs.ext4", "awf-supervisor"] {
        assert!(
            world.read("../again/SHA256SUMS").contains(&format!("{}  {name}", world.digest(name))),
            "{name}"
        );
    }
    world.admin("cd again; sha256sum --check --strict SHA256SUMS");
    let verify = || world.awf().args(["bundle", "verify", "../again"]).run();
    verify().ok();
    world.admin("echo >>again/rootfs.ext4; sed -i s/SPDX-2.3/SPDX-2.2/ again/sbom.spdx.json");
    verify().exits(1).says("rootfs.ext4 SHA-256 mismatch").says("sbom.spdx.json does not describe");
}
