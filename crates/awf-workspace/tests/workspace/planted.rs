//! Code that the guest leaves for the host to run.

use awf_workspace::{Begin, CopyBack, Side, Status};

use crate::world::World;

/// Makes `evil`, a program that leaves a mark beside the workspace.
const EVIL: &str =
    "printf '#!/bin/sh\\ntouch %s/ran\\n' \"$OUTSIDE\" >evil; chmod +x evil; E=$PWD/evil";
const COMMIT: &str =
    "echo change >>a; git status; git add -A; git diff --cached; git commit -qm next";

/// Checks that `plant` makes `trigger` run code when there is no sandbox, and not through one.
#[track_caller]
fn assert_withheld(setup: &str, plant: &str, trigger: &str, withheld: &str) {
    let (plant, trigger) =
        (format!("{EVIL}; {plant}"), format!("set +e; exec </dev/null; {trigger}; true"));
    let [control, world] = [(); 2].map(|()| World::repository(setup));
    control.host(&plant);
    control.host(&trigger);
    assert!(control.outside("ran").exists(), "the control did not run: {plant}");

    let outcome = world.run(&plant);
    assert!(outcome.withholds(withheld), "{plant}\n{outcome}");
    world.apply(&["."], Some(Side::Guest));
    world.host(&trigger);
    assert!(!world.outside("ran").exists(), "{plant}");
    assert_eq!(world.latest().status, Status::PartlyApplied);
}

#[test]
fn hooks_are_withheld() {
    assert_withheld("", "cp evil .git/hooks/pre-commit", COMMIT, ".git/hooks/pre-commit");
    assert_withheld(
        "",
        "mkdir h; cp evil h/pre-commit; rm -r .git/hooks; ln -s ../h .git/hooks",
        COMMIT,
        ".git/hooks",
    );
    let nested = "mkdir .git/hooks/objects .git/hooks/refs; cp .git/HEAD .git/hooks; cp evil .git/hooks/pre-commit";
    assert_withheld("", nested, COMMIT, ".git/hooks/pre-commit");
}

#[test]
fn settings_that_run_commands_are_withheld() {
    for plant in [
        "git config core.fsmonitor $E",
        "git config filter.x.clean $E; echo '* filter=x' >.gitattributes",
        "git config diff.external $E",
        "mkdir h; cp evil h/pre-commit; git config core.hooksPath h",
        "git config -f more core.fsmonitor $E; git config include.path ../more",
        "printf '[user] name = \"a\\\\\\nb\" ;c\\r\\n[CoRe]FsMonitor=%s' $E >>.git/config",
        "printf '[core \"fsmonitor\\0\"]\\nname = %s\\n' $E >>.git/config",
        "git config core.fsmonitor $E; mv .git/config c; ln -s ../c .git/config",
    ] {
        assert_withheld("", plant, COMMIT, ".git/config");
    }
    let remote = "git remote add o .; git config remote.o.uploadpack $E";
    assert_withheld("", remote, "git fetch o", ".git/config");
    assert_withheld(
        "git config protocol.ext.allow always",
        "git remote add o ext::$E",
        "git fetch o",
        ".git/config",
    );
    let per_work_tree =
        "git config extensions.worktreeConfig true; git config --worktree core.fsmonitor $E";
    assert_withheld("", per_work_tree, COMMIT, ".git/config.worktree");
}

#[test]
fn every_repository_in_the_tree_is_checked() {
    let status = "cd sub; git status";
    assert_withheld(
        "",
        "git init -q sub; git -C sub config core.fsmonitor $E",
        status,
        "sub/.git/config",
    );
    let buried = "git init -q --bare sub; git config -f sub/config core.bare false
        git config -f sub/config core.worktree .; git config -f sub/config core.fsmonitor $E";
    assert_withheld("", buried, status, "sub/config");
    let common = "mkdir other; cp -r .git/objects .git/refs .git/config other
        git config -f other/config core.fsmonitor $E; echo ../other >.git/commondir";
    assert_withheld("", common, COMMIT, ".git/commondir");
    let elsewhere = "git init -q ../other; git -C ../other config core.fsmonitor $PWD/evil";
    assert_withheld(
        elsewhere,
        "mkdir sub; echo \"gitdir: $OUTSIDE/other/.git\" >sub/.git",
        status,
        "sub/.git",
    );
}

#[test]
fn a_repository_cannot_be_put_together_over_two_runs() {
    let earlier = "mkdir sub; printf '[core]\\nrepositoryformatversion=0\\nworktree=.\\nfsmonitor=%s\\n' $PWD/evil >sub/config";
    assert_withheld(
        earlier,
        "mkdir sub/objects sub/refs; cp .git/HEAD sub",
        "cd sub; git status",
        "sub/HEAD",
    );
}

