//! Showing a run's changes.

use awf_workspace::{CopyBack, State, Style};

use crate::world::{World, assert_same, snapshot, without_times};

fn patch(world: &World, paths: &[&str], style: Style) -> Vec<u8> {
    let paths: Vec<_> = paths.iter().map(|path| world.path(path)).collect();
    let mut out = Vec::new();
    world.reopen().diff(&paths).unwrap().write_patch(&mut out, style).unwrap();
    out
}

#[test]
fn git_apply_takes_the_patch_before_and_after_the_run_is_applied() {
    let world = World::new(
        "seq 30 >text; printf 'a\\r\\nb\\rc' >endings; head -c 999 /dev/urandom >binary; cp binary gone.bin; echo 1 >tool
         echo 1 >gone; : >empty; ln -s text link; echo 1 >to-link; echo 1 >to-dir; cp -a . ../copy",
    );
    world
        .guest(
            "sed -i -e 2d -e s/25/x/ text; printf 'a\\r\\nb\\rd\\n' >endings; head -c 5001 /dev/urandom >binary; chmod +x tool
             rm gone gone.bin empty to-dir; ln -sf tool link; ln -sf text to-link; mkdir to-dir; echo 2 >to-dir/f; : >'new empty'
             printf x >\"$(printf 'q\"\\t\\377')\"",
        )
        .finish(CopyBack::Review);
    let before = patch(&world, &[], Style::Exact);
    world.apply(&[], None);
    world.host("cp -a . ../applied; echo later >text");
    assert_eq!(patch(&world, &[], Style::Exact), before);

    std::fs::write(world.outside("patch"), before).unwrap();
    world.host("cd ../copy; git apply --whitespace=nowarn ../patch");
    let [patched, applied] =
        ["copy", "applied"].map(|name| without_times(snapshot(&world.outside(name)), |_| true));
    assert_same(&patched, &applied, "after git apply");
}

#[test]
fn withheld_files_and_gits_own_are_in_the_patch_only_when_named() {
    let world = World::repository("");
    world.run("echo planted >.envrc; echo two >>a; git commit -qam second");
    let text = |paths| String::from_utf8(patch(&world, paths, Style::Exact)).unwrap();
    assert_eq!(text(&[]), "diff --git a/a b/a\n--- a/a\n+++ b/a\n@@ -1 +1,2 @@\n one\n+two\n");
    assert!(text(&[".envrc"]).ends_with("+planted\n"));
}

#[test]
fn a_conflict_shows_what_the_guest_did_to_the_base() {
    let world = World::new("echo base >f");
    world.race("echo guest >f; echo more >>f", "echo host >f");
    let diff = world.reopen().diff(&[]).unwrap();
    assert_eq!(diff.differences[0].state, State::Conflict);
    assert_eq!(diff.line_counts(&diff.differences[0]).unwrap(), Some((2, 1)));
    assert!(patch(&world, &[], Style::Exact).ends_with(b"-base\n+guest\n+more\n"));
}

#[test]
fn contents_cannot_act_on_the_terminal() {
    let world = World::new("");
    world.run("printf '\\tx\\033[2J\\rhidden\\n' >f");
    let shown = String::from_utf8(patch(&world, &[], Style::Terminal { colour: true })).unwrap();
    assert!(shown.ends_with("\x1b[32m+\tx\\u{1b}[2J\\rhidden\x1b[0m\n"), "{shown:?}");
}
