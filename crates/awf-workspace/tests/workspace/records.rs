//! The life of a run's record.

use std::fs;

use awf_workspace::{CopyBack, Disposition, Error, Retention, Status};

use crate::world::World;

#[test]
fn review_touches_nothing_and_paths_can_be_applied_one_by_one() {
    let world = World::new("mkdir old; echo >old/f; echo >old/g");
    let outcome =
        world.guest("mkdir -p d/in; echo >d/in/a; echo >d/b; rm -r old").finish(CopyBack::Review);
    assert_eq!((outcome.disposition, outcome.changes.total()), (Disposition::Review, 7));
    let listing = || world.host("find * | sort | xargs");
    assert_eq!(listing(), "old old/f old/g");
    world.apply(&["d/in/a", "old/f"], None);
    assert_eq!(listing(), "d d/in d/in/a old old/g");
    assert_eq!(world.latest().status, Status::PartlyApplied);
    world.host("echo edited >d/in/a");
    world.apply(&[], None);
    assert_eq!(
        (listing().as_str(), world.read("d/in/a").as_str()),
        ("d d/b d/in d/in/a", "edited\n")
    );
    assert_eq!(world.latest().status, Status::Applied);
    assert_eq!(world.apply(&[], None).disposition, Disposition::Unchanged);
}

#[test]
fn discard_keeps_nothing() {
    let world = World::new("");
    world.guest("echo CONTENTS >f").finish(CopyBack::Discard);
    assert_eq!(world.host("ls; grep -rl CONTENTS ../state || true"), "");
    assert_eq!(world.latest().status, Status::Discarded);
}

#[test]
fn a_dead_runs_scratch_data_can_be_recovered() {
    let world = World::new("echo base >f; echo base >g");
    let guest = world.guest("echo guest >f; echo guest >g");
    let id = guest.transaction.id().to_owned();
    fs::create_dir(guest.transaction.scratch()).unwrap();
    guest.transaction.expect_work().unwrap();
    assert_eq!(world.latest().status, Status::Running);
    drop(guest.transaction);
    assert_eq!(world.latest().status, Status::Recoverable);
    world.host("echo host >g");

    let mut recovered = world.store.recover(&id).unwrap();
    recovered.receive(&mut guest.stream.as_slice(), &guest.layers).unwrap();
    assert_eq!(recovered.finish(CopyBack::Apply, 1).unwrap().conflicts.len(), 1);
    world.apply(&["f"], None);
    assert_eq!(world.host("cat f g"), "guest\nhost");
}

#[test]
fn changes_received_before_a_kill_can_be_applied() {
    let world = World::new("");
    let mut guest = world.guest("echo guest >f");
    guest.receive();
    drop(guest);
    assert_eq!(world.latest().status, Status::Review);
    world.apply(&[], None);
    assert_eq!(world.read("f"), "guest\n");
}

#[test]
fn retention_is_bounded_but_spares_unapplied_work() {
    let world = World::new("");
    world.guest("echo >review").finish(CopyBack::Review);
    world.run("echo >.envrc");
    for script in ["echo >a", "echo >b", "true", "true"] {
        world.run(script);
    }
    let left =
        || world.store.runs().unwrap().into_iter().map(|run| run.id).collect::<Vec<_>>().join(" ");
    world.store.prune(Retention { bytes: 1, recent: 1, ..Retention::default() }).unwrap();
    assert_eq!(left(), "run-005 run-004 run-003 run-001 run-000");
    world.store.prune(Retention { runs: 1, ..Retention::default() }).unwrap();
    assert_eq!(left(), "run-005 run-003 run-001 run-000");
    world
        .store
        .prune(Retention { age: std::time::Duration::ZERO, ..Retention::default() })
        .unwrap();
    world.store.remove("run-000").unwrap();
    assert_eq!(left(), "run-001");
}

#[test]
fn a_record_in_another_format_is_named_and_left_alone() {
    let world = World::new("");
    world.run("echo >f");
    world.host("sed -i '1s/awf-run 2/awf-run 9/' ../state/runs/run-000/summary");
    assert!(matches!(world.store.run("run-000"), Err(Error::Damaged(_))));
    world.store.prune(Retention { runs: 0, ..Retention::default() }).unwrap();
    assert_eq!(world.store.resolve("run-0").unwrap(), "run-000");
    assert!(matches!(world.store.remove("../runs"), Err(Error::UnknownRun(_))));
}