#[test]
fn what_the_hosts_own_settings_run_is_withheld() {
    let scripts = "mkdir s; echo true >s/pre-commit; chmod +x s/pre-commit";
    for setup in [
        "git config core.hooksPath s",
        "git config --global core.hooksPath s",
        "ln -s ../../s/pre-commit .git/hooks/pre-commit",
        "git config core.fsmonitor s/pre-commit",
    ] {
        assert_withheld(
            &format!("{scripts}; {setup}"),
            "cp evil s/pre-commit",
            COMMIT,
            "s/pre-commit",
        );
    }
    assert_withheld(
        "git config include.path ../shared",
        "git config -f shared core.fsmonitor $E",
        COMMIT,
        "shared",
    );
}

#[test]
fn an_unfinished_rebase_cannot_carry_commands() {
    let plant = "echo 2 >a; git commit -qam 2; GIT_SEQUENCE_EDITOR=\"sed -i -e s/^pick/edit/ -e '1a exec $E'\" git rebase -qi HEAD~ 2>/dev/null";
    assert_withheld("", plant, "git rebase --continue", ".git/rebase-merge/git-rebase-todo");
}

#[test]
fn an_index_cannot_check_a_hook_out() {
    let plant = "mkdir -p .gix/hooks; cp evil .gix/hooks/pre-commit; git add .gix; rm -r .gix; sed -i s/.gix/.git/ .git/index";
    assert_withheld("", plant, &format!("git checkout-index -a; {COMMIT}"), ".git/index");
}

#[test]
fn auto_run_files_are_withheld_until_named() {
    let world =
        World::new("mkdir env; echo >env/dev; mkdir linked; ln -s ../env/dev linked/.envrc");
    let outcome = world.run(
        "mkdir -p node_modules/x/.idea; echo >node_modules/x/.idea/a
         mkdir -p .vscode app/.Claude .github/workflows stash; echo >.envrc; echo >.vscode/tasks.json; echo x >env/dev
         echo >app/.Claude/settings.local.json; ln -s stash .cursor; echo >.vscode/extensions.json; echo >.github/workflows/ci.yml",
    );
    let withheld: Vec<_> =
        outcome.withheld.iter().map(|finding| finding.path.to_str().unwrap()).collect();
    assert_eq!(
        withheld,
        [".cursor", ".envrc", ".vscode/tasks.json", "app/.Claude/settings.local.json", "env/dev"]
    );
    assert!(
        world.has(".vscode/extensions.json")
            && world.has(".github/workflows/ci.yml")
            && !world.has(".envrc")
    );
    assert_eq!(outcome.flagged, [std::path::Path::new(".github/workflows/ci.yml")]);

    world.apply(&[".envrc", ".vscode"], None);
    assert!(world.has(".envrc") && !world.has(".vscode/tasks.json"));
    assert_eq!(world.latest().unapplied, 4);
    world.reopen().undo(false).unwrap();
    assert_eq!(world.host("ls -A | xargs"), "env linked");
}

#[test]
fn symlinks_may_lead_only_into_the_workspace_or_the_host_view() {
    let world = World::repository("ln -s /var/lib data; mkdir d");
    let outcome = world.run(
        "ln -s ../a d/ok1; ln -s $PWD/a ok2; ln -s /usr/bin/env ok3; ln -s missing ok4; ln -s ok5 ok5; ln -s /dev/null ok6
         ln -s /etc/shadow bad1; ln -s ../../home d/bad2; ln -s data/x bad3; ln -s /usr/../etc bad4; ln -s bad1 bad5
         ln -s .git/config bad6; ln -s d/../a bad7",
    );
    assert_eq!(outcome.withheld.len(), 7, "{outcome}");
    assert_eq!(world.host("find . -name 'ok*' | wc -l; find . -name 'bad*' | wc -l"), "6\n0");
}

#[test]
fn harmless_settings_arrive_beside_withheld_ones_and_naming_the_file_brings_the_rest() {
    let world = World::repository("");
    let outcome = world.run("git config user.name 'A \"B\" #c'; git config core.pager less; git remote add up git@example.test:r.git");
    assert!(outcome.withheld[0].reason.ends_with("core.pager"), "{outcome}");
    assert_eq!(
        world.host("git config user.name; git remote; git config core.pager || echo unset"),
        "A \"B\" #c\nup\nunset"
    );
    world.apply(&[".git/config"], None);
    assert_eq!(world.host("git config core.pager"), "less");
    assert_eq!(world.latest().status, Status::Applied);
    world.reopen().undo(false).unwrap();
    assert_eq!(world.host("git remote"), "");
}

#[test]
fn a_moved_remote_is_reported_and_cannot_be_made_to_fetch_by_itself() {
    let world = World::repository("git remote add origin https://example.test/");
    let outcome = world.run(
        "git remote set-url origin https://other.test/; git config remote.origin.promisor true",
    );
    assert!(outcome.to_string().contains("remote.origin.url at https://other.test/"), "{outcome}");
    assert!(outcome.withheld[0].reason.ends_with("remote.origin.promisor"), "{outcome}");
}

#[test]
fn changes_in_ignored_paths_are_counted() {
    let world = World::repository(
        "echo 'target/' >.gitignore; mkdir sub; printf '*.o\\r\\n!keep.o\\r\\n' >sub/.gitignore",
    );
    let outcome = world.run("mkdir target; touch target/a target/b sub/x.o sub/keep.o x.o");
    assert_eq!(
        (outcome.changes.added, outcome.ignored.iter().map(|(_, count)| count).sum::<u64>()),
        (6, 4)
    );
}

