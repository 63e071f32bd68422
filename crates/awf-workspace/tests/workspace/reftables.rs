//! Repositories that keep their refs in reftables. These need git 2.45 or later.

use awf_workspace::{Disposition, Side};

use crate::world::World;

const COMMIT: &str = "git commit -q --allow-empty -m";
const TIPS: &str = "git fsck --strict --no-dangling
    for d in . ../main ../sibling; do git -C $d log -1 --format=%s; done | xargs";
const COMPACT: &str = "git --git-dir=../main/.git pack-refs";
const STACK: &str = "../main/.git/reftable";

/// A linked work tree beside two others.
fn among_siblings(options: &str, setup: &str) -> World {
    let world = World::new(&format!("git init -q --ref-format=reftable {options} ../main"));
    world.host(&format!(
        "cd ../main; {COMMIT} first; git branch idle
         git worktree add -q ../workspace -b mine; git worktree add -q ../sibling -b theirs; {setup}"
    ));
    world
}

#[test]
fn the_refs_of_other_work_trees_stay() {
    // Small blocks give these tables an index of several levels.
    let many = "git config reftable.blockSize 256
        seq 2000 | sed 's|.*|create refs/heads/n& HEAD|' | git update-ref --stdin; git pack-refs";
    for (options, setup) in [("", "true"), ("--object-format=sha256", many)] {
        for script in [
            "git update-ref refs/heads/theirs HEAD",
            &format!("git update-ref refs/heads/main HEAD; {COMPACT}"),
            "git update-ref -d refs/heads/theirs",
            "git --git-dir=../main/.git symbolic-ref HEAD refs/heads/mine",
        ] {
            let world = among_siblings(options, setup);
            let control = world.run(&format!("{COMMIT} second; git branch -f idle; {COMPACT}"));
            assert_eq!(control.withheld, []);
            let outcome = world.run(&format!("{COMMIT} third; {script}"));
            assert_eq!(world.host(TIPS), "third first first", "{script}");
            assert_eq!(outcome.withheld.len(), 1, "{outcome}");
            world.apply(&[], Some(Side::Guest));
            assert_eq!(world.host(TIPS), "third first first", "{script}");
        }
    }
}

#[test]
fn a_withheld_ref_comes_back_when_it_is_named() {
    let world = among_siblings("", "true");
    let outcome = world.run(&format!("{COMMIT} second; git update-ref refs/heads/theirs HEAD"));
    assert_eq!(world.host(TIPS), "second first first");
    world.apply(&[outcome.withheld[0].path.to_str().unwrap()], None);
    assert_eq!(world.host(TIPS), "second first second");
}

#[test]
fn other_work_trees_keep_their_way_to_the_refs() {
    for script in [
        "git config --unset extensions.refStorage".to_owned(),
        format!("rm -r {STACK}"),
        format!("rm {STACK}/*.ref"),
        format!("echo ../../../elsewhere.ref >>{STACK}/tables.list"),
        format!("for table in {STACK}/*.ref; do truncate -s -9 $table; done"),
    ] {
        let world = among_siblings("", "true");
        assert_eq!(world.run(&script).withheld.len(), 1, "{script}");
        assert_eq!(world.host(TIPS), "first first first", "{script}");
    }
}

#[test]
fn both_sides_commits_stay_whoever_compacts_the_tables() {
    for (guest, host) in [(COMPACT, "true"), ("true", COMPACT)] {
        // One large table keeps git from compacting the rest into it unasked.
        let tags = "seq 300 | sed 's|.*|create refs/tags/& HEAD|' | git update-ref --stdin";
        let world = among_siblings("", tags);
        let outcome =
            world.race(&format!("{COMMIT} guest; {guest}"), &format!("{COMMIT} host; {host}"));
        assert_eq!(outcome.disposition, Disposition::Applied, "{outcome}");
        assert_eq!(world.host(TIPS), "host first first", "{guest}; {host}");
        assert_eq!(
            world.host("git log -1 --format=%s awf/run-000/mine; git tag | wc -l"),
            "guest\n300"
        );
    }
}

#[test]
fn an_undo_that_keeps_edits_keeps_the_tables_that_they_need() {
    let world = among_siblings("", "true");
    world.run(&format!("{COMMIT} second; {COMPACT}"));
    world.reopen().undo(false).unwrap();
    assert_eq!(world.host(TIPS), "first first first");
    world.apply(&[], None);
    world.host("git tag user");
    world.reopen().undo(true).unwrap();
    assert_eq!(world.host(&format!("git tag; {TIPS}")), "user\nsecond first first");
}
