//! What the command leaves is what arrives.

use super::script::random_script;
use super::{awf, host};
use awf_testkit::{Caller, Case, Run, Runtime, World};

/// Each entry's name, type, mode, owner and target, each file's contents, and the mtimes that
/// `touch` set.
const DESCRIBE: &str = "find . -mindepth 1 -printf '%p %y %m %U %l\\n' \\( ! -newermt @2000000 -printf '%p %T@\\n' \\) , \
                        -type f -exec md5sum {} + | LC_ALL=C sort | cat -v";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("workspace-random-operations", random_operations)
            .namespace()
            .gvisor()
            .qemu()
            .each_vmm(),
        Case::new("workspace-directory-rename", directory_rename)
            .namespace()
            .gvisor()
            .qemu()
            .each_vmm(),
        Case::new("workspace-hide", hide).namespace().gvisor().qemu(),
        Case::new("workspace-many-files", many_files).once(),
        Case::new("workspace-private-copy", private_copy).once(),
        Case::new("workspace-foreign-owner", foreign_owner).on(Runtime::Namespace, &[Caller::Root]),
        Case::new("workspace-too-large", too_large).qemu(),
    ]
}

fn random_operations(world: &World) {
    let (rounds, shell) = if world.runtime.is_vm() { (1, "busybox sh") } else { (6, "sh") };
    for round in 0..rounds {
        let mut random = fastrand::Rng::with_seed(100 * world.caller as u64 + round);
        world.write("../setup", random_script(&mut random, 80));
        let script = random_script(&mut random, 80);
        world.write("../script", &script);
        host(
            world,
            &format!(
                "sh ../setup; rm -rf ../plain; cp -a . ../plain; cd ../plain; {shell} ../script"
            ),
        );
        // An undo dates what it restores, so that build tools notice.
        let without_times = DESCRIBE.replace(" %T@", "").replace("! -newermt @2000000", "");
        let original = host(world, &without_times);

        world.run(&[], &script).ok();
        assert_eq!(
            host(world, DESCRIBE),
            host(world, &format!("cd ../plain; {DESCRIBE}")),
            "{script}"
        );
        awf(world, &["undo"]).ok();
        assert_eq!(host(world, &without_times), original, "{script}");
    }
}

/// `mv` would copy where the rename fails, so this makes the system call itself.
fn directory_rename(world: &World) {
    world.use_host_tools();
    host(
        world,
        "mkdir -p d/in/empty to; echo 1 >d/in/f; ln -s in/f d/l; chmod 555 d/in; touch -d @77 d/in d/in/f; cp -a . ../plain",
    );
    let script = "/usr/bin/python3 -c 'import os; os.rename(\"d\", \"to/e\")'; printf '#!/bin/sh\\necho ran' >x; chmod +x x; ./x";
    world.run(&[], script).ok().prints("ran");
    assert_eq!(
        host(world, DESCRIBE),
        host(world, &format!("cd ../plain; {{ {script}; }} >/dev/null; {DESCRIBE}"))
    );
}

fn hide(world: &World) {
    host(world, "mkdir -m 770 d; echo SECRET >.env; echo SECRET >d/key.pem; echo public >d/open");
    let config = world.write("../config.json", r#"{"workspace": {"hide": [".env", "*.pem"]}}"#);
    let output = world
        .run(&["--config", config.to_str().unwrap()], "cat .env d/*; rm d/open; echo new >d/new")
        .ok();
    assert_eq!(output.stdout, "public\n");
    assert_eq!(host(world, "stat -c %a d; cat .env d/*"), "770\nSECRET\nSECRET\nnew");
    if !world.runtime.is_vm() {
        world.run(&["--hide=*.pem"], "cat .env; rm -r d").ok().prints("SECRET");
        assert_eq!(host(world, "ls d"), "key.pem");
    }
}

fn many_files(world: &World) {
    host(world, "for d in $(seq 100); do mkdir $d; (cd $d; seq 1000 | xargs touch); done");
    let awf = world.command(&[], "find . -type f | wc -l; rm -r 1?");
    let mut limited = world.through(&["prlimit", "--nofile=1024"], &awf);
    limited.run().ok().prints("100000").says("10010 removed");
    assert_eq!(host(world, "find . -type f | wc -l"), "90000");
}

/// A rootless overlay can serve neither a submount nor a file of another group.
fn private_copy(world: &World) {
    world.admin("cd workspace; mkdir mounted; mount -t tmpfs -o uid=4242,gid=4242 tmpfs mounted");
    host(world, "echo 1 >mounted/f; echo 1 >mounted/kept; echo 1 >shared");
    world.admin("chgrp 777 workspace/shared");
    let kept = host(world, "stat -c '%i %y' mounted/kept");
    world.run(&[], "echo 2 >>mounted/f; echo 2 >>shared").ok().says("2 modified");
    assert_eq!(
        host(world, "cat mounted/f shared | xargs; stat -c '%i %y' mounted/kept"),
        format!("1 2 1 2\n{kept}")
    );
    awf(world, &["undo"]).ok();
    assert_eq!(host(world, "cat mounted/f shared | xargs"), "1 1");
}

fn foreign_owner(world: &World) {
    world.admin("echo 1 >workspace/f; chown -R 1234:1235 workspace");
    world.run(&[], "echo 2 >f; mkdir d; echo >d/g; chmod u+s d/g; ln -s f l").ok();
    assert_eq!(host(world, "stat -c %u:%g f d d/g l | sort -u; stat -c %a d/g"), "1234:1235\n644");
}

fn too_large(world: &World) {
    host(world, "mkdir target; truncate -s 9G target/big");
    let output = world
        .run(&[], "echo started")
        .exits(1)
        .says("target (9.0 GiB)")
        .says("--max-workspace-size");
    assert_eq!(output.stdout, "");
}
