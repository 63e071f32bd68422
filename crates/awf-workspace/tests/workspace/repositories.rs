//! What the host's repositories hold survives a run and its undo.

use awf_workspace::{Begin, CopyBack, Disposition, Error};

use crate::world::World;

const COMMIT: &str = "git commit -q --allow-empty -m";
const LOGIN: &str = "https://u:SECRET@example.test/r";

#[test]
fn undo_keeps_all_of_a_new_repository_that_the_user_has_worked_in() {
    for (edit, log) in [(&*format!("{COMMIT} user"), "user guest"), ("git tag v1", "guest")] {
        let world = World::new("");
        world.run(&format!("echo >other; git init -q p; cd p; {COMMIT} guest"));
        world.reopen().undo(false).unwrap();
        assert!(!world.has("p"));
        world.apply(&[], None);
        world.host(&format!("cd p; {edit}"));
        assert!(matches!(world.reopen().undo(false), Err(Error::EditedLater { .. })));
        world.reopen().undo(true).unwrap();
        assert_eq!(world.host("cd p; git fsck --strict; git log --format=%s | xargs"), log);
        assert!(!world.has("other"));
    }
}

#[test]
fn undo_compares_refs_by_value() {
    let refs = "git fsck --strict --no-dangling; git for-each-ref";
    for setup in ["true", "git pack-refs --all"] {
        for guest in ["git branch new/x", &format!("{COMMIT} second")] {
            let world = World::repository("");
            let before = world.host(&format!("git switch -qc topic/y; {setup}; {refs}"));
            world.run(guest);
            assert_ne!(world.host(&format!("git gc -q; {refs}")), before);
            world.reopen().undo(false).unwrap();
            assert_eq!(world.host(refs), before, "{setup}; {guest}");
        }
    }
    let world = World::repository("");
    world.run("git branch new");
    world.host(&format!("{COMMIT} user; git branch -f new; git pack-refs --all"));
    assert!(matches!(world.reopen().undo(false), Err(Error::EditedLater { .. })));
}

#[test]
fn undo_notices_that_the_user_moved_a_ref_which_the_run_packed() {
    let world = World::repository("");
    world.run("git branch new; git pack-refs --all");
    world.reopen().undo(false).unwrap();
    assert_eq!(world.host("git branch"), "* main");
    world.apply(&[], None);
    world.host("git branch -f new $(git commit-tree -m user HEAD^{tree})");
    assert!(matches!(world.reopen().undo(false), Err(Error::EditedLater { .. })));
}

#[test]
fn credentials_are_not_lost_with_their_settings() {
    for (script, path) in [
        ("mv sub sub2", "sub/.git/config"),
        ("rm sub/.git/config", "sub/.git/config"),
        ("git remote rename origin up", ".git/config"),
    ] {
        let [control, world] = ["https://example.test/r", LOGIN].map(|address| {
            World::new(&format!(
                "for d in . sub; do git init -q $d; git -C $d remote add origin {address}; done"
            ))
        });
        assert_eq!(control.run(script).withheld, []);
        let outcome = world.run(script);
        assert!(outcome.withholds(path) && world.read(path).contains(LOGIN), "{outcome}");
        world.apply(&[path], None);
        assert!(!world.has(path) || !world.read(path).contains(LOGIN));
    }
}

#[test]
fn a_bare_repository_is_shielded_whatever_its_name() {
    let world = World::new(&format!("git init -q --bare m; git -C m remote add origin {LOGIN}"));
    assert_eq!(world.guest("git -C m remote get-url origin").output, "https://example.test/r");
}

#[test]
fn a_repository_is_shielded_however_deep_it_lies() {
    let world = World::new(&format!(
        "seq 2000 | xargs touch; mkdir -p a/b/c/linked; cd a/b/c; git init -q d; git init -q --bare e
         for repository in d e; do git -C $repository remote add origin {LOGIN}; done
         cp e/HEAD e/config linked; ln -s ../e/objects ../e/refs linked"
    ));
    let count = format!("grep -rlF {LOGIN} . | wc -l");
    assert_eq!((world.host(&count), world.guest(&count).output), ("3".into(), "0".into()));
}

