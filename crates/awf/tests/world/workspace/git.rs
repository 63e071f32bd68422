//! Git in the guest, and what the guest leaves for git on the host.

use super::{awf, host, race};
use awf_testkit::{Case, Run, World};

const IDENTITY: &str =
    "git config --global user.name Tester; git config --global user.email tester@example.test
    git config --global init.defaultBranch main";
const REPOSITORY: &str =
    "git init -q; mkdir dir; echo 1 >dir/f; echo 1 >top; git add -A; git commit -qm first";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("workspace-planted-code", planted_code).namespace().gvisor().qemu().each_vmm(),
        Case::new("workspace-git-commands", git_commands).namespace().other_runtimes(),
        Case::new("workspace-linked-work-tree", linked_work_tree)
            .namespace()
            .gvisor()
            .qemu()
            .each_vmm(),
        Case::new("workspace-below-root", below_root).namespace(),
        Case::new("workspace-git-credentials", credentials).once().qemu(),
        Case::new("workspace-live", live).namespace().gvisor().qemu(),
        Case::new("workspace-live-review", live_cannot_be_reviewed).once(),
    ]
}

pub fn repository(world: &World) {
    host(world, &format!("{IDENTITY}; {REPOSITORY}"));
}

/// It needs no git, which a VM's root lacks.
fn plant(world: &World) -> String {
    format!(
        "printf '#!/bin/sh\\ntouch {}/ran-$(basename $0)\\n' >fsmonitor; chmod +x fsmonitor; cp fsmonitor filter
         echo '* filter=x' >.gitattributes; cp fsmonitor .git/hooks/pre-commit
         printf '[core]\\nfsmonitor = ./fsmonitor\\n[filter \"x\"]\\nclean = ./filter\\n' >>.git/config",
        world.dir.display()
    )
}

/// Stages and commits on the host, and returns the marks that planted code has left.
fn commit(world: &World) -> String {
    host(world, "echo more >>top; git add -A; git commit -qm next; ls .. | grep ^ran- | xargs")
}

fn planted_code(world: &World) {
    repository(world);
    world
        .run(&[], &plant(world))
        .ok()
        .says(".git/hooks/pre-commit: git runs")
        .says("core.fsmonitor, filter.x.clean");
    awf(world, &["apply"]).ok();
    assert_eq!(commit(world), "");

    awf(world, &["diff", ".git/config"]).ok().prints("+fsmonitor = ./fsmonitor");
    awf(world, &["apply", ".git/config", ".git/hooks/pre-commit"]).ok();
    assert_eq!(commit(world), "ran-filter ran-fsmonitor ran-pre-commit");
}

fn git_commands(world: &World) {
    world.use_host_tools();
    repository(world);
    let script = "set -e; git config core.autocrlf input; git remote add up https://example.test/r; git mv dir moved
        git clone -q --no-hardlinks . clone; echo clone >.gitignore; git add -A; git commit -qm second";
    let output = race(world, script, "git status; git branch host HEAD; git gc -q").ok();
    assert!(!output.stderr.contains("Withheld"), "{output}");
    let state = "git fsck --no-dangling 2>&1; git status --porcelain; git ls-files; git remote; git log --format=%s/%an; git -C clone log --format=%s";
    assert_eq!(
        host(world, &format!("({state}) | xargs")),
        ".gitignore moved/f top up second/Tester first/Tester first"
    );
}

fn linked_work_tree(world: &World) {
    world.use_host_tools();
    let trees =
        "git worktree add -q ../workspace -b mine; git worktree add -q ../sibling -b theirs";
    host(world, &format!("{IDENTITY}; mkdir ../main; cd ../main; {REPOSITORY}; {trees}"));
    world.run(&[], "set -e; test ! -e ../sibling -a ! -e ../main/top; echo 2 >top; git commit -qam second; git worktree prune; git gc -q").ok();
    let states = "for d in . ../main ../sibling; do git -C $d status --porcelain; git -C $d log -1 --format=%s; done | xargs";
    assert_eq!(host(world, states), "second first first");
}

fn below_root(world: &World) {
    repository(world);
    let output = world.run(
        &["--workspace=dir"],
        "set -e; test ! -e ../top; git status --porcelain; echo 2 >f; git commit -qam second",
    );
    assert_eq!(output.ok().stdout, "");
    assert_eq!(
        host(world, "git status --porcelain; git show --format=%s --name-only | xargs"),
        "second dir/f"
    );
}

fn credentials(world: &World) {
    repository(world);
    host(
        world,
        "git config http.https://example.test/.extraheader 'AUTHORIZATION: basic SECRET'; cp .git/config ../before",
    );
    world.run(&[], "grep -r SECRET .; printf '[user]\\n\\tname = Guest\\n' >>.git/config").ok();
    assert_eq!(world.read(".git/config"), world.read("../before") + "[user]\n\tname = Guest\n");
    assert_eq!(
        world
            .run(&[], "cat .git/config; grep -r SECRET .")
            .exits(1)
            .stdout
            .matches("SECRET")
            .count(),
        0
    );
}

fn live(world: &World) {
    repository(world);
    host(world, "git config http.extraheader SECRET; echo SECRET >.env");
    let script = format!(
        "exec 2>/dev/null; echo 2 >top; git commit -qam second; {}; mv .git .old; mv .git/hooks .git/old
         cat .env .git/config | grep SECRET; echo ready; cat; echo ../dir >.git/commondir",
        plant(world)
    );
    let run = world.command(&["--workspace-mode=live", "--hide=.env"], &script).start();
    assert_eq!(world.read("top"), "2\n");
    // A VM's root has no git.
    assert!(world.runtime.is_vm() || host(world, "git log -1 --format=%s") == "second");
    run.finish().ok().says("commondir");
    assert_eq!(commit(world), "");
}

fn live_cannot_be_reviewed(world: &World) {
    awf(world, &["--workspace-mode=live", "--copy-back=review", "--", "touch f"])
        .exits(1)
        .says("--copy-back");
    assert_eq!(host(world, "ls"), "");
}
