//! Coming back to a run: review, conflicts, undo and recovery.

use super::{awf, host, race};
use awf_testkit::{Case, Run, World, eventually};
use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("workspace-review", review).namespace(),
        Case::new("workspace-discard", discard).once(),
        Case::new("workspace-conflict", conflict).namespace().gvisor().qemu(),
        Case::new("workspace-undo", undo).once(),
        Case::new("workspace-which-run", which_run).namespace(),
        Case::new("workspace-recover-paths", recover_paths).namespace(),
        Case::new("workspace-recover", recover).namespace().gvisor().qemu(),
        Case::new("workspace-full-disk", full_disk).once(),
    ]
}

fn json_of(world: &World, arguments: &[&str]) -> Value {
    serde_json::from_str(&awf(world, arguments).ok().stdout).unwrap()
}

fn status(world: &World) -> Value {
    json_of(world, &["runs", "--json"])[0]["status"].clone()
}

fn review(world: &World) {
    host(world, "echo old >f; mkdir sub; cp -a . ../copy");
    let script = "echo new >f; printf 'a\\0b' >sub/binary; echo planted >.envrc; exit 3";
    world
        .run(&["--copy-back=review"], script)
        .exits(3)
        .says("Kept for review: 1 added, 1 modified");
    assert_eq!(world.read("f"), "old\n");
    awf(world, &["runs"]).ok().prints("review").prints("3 waiting");
    awf(world, &["diff", "--stat"]).ok().prints("+1 -1  f").prints("withheld  added");
    awf(world, &["diff", "--color=always"]).ok().prints("\x1b[32m+new");
    let listed = json_of(world, &["diff", "--json", "f"]);
    let change = &listed["changes"][0];
    assert_eq!(
        json!([change["path"], change["state"], change["linesAdded"]]),
        json!(["f", "pending", 1])
    );
    world.write("../patch", awf(world, &["diff"]).ok().says(".envrc is withheld").stdout);

    let id = listed["run"].as_str().unwrap();
    world
        .awf()
        .args(["apply", &id[..6], "binary"])
        .current_dir(world.workspace.join("sub"))
        .run()
        .ok();
    assert_eq!(host(world, "cat f; ls sub"), "old\nbinary");
    awf(world, &["apply", "missing"]).exits(1).says("missing");
    awf(world, &["apply"]).ok().says(".envrc");
    host(world, "cd ../copy; git apply ../patch; diff -r . ../workspace");
    assert_eq!(status(world), "partly-applied");
    awf(world, &["runs", "--remove", id]).ok();
    assert_eq!(world.records().len(), 0);
}

fn discard(world: &World) {
    world.run(&["--copy-back=discard"], "echo new >f; cat f").ok().prints("new");
    assert_eq!((host(world, "ls -A"), status(world)), (String::new(), json!("discarded")));
    awf(world, &["apply"]).exits(1).says("no run in this workspace has changes");
}

fn conflict(world: &World) {
    host(world, "seq 20 >merged; echo base >f");
    race(
        world,
        "sed -i s/^2$/guest/ merged; echo guest >f; echo >other",
        "sed -i s/^19$/host/ merged; echo host >f",
    )
    .exits(1)
    .says("f: changed on both sides");
    awf(world, &["clean"]).ok();
    assert_eq!(host(world, "cat f; ls | xargs"), "host\nf merged");
    awf(world, &["diff", "f"]).ok().prints("-base\n+guest\n");
    awf(world, &["apply"]).exits(1);
    awf(world, &["apply", "--take=guest"]).ok().says("Merged: merged");
    assert_eq!(host(world, "grep -h '[a-z]' f merged | xargs"), "guest guest host");
    awf(world, &["undo"]).ok();
    assert_eq!(host(world, "grep -h '[a-z]' f merged | xargs"), "host host");
}

fn undo(world: &World) {
    host(world, "echo old >f; echo old >g");
    world.run(&[], "echo new >f; echo new >g").ok();
    world.run(&[], "true").ok();
    host(world, "echo later >f");
    awf(world, &["undo"]).exits(1).says("edited after the run: f");
    assert_eq!(host(world, "cat f g | xargs"), "later new");
    awf(world, &["undo", "--keep-edits"]).ok();
    assert_eq!(host(world, "cat f g | xargs"), "later old");
    awf(world, &["undo"]).exits(1).says("no run in this workspace has applied changes");
}