#[test]
fn every_repository_and_hidden_file_of_a_wide_tree_is_found() {
    let world = World::new(&format!(
        "git init -q --bare --template= ../r; git -C ../r remote add origin {LOGIN}
         for n in `seq 150`; do mkdir -p $n/a/b; cp -r ../r $n/a/b; echo {LOGIN} >$n/a/k.pem; done"
    ));
    let count = format!("grep -rlF {LOGIN} . | wc -l");
    let hiding = Begin { hide: vec!["*.pem".into()], ..world.begin() };
    assert_eq!((world.host(&count), world.guest(&count).output), ("300".into(), "150".into()));
    assert_eq!(world.guest_with(hiding, &count).output, "0");
}

#[test]
fn in_live_mode_hiding_is_refused_where_the_search_cannot_reach() {
    for (name, fits, too_many) in [("d".to_owned(), 256, 257), ("d".repeat(200), 15, 21)] {
        let begin = |levels: usize| {
            let world = World::new(&format!("mkdir -p {}", format!("{name}/").repeat(levels)));
            world.store.begin(world.begin()).unwrap();
            world
                .store
                .begin(Begin {
                    hide: vec!["*.pem".into()],
                    medium: awf_workspace::Medium::Live,
                    ..world.begin()
                })
                .err()
        };
        assert!(begin(fits).is_none());
        assert!(begin(too_many).unwrap().to_string().contains("look for files to hide in"));
    }
}

#[test]
fn what_lies_too_deep_to_search_is_left_out_and_named() {
    for (levels, seen) in [(200, "1"), (300, "0")] {
        let deep = "d/".repeat(levels);
        let world = World::new(&format!("mkdir -p {deep}; echo >{deep}f"));
        let guest = world.guest("find . -name f | wc -l");
        assert_eq!(guest.output, seen);
        assert_eq!(guest.finish(CopyBack::Apply).notes.is_empty(), seen == "1");
        assert!(world.has(&format!("{deep}f")));
    }
}

#[test]
fn a_later_snapshot_misses_no_new_repository() {
    let world =
        World::new("for n in `seq 60`; do mkdir -p $n/a/b; done; git init -q 1/a/b/old; sleep 3.1");
    let count = format!("grep -rlF {LOGIN} . | wc -l");
    let seen = || {
        let guest = world.guest(&count);
        let output = guest.output.clone();
        guest.finish(CopyBack::Discard);
        output
    };
    seen();
    let memo = world.host("find ../state/snapshots -name listing -type f");
    assert_ne!(memo, "");
    world.host(&format!(
        "git init -q 2/a/b; git init -q --bare 3/a; git init -q 4/a/b/c/d; mv 1/a 5/a/b
         for repository in 2/a/b 3/a 4/a/b/c/d 5/a/b/a/b/old; do git -C $repository remote add origin {LOGIN}; done"
    ));
    assert_eq!((world.host(&count), seen()), ("4".into(), "0".into()));
    world.host(&format!(
        "dd if=/dev/zero of={memo} bs=1 seek=80 count=200 conv=notrunc 2>/dev/null"
    ));
    assert_eq!(seen(), "0");
}

#[test]
fn hidden_files_of_a_nested_repository_are_not_taken_for_deleted() {
    let world = World::new(
        "git init -q n; cd n; echo 1 >f; echo 1 >k.pem; git add .; git commit -qm first",
    );
    let begin = Begin { hide: vec!["*.pem".into()], ..world.begin() };
    world.guest_with(begin, "cd n; echo 2 >f; git commit -qam second").finish(CopyBack::Apply);
    let state = "cd n; git show --format= --name-only; git ls-files -t; git status --porcelain";
    assert_eq!(world.host(state), "f\nH f\nH k.pem");
}

