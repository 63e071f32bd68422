//! A kill or a full disk at any system call of an apply or an undo.
//!
//! The test runs itself as the victim, under `strace`, which injects the fault.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use awf_workspace::{ApplyOptions, CopyBack, Status, Store};

use crate::world::{Snapshot, World, assert_same, contents};

const SETUP: &str =
    "git init -q --template=; git commit -q --allow-empty -m old; mkdir to-file gone
    echo old >edited; echo old >to-dir; echo old >to-file/f; echo old >gone/f; ln -s old link";
const WORK: &str = "git commit -q --allow-empty -m new; echo newer >edited; rm -r to-dir to-file gone; ln -sf new link
    mkdir to-dir; echo new >to-dir/f; ln to-dir/f twin; echo new >to-file; chmod 555 to-dir";
/// Every call by which an apply changes a disk. A file is only ever created just before one.
const CALLS: &[&str] = &[
    "write",
    "pwrite64",
    "copy_file_range",
    "fchmod",
    "utimensat",
    "fchown",
    "fchownat",
    "mkdir",
    "mkdirat",
    "linkat",
    "symlinkat",
    "rename",
    "renameat",
    "renameat2",
    "unlink",
    "unlinkat",
    "fsync",
    "fdatasync",
];

/// Returns true in the victim, once it has done its job.
fn act_as_victim() -> bool {
    let Some(state) = env::var_os("VICTIM_STATE") else { return false };
    let store = Store::open(&PathBuf::from(state)).unwrap();
    let mut run = store.run(&env::var("VICTIM_RUN").unwrap()).unwrap();
    let _ = match run.info().status {
        Status::Applied => run.undo(false),
        _ => run.apply(&ApplyOptions::default()),
    };
    true
}