fn which_run(world: &World) {
    host(world, "echo 0 >f; mkdir ../other");
    world.run(&[], "echo 1 >f").ok();
    world.run(&[], "echo 2 >f; echo 2 >g").ok();
    awf(world, &["undo", "g"]).ok();
    assert_eq!(host(world, "ls; cat f"), "f\n2");
    for expected in ["1\n", "0\n"] {
        awf(world, &["undo"]).ok();
        assert_eq!(world.read("f"), expected);
    }

    let overlapping =
        world.command(&["--copy-back=review"], "echo >reviewed; echo ready; cat").start();
    world.run(&[], "echo 3 >f").ok();
    world.run(&[], "echo >unwanted").ok();
    awf(world, &["undo"]).ok();
    overlapping.finish().ok();
    awf(world, &["apply"]).ok();
    assert_eq!(host(world, "ls | xargs"), "f reviewed");
    world.run(&["--workspace-mode=live"], "echo >live").ok();
    awf(world, &["undo"]).exits(1).says("live mode");
    assert_eq!(host(world, "ls | xargs; cat f"), "f live reviewed\n3");

    let ask = |name: &str| format!("curl -s https://{name}.test; echo >{name}; echo ready; cat");
    world.awf().args(["--", &ask("mine")]).start().finish().ok();
    let other =
        world.awf().args(["--", &ask("theirs")]).current_dir(world.dir.join("other")).start();
    let suggested = awf(world, &["logs", "suggest"]).ok().prints("mine.test");
    assert!(!suggested.stdout.contains("theirs"), "{suggested}");
    other.finish().ok();

    let id = json_of(world, &["runs", "--json"])[0]["id"].as_str().unwrap().to_owned();
    host(world, "mv ../workspace ../renamed");
    let renamed = |arguments: &[&str]| {
        world.awf().args(arguments).current_dir(world.dir.join("renamed")).run().ok()
    };
    renamed(&["diff", &id]).prints("b/mine");
    renamed(&["undo"]);
    assert!(!world.dir.join("renamed/mine").exists());
    std::fs::rename(world.dir.join("renamed"), &world.workspace).unwrap();
}

fn recover_paths(world: &World) {
    let run = world.command(&[], "echo >wanted; echo >rest; echo ready; sleep 60").start();
    run.signal(Signal::KILL);
    run.finish();
    eventually(|| {
        Some(status(world)).filter(|status| status == "recoverable").ok_or("still running".into())
    });
    awf(world, &["recover", "wanted"]).ok();
    assert_eq!(host(world, "ls"), "wanted");
    awf(world, &["recover"]).ok();
    assert_eq!(host(world, "ls | xargs"), "rest wanted");
}

/// Kills the VMM or, where there is none, `awf` itself.
fn recover(world: &World) {
    host(world, "mkdir d; echo old >d/f; echo old >gone");
    let run = world
        .command(&[], "mv d e; echo new >>e/f; rm gone; sync -f .; echo ready; sleep 60")
        .start();
    match world.processes().into_iter().find(|(_, name)| name.starts_with("qemu")) {
        Some((vmm, _)) => kill_process(Pid::from_raw(vmm).unwrap(), Signal::KILL).unwrap(),
        None => run.signal(Signal::KILL),
    }
    assert_ne!(run.finish().code, 0);
    eventually(|| {
        Some(status(world)).filter(|status| status == "recoverable").ok_or("still running".into())
    });
    awf(world, &["clean"]).ok();
    awf(world, &["diff"]).exits(1).says("awf recover");
    assert_eq!(host(world, "ls | xargs"), "d gone");

    world.awf().args(world.runtime_flags()).arg("recover").run().ok();
    assert_eq!(host(world, "ls; cat e/f"), "e\nold\nnew");
}

fn full_disk(world: &World) {
    world.admin("mount -t tmpfs -o size=1m,uid=4242,gid=4242 tmpfs workspace");
    host(world, "echo old >a; echo old >z");
    world
        .run(&[], "echo new >a; head -c 2M /dev/zero >big; echo new >z")
        .exits(1)
        .says("No space left")
        .says("they are kept");
    assert_eq!(host(world, "ls -A | xargs; cat a z | xargs"), "a z\nold old");
    world.admin("mount -o remount,size=8m workspace");
    awf(world, &["apply"]).ok();
    assert_eq!(host(world, "cat a z | xargs; wc -c <big"), "new new\n2097152");
}