/// A repository whose split index adds, replaces and deletes shared entries, seen from `sub`.
fn with_split_index(split: &str) -> World {
    let mut world = World::repository("mkdir sub; echo >sub/f; seq 200 | xargs touch");
    world.host(&format!(
        "{split}; git rm -q 150; echo two >a; echo >new; git add -A; git commit -qm second"
    ));
    world.workspace.push("sub");
    world
}

#[test]
fn a_split_index_does_not_make_files_out_of_sight_look_deleted() {
    let by_hand = "git update-index --split-index";
    let always = format!("git config core.splitIndex true; {by_hand}");
    for (host, guest) in [(&*always, "true"), (by_hand, "true"), ("true", by_hand)] {
        let world = with_split_index(host);
        let staged = world.host("git ls-files -st :/");
        world.run(&format!("{guest}; echo 2 >f; git commit -qam third"));
        let state = "git show --format= --name-only; git status --porcelain; git ls-files -t :/ | grep -c ^H";
        assert_eq!(world.host(state), "sub/f\n202", "{host}; {guest}");
        world.reopen().undo(false).unwrap();
        assert_eq!(world.host("git ls-files -st :/"), staged);
        let outcome = world.run(&format!("{guest}; git status --porcelain"));
        assert_eq!(outcome.disposition, Disposition::Unchanged, "{host}; {guest}: {outcome}");
    }
}

#[test]
fn a_split_index_is_merged_and_outlives_the_expiry_of_its_shared_part() {
    let world = with_split_index(
        "git config core.splitIndex true; git config splitIndex.sharedIndexExpire now; git update-index --split-index",
    );
    let resplit = "git update-index --split-index";
    world.race(&format!("echo >guest; git add guest; {resplit}"), "echo >host; git add host");
    assert_eq!(world.host(&format!("git status -s; {resplit}")), "A  guest\nA  host");
    world.reopen().undo(false).unwrap();
    assert_eq!(world.host("git status -s"), "A  host");
}

#[test]
fn two_runs_from_one_split_index_both_apply() {
    let mut world = with_split_index("git update-index --split-index");
    world.workspace.pop();
    world.guest("echo >later; git add later").finish(CopyBack::Review);
    let mut later = world.reopen();
    world.run("echo >sooner; git add sooner");
    later.apply(&Default::default()).unwrap();
    assert_eq!(world.host("git status -s"), "A  later\nA  sooner");
}

#[test]
fn files_that_a_merge_leaves_stale_are_reported() {
    let mut world = World::repository("mkdir sub; echo >sub/f");
    world.host("git switch -qc topic; echo two >a; git commit -qam two; git switch -q main");
    world.workspace.push("sub");
    assert_eq!(world.run("echo 1 >f; git commit -qam f").notes, [""; 0]);
    let outcome = world.run("git merge -q --no-edit topic");
    assert!(outcome.to_string().contains(": a. Run `git restore`"), "{outcome}");
    assert_eq!(world.host("cd ..; git restore a; git status --porcelain; cat a"), "two");
}

#[test]
fn a_branch_of_another_work_tree_stays_however_it_is_stored() {
    let moved = "git update-ref refs/heads/main HEAD; git pack-refs --all";
    for setup in ["true", "git pack-refs --all"] {
        for script in ["git pack-refs --all", moved, "git update-ref -d refs/heads/main"] {
            let world = World::new(&format!(
                "git init -q ../main; cd ../main; {COMMIT} first
                 git worktree add -q ../workspace -b mine; {setup}"
            ));
            let outcome = world.run(&format!("{COMMIT} second; {script}"));
            let tips = "for b in main mine; do git log -1 --format=%s $b; done | xargs";
            assert_eq!(world.host(tips), "first second", "{setup}; {script}");
            assert_eq!(outcome.withheld.len(), usize::from(script.contains("main")), "{outcome}");
            world.apply(&[], None);
            assert_eq!(world.host(tips), "first second", "{setup}; {script}");
            if script == moved {
                world.apply(&[outcome.withheld[0].path.to_str().unwrap()], None);
                assert_eq!(world.host(tips), "second second", "{setup}");
            }
        }
    }
}