/// Whether the victim got as far as the `nth` such call.
fn inject(world: &World, call: &str, fault: &str, nth: &str) -> bool {
    let log = world.outside("strace.log");
    let output = Command::new("strace")
        .args([
            "-f",
            "-e",
            &format!("trace=?{call}"),
            "-e",
            &format!("inject=?{call}:{fault}:when={nth}"),
            "-o",
        ])
        .args([&log, &env::current_exe().unwrap()])
        .args(["--exact", std::thread::current().name().unwrap(), "--quiet"])
        .env("VICTIM_STATE", world.outside("state"))
        .env("VICTIM_RUN", world.latest().id)
        .output()
        .expect("these tests need strace");
    let log = std::fs::read_to_string(log).unwrap();
    let injected = log.contains("(INJECTED)") || log.contains("killed by SIGKILL");
    assert!(injected || output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    injected
}

fn state(world: &World) -> Snapshot {
    let mut state = contents(&world.workspace);
    // An undo leaves objects, and a second apply may add to the reflogs and refresh the index.
    state.retain(|path, _| {
        ![".git/objects", ".git/logs", ".git/index"].iter().any(|it| path.starts_with(it))
    });
    state
}

/// Runs `recover` after each fault that `fault` and `repeat` describe, and counts them.
fn each_fault(
    undo: bool,
    fault: &str,
    repeat: &str,
    recover: impl Fn(&World, &Snapshot, &Snapshot, &str),
) -> usize {
    let world = World::new(SETUP);
    let old = state(&world);
    world.guest(WORK).finish(CopyBack::Apply);
    let new = state(&world);
    let mut faults = 0;
    for call in CALLS {
        for nth in 1.. {
            match (undo, world.latest().status) {
                (false, Status::Applied) => drop(world.reopen().undo(false).unwrap()),
                (true, _) => drop(world.apply(&[], None)),
                _ => {}
            }
            if !inject(&world, call, fault, &format!("{nth}{repeat}")) {
                break;
            }
            let context = format!("after {fault} at {call} number {nth}");
            let now = state(&world);
            for path in old.keys().chain(new.keys()) {
                let [now, old, new] = [&now, &old, &new]
                    .map(|tree| tree.get(path).filter(|entry| !entry.bytes.is_empty()));
                assert!(now == old || now == new, "{path:?} is torn or lost {context}: {now:?}");
            }
            recover(&world, &old, &new, &context);
            faults += 1;
        }
    }
    faults
}

fn finish(world: &World, _: &Snapshot, new: &Snapshot, context: &str) {
    world.apply(&[], None);
    assert_same(&state(world), new, context);
}

fn roll_back(world: &World, old: &Snapshot, _: &Snapshot, context: &str) {
    if matches!(world.latest().status, Status::Applied | Status::Interrupted) {
        world.reopen().undo(false).unwrap_or_else(|error| panic!("{error:?} {context}"));
    }
    assert_same(&state(world), old, context);
}

#[test]
fn a_killed_apply_can_be_finished() {
    assert!(act_as_victim() || each_fault(false, "signal=KILL", "", finish) > 40);
}

#[test]
fn a_killed_apply_can_be_rolled_back() {
    assert!(act_as_victim() || each_fault(false, "signal=KILL", "", roll_back) > 40);
}

#[test]
fn a_killed_undo_can_be_finished() {
    assert!(act_as_victim() || each_fault(true, "signal=KILL", "", roll_back) > 40);
}

#[test]
fn a_disk_that_stays_full_loses_nothing() {
    assert!(act_as_victim() || each_fault(false, "error=ENOSPC", "+", finish) > 40);
}

#[test]
fn many_new_files_survive_a_fault_on_any_thread() {
    if act_as_victim() {
        return;
    }
    let many = "for d in 1 2 3; do mkdir $d; for f in `seq 300`; do echo $d $f >$d/$f; done; done";
    let (expected, listing) = (World::new(many), "grep -r . | sort");
    for (fault, status) in [("signal=KILL", Status::Interrupted), ("error=ENOSPC", Status::Review)]
    {
        let world = World::new("");
        world.guest(many).finish(CopyBack::Review);
        assert!(inject(&world, "fchmod", fault, "100"));
        assert_eq!(world.latest().status, status);
        assert_eq!(world.host("ls -A").is_empty(), status != Status::Interrupted);
        world.apply(&[], None);
        assert_eq!(world.host(listing), expected.host(listing));
    }
}

#[test]
fn the_next_run_finishes_an_interrupted_apply() {
    if act_as_victim() {
        return;
    }
    let world = World::new(SETUP);
    world.guest(WORK).finish(CopyBack::Review);
    assert!(inject(&world, "renameat2", "signal=KILL", "1"));
    assert_eq!(world.latest().status, Status::Interrupted);
    assert!(!world.has("twin"));
    let next = world.guest("cat twin");
    assert_eq!(next.output, "new");
    assert!(
        next.finish(CopyBack::Apply)
            .to_string()
            .contains("Finished the interrupted apply of run run-000")
    );
}

#[test]
fn new_files_arrive_where_a_descriptor_cannot_be_linked() {
    if act_as_victim() {
        return;
    }
    // An old kernel refuses the first way of linking, and some filesystems refuse both.
    for (fault, nth, linked) in [("error=ENOENT", "1+2", 2), ("error=EPERM", "1+", 0)] {
        let world = World::new("");
        world.guest("echo one >a; echo two >b").finish(CopyBack::Review);
        assert!(inject(&world, "linkat", fault, nth));
        assert_eq!(world.host("ls -A | xargs; cat a b"), "a b\none\ntwo");
        let log = std::fs::read_to_string(world.outside("strace.log")).unwrap();
        assert_eq!(log.matches("AT_SYMLINK_FOLLOW) = 0").count(), linked, "{log}");
    }
}

#[test]
fn finishing_does_not_overwrite_an_edit_made_after_the_kill() {
    if act_as_victim() {
        return;
    }
    let world = World::new("echo old >a; echo old >b");
    world.guest("echo new >a; echo new >b").finish(CopyBack::Review);
    assert!(inject(&world, "copy_file_range", "signal=KILL", "2"));
    world.host("echo own >b");
    assert!(world.reopen().apply(&ApplyOptions::default()).is_err());
    assert!(world.store.begin(world.begin()).is_err());
    world.apply(&[], Some(awf_workspace::Side::Host));
    assert_eq!(world.host("ls -A | xargs; cat a b"), "a b\nnew\nown");
}