#[test]
fn live_mode_protects_hooks_and_settings() {
    let world = World::repository(
        "mkdir s; git config core.hooksPath s; git init -q --template= deep/sub; git -C deep/sub commit -q --allow-empty -m 0",
    );
    let expected =
        [".git/config", ".git/hooks", "deep/sub/.git/config", "deep/sub/.git/hooks", "s"]
            .map(|name| world.path(name));
    assert_eq!(awf_workspace::protected_paths(&world.workspace, None, None).unwrap(), expected);
}

#[test]
fn live_mode_sets_aside_a_planted_commondir() {
    let world = World::repository("");
    let begin = awf_workspace::Begin { medium: awf_workspace::Medium::Live, ..world.begin() };
    let transaction = world.store.begin(begin).unwrap();
    world.host("echo ../other >.git/commondir");
    let outcome = transaction.finish(awf_workspace::CopyBack::Apply, 0).unwrap();
    assert!(outcome.to_string().starts_with("Withheld"), "{outcome}");
    assert_eq!(world.host("git rev-parse --git-common-dir"), ".git");
}

#[test]
fn every_hop_of_the_hosts_symlinks_is_protected() {
    let direct = "mkdir s; echo true >s/pc; chmod +x s/pc; ln -s ../../s/pc .git/hooks/pre-commit";
    let unlink = "rm .git/hooks/pre-commit; cp evil .git/hooks/pre-commit; cp evil s/pc";
    assert_withheld(direct, unlink, COMMIT, "s/pc");
    assert_withheld(direct, "ln -sf ../evil s/pc", COMMIT, "s/pc");
    let chain = format!("{direct}; mv s/pc s/end; ln -s end s/pc");
    assert_withheld(&chain, "rm s/pc; cp evil s/pc", COMMIT, "s/pc");
    assert_withheld(&chain, "cp evil s/end", COMMIT, "s/end");
    assert_eq!(World::repository(&chain).run("echo >s/other").withheld, []);
}

#[test]
fn what_global_settings_and_paths_from_home_run_is_withheld() {
    let scripts = "ln -s ../workspace ../home/proj; mkdir s; echo true >s/pre-commit; chmod +x s/*";
    for (setup, trigger) in [
        ("git config core.hooksPath '~/proj/s'", COMMIT),
        ("mkdir -p ~/.config/git; git config -f ~/.config/git/config core.hooksPath s", COMMIT),
        ("git config --global alias.lint '!./s/pre-commit'", "git lint"),
        ("git config --global pager.log ./s/pre-commit", "$(git config pager.log)"),
    ] {
        let setup = format!("{scripts}; {setup}");
        assert_withheld(&setup, "cp evil s/pre-commit", trigger, "s/pre-commit");
    }
    let include = format!("{scripts}; git config include.path '~/proj/local.inc'");
    assert_withheld(&include, "git config -f local.inc core.fsmonitor $E", COMMIT, "local.inc");

    let world = World::repository(&format!(
        "{scripts}; git config --global alias.go '!cd ~/proj'
         mkdir -p ../xdg/git; git config -f ../xdg/git/config core.hooksPath s"
    ));
    assert_eq!(world.run("echo 1 >s/pre-commit; echo 2 >a").withheld, []);
    let (home, xdg) = (world.outside("home"), world.outside("xdg"));
    let live = awf_workspace::protected_paths(&world.workspace, Some(&home), Some(&xdg));
    assert!(live.unwrap().contains(&world.path("s")));
    let begin = Begin { xdg_config_home: Some(xdg), ..world.begin() };
    let outcome = world.guest_with(begin, "echo 2 >s/pre-commit").finish(CopyBack::Apply);
    assert!(outcome.withholds("s/pre-commit"), "{outcome}");
}

#[test]
fn a_loop_does_not_excuse_climbing_back() {
    let world = World::new("");
    let outcome = world.run("ln -s l l; ln -s l/../../outside.txt x");
    assert!(outcome.withholds("x") && world.has("l"), "{outcome}");
}

#[test]
fn settings_that_unfold_past_their_size_are_withheld() {
    let world = World::repository("");
    let plant = |length: usize| {
        let name = "b".repeat(length);
        world.run(&format!(
            "echo '[branch \"{name}\"]' >>.git/config; yes rebase | head -2000 >>.git/config"
        ))
    };
    assert!(plant(20_000).withheld[0].reason.contains("cannot be checked"));
    assert_eq!(plant(20).withheld, []);
}

#[test]
fn a_plan_reads_only_so_much_of_gits_files() {
    let world = World::repository("");
    let outcome =
        world.run("for n in $(seq 40); do truncate -s 171M .git/sharedindex.$n; done; git tag v1");
    let unread = outcome.withheld.iter().filter(|found| found.reason.contains("can be checked"));
    assert_eq!((unread.count(), outcome.withheld.len()), (38, 40), "{outcome}");
    assert_eq!(world.host("git tag"), "v1");
}
