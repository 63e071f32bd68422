//! The host keeps working during a run, and nobody's work is lost.

use awf_workspace::{CopyBack, Disposition, Error, Retention, Side, Status};

use crate::world::{World, assert_same, snapshot};

#[test]
fn host_edits_to_other_paths_are_kept() {
    let world = World::new("mkdir d; echo 1 >d/guest; echo 1 >d/host; echo 1 >d/gone");
    let outcome =
        world.race("echo 2 >d/guest; : >>d/host", "echo 3 >d/host; rm d/gone; echo 4 >d/new");
    assert_eq!(outcome.disposition, Disposition::Applied, "{outcome}");
    assert_eq!(world.host("cd d; grep . * | xargs"), "guest:2 host:3 new:4");
}

#[test]
fn a_conflict_applies_nothing_and_both_versions_survive() {
    for (guest, host) in [
        ("echo guest >f", "echo host >f"),
        ("echo guest >f", "rm f"),
        ("rm f", "echo host >f"),
        ("echo guest >new", "echo host >new"),
        ("echo guest >f", "cp -p f t; echo HOST >f; touch -r t f; rm t"),
        ("mv d e", "echo host >d/g"),
        ("echo guest >d/g", "mv d e"),
        ("echo guest >d/new", "rm -r d; ln -s \"$OUTSIDE\" d"),
        ("rm -r d; echo guest >d", "echo host >d/new"),
        ("chmod 700 d", "chmod 750 d"),
    ] {
        let world = World::new("echo base >f; mkdir d; echo base >d/g");
        let run = world.guest(&format!("{guest}; echo >other"));
        world.host(host);
        let before = snapshot(&world.workspace);
        let outcome = run.finish(CopyBack::Apply);
        assert!(outcome.is_conflict(), "{guest} against {host}: {outcome}");
        assert_same(&snapshot(&world.workspace), &before, guest);
        world.store.prune(Retention { runs: 0, ..Retention::default() }).unwrap();
        assert_eq!(world.latest().status, Status::Conflict);

        assert_eq!(world.apply(&[], Some(Side::Host)).disposition, Disposition::Applied);
        assert!(world.has("other") && !world.outside("new").exists());
    }
}

#[test]
fn an_edit_right_after_launch_counts_as_the_hosts() {
    let mut world = World::new("echo base >f");
    world.is_local = false;
    let stream = world.guest("echo guest >f").stream;
    let mut late = world.store.begin(world.begin()).unwrap();
    std::fs::write(world.path("f"), "host\n").unwrap();
    late.receive(&mut stream.as_slice(), &[]).unwrap();
    assert!(late.finish(CopyBack::Apply, 0).unwrap().is_conflict());
}

#[test]
fn the_same_change_on_both_sides_is_no_conflict() {
    let world = World::new("echo base >f; echo base >gone; echo base >touched");
    let both = "echo same >f; rm gone; mkdir d; echo same >d/g";
    let outcome =
        world.race(&format!("{both}; echo guest >touched"), &format!("{both}; touch touched"));
    assert_eq!(outcome.disposition, Disposition::Applied, "{outcome}");
    assert_eq!(world.read("touched"), "guest\n");
}

#[test]
fn removing_a_directory_spares_what_the_host_added() {
    let world = World::new("mkdir -p d/in; echo 1 >d/old; echo 1 >d/in/old");
    world.race("rm -r d", "echo 2 >d/in/new");
    assert_eq!(world.host("find d | sort | xargs"), "d d/in d/in/new");
}

#[test]
fn a_new_file_brings_back_the_directory_that_the_host_removed() {
    let world = World::new("mkdir -p d/in e; echo 1 >e/f");
    world.race("echo 2 >d/in/new; rm e/f", "rm -r d e");
    assert_eq!(world.host("find . | sort | xargs"), ". ./d ./d/in ./d/in/new");
}

#[test]
fn edits_to_different_lines_are_merged_and_undo_returns_to_the_hosts() {
    let world = World::new("seq 20 >f");
    let outcome =
        world.race("sed -i s/^2$/guest/ f; chmod +x f", "sed -i s/^19$/host/ f; cp f ../hosts");
    let hosts = world.read("../hosts");
    assert_eq!(outcome.merged, [std::path::Path::new("f")]);
    assert_eq!(world.host("grep '[a-z]' f | xargs; wc -l <f; test -x f"), "guest host\n20");
    world.reopen().undo(false).unwrap();
    assert_eq!(world.read("f"), hosts);
}

#[test]
fn a_large_file_is_merged_without_git() {
    let world = World::new("seq 100000 >f");
    assert!(!world.race("sed -i s/^2$/guest/ f", "sed -i s/^99999$/host/ f").is_conflict());
    assert_eq!(world.host("grep '[a-z]' f | xargs; wc -l <f"), "guest host\n100000");
}

#[test]
fn overlapping_edits_need_a_side() {
    let world = World::new("echo base >f");
    world.race("echo guest >f", "echo host >f");
    assert!(world.apply(&[], None).is_conflict());
    assert_eq!(world.read("f"), "host\n");
    world.apply(&[], Some(Side::Guest));
    assert_eq!(world.read("f"), "guest\n");
    world.reopen().undo(false).unwrap();
    assert_eq!(world.read("f"), "host\n");
    assert!(world.apply(&[], None).is_conflict());
}

#[test]
fn undo_refuses_to_overwrite_later_edits() {
    for edit in [
        "echo mine >f",
        "cp -p f t; echo MINE >f; touch -r t f; rm t",
        "echo mine >gone",
        "echo mine >>d/new",
        "rm f",
    ] {
        let world = World::new("echo base >f; echo base >gone; echo base >other");
        world.run("echo mine | rev >f; rm gone; mkdir d; echo guest >d/new; echo guest >other");
        world.host(edit);
        let before = snapshot(&world.workspace);
        assert!(matches!(world.reopen().undo(false), Err(Error::EditedLater { .. })), "{edit}");
        assert_same(&snapshot(&world.workspace), &before, edit);

        let left = world.reopen().undo(true).unwrap().left;
        assert_eq!(snapshot(&world.workspace).get(&left[0]), before.get(&left[0]));
        assert_eq!(world.read("other"), "base\n");
    }
}

#[test]
fn undo_spares_files_added_to_a_directory_that_the_run_made() {
    let world = World::new("");
    world.run("mkdir d; echo >d/guest");
    world.host("echo >d/host");
    world.reopen().undo(false).unwrap();
    assert_eq!(world.host("ls d"), "host");
}
