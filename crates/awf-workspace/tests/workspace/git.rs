//! Git works in the guest, its results come back, and the host can use git meanwhile.

use awf_workspace::{Begin, CopyBack, Disposition, Outcome, guest_git_config};

use crate::world::World;

#[track_caller]
fn assert_clean(world: &World, outcome: &Outcome) {
    assert!(
        outcome.disposition == Disposition::Applied && outcome.withheld.is_empty(),
        "{outcome}"
    );
    assert_eq!(world.host("git fsck --strict --no-dangling 2>&1; git status --porcelain"), "");
}

#[test]
fn commits_branches_tags_and_the_index_come_back() {
    for options in ["", "--object-format=sha256"] {
        let world = World::new(&format!(
            "git init -q {options}; echo 1 >a; git add a; git commit -qm first"
        ));
        let outcome = world.run("git switch -qc topic/x; echo 2 >a; git commit -qam second; git tag -am v v1; echo 3 >b; git add b");
        assert_eq!(world.host("git status --porcelain; git commit -qm third; git describe --abbrev=0; git branch --show-current"), "A  b\nv1\ntopic/x");
        assert_clean(&world, &outcome);
    }
}

#[test]
fn new_repositories_come_back_whole() {
    let world = World::new(
        "git init -q ../origin; cd ../origin; echo 1 >a; git add a; git commit -qm first",
    );
    let guest = world.guest("git clone -q file://$OUTSIDE/origin .; git init -q inner; echo inner >.git/info/exclude; cat .git/config");
    let config = guest.output.clone();
    assert_clean(&world, &guest.finish(CopyBack::Apply));
    assert_eq!(world.host("cat .git/config"), config);
    world.host("git pull -q; git -C inner status; test -f .git/hooks/pre-commit.sample");
    assert_eq!(world.run("rm -rf inner").withheld, []);
    assert!(!world.has("inner"));
}

#[test]
fn refreshing_the_index_is_no_change_no_conflict_and_no_later_edit() {
    let world = World::repository("");
    let refresh = "touch -d @5 a; git status";
    world.host("touch -d @4 a");
    assert_eq!(world.run("git status; : >.git/index.lock").disposition, Disposition::Unchanged);
    assert_clean(&world, &world.race("echo 2 >b; git add b; git commit -qm second", refresh));
    world.host("touch -d @6 a; git status");
    world.reopen().undo(false).unwrap();
    assert_eq!(world.host("git status --porcelain; git log --format=%s"), "first");
}

#[test]
fn a_cached_tree_cannot_slip_contents_into_the_next_commit() {
    // Git commits the tree that the index has cached, and shows only its entries.
    let forge = "echo forged >a; echo 2 >b; git add a b; git write-tree; cp .git/index forged
        git checkout -q HEAD a; at=$(grep -abo TREE forged | head -1 | cut -d: -f1)
        head -c $at .git/index >joined; tail -c +$((at + 1)) forged >>joined
        mv joined .git/index; rm forged";
    let commit = "git status --porcelain; git commit -qm second; git show HEAD:a";
    let [control, world] = [(); 2].map(|()| World::repository(""));
    control.host(forge);
    assert_eq!(control.host(commit), "A  b\nforged");
    world.run(forge);
    assert_eq!(world.host(commit), "A  b\none");

    let world = World::repository("");
    world.host("mv .git/index .git/saved; mkdir .git/index");
    let outcome = world.run(&format!("rmdir .git/index; mv .git/saved .git/index; {forge}"));
    assert!(outcome.withholds(".git/index"), "{outcome}");
}

#[test]
fn an_index_cannot_hide_a_table_of_offsets_at_its_end() {
    // The last entry has a name of one byte, so its group and size lie where git looks.
    let write_at = |from_end: u8, bytes: &str| {
        format!(
            "echo >b; rm .git/index; git add a b
             at=$(($(stat -c %s .git/index) - {from_end}))
             printf '{bytes}' | dd of=.git/index bs=1 seek=$at conv=notrunc 2>/dev/null"
        )
    };
    let checksum = "x".repeat(20);
    for (script, is_withheld) in [
        // The host writes that stat data itself.
        (write_at(52, r"EOIE\0\0\0\030"), false),
        (write_at(52, r"EOIF\0\0\0\030"), false),
        (write_at(20, &format!(r"sdir\0\0\0\001x{checksum}")), true),
        (write_at(20, &format!(r"sdir\0\0\0\0{checksum}")), false),
    ] {
        let world = World::repository("");
        let outcome = world.run(&script);
        assert_eq!(world.host("grep -ac EOIE .git/index || true"), "0", "{script}");
        assert_eq!(outcome.withholds(".git/index"), is_withheld, "{script}\n{outcome}");
    }
}

#[test]
fn an_index_keeps_its_shared_prefixes() {
    let long = "d".repeat(200);
    let world =
        World::repository(&format!("mkdir -p {long}/{long}; touch {long}/{long}/f {long}/g z"));
    world.host("git update-index --index-version 4");
    world.run("echo >b; git add b; echo >c; git add -N c");
    assert_eq!(
        world.host("git fsck; git status --porcelain; git ls-files | wc -l"),
        "A  b\n A c\n6"
    );
    assert_eq!(std::fs::read(world.path(".git/index")).unwrap()[..8], *b"DIRC\0\0\0\x04");
}

#[test]
fn both_sides_can_stage_different_files() {
    let world = World::repository("");
    world.race("echo >guest; git add guest", "echo >host; git add host");
    assert_eq!(world.host("git status --porcelain"), "A  guest\nA  host");
}

#[test]
fn refs_are_compared_by_value() {
    let commit = "git commit -q --allow-empty -m second";
    for (guest, host, branches) in [
        (
            format!("{commit}; git branch -q new/x; git branch -qD old/y"),
            "git gc -q".to_owned(),
            "main new/x",
        ),
        (
            "git branch -q new/x; git branch -qD old/y; git gc -q".to_owned(),
            commit.to_owned(),
            "main new/x",
        ),
        (
            format!("{commit}; git gc -q"),
            "git branch -qD old/y; git branch -q host; git gc -q".to_owned(),
            "host main",
        ),
        (format!("{commit}; git gc -q --prune=now"), "true".to_owned(), "main old/y"),
    ] {
        let world = World::repository("");
        world.host("git branch old/y");
        assert_clean(&world, &world.race(&guest, &host));
        assert_eq!(
            world.host("git log -1 --format=%s; git branch --format='%(refname:short)' | xargs"),
            format!("second\n{branches}"),
            "{guest}"
        );
    }
}

#[test]
fn a_branch_that_both_sides_moved_arrives_beside_the_hosts_even_if_packed() {
    let world = World::repository("");
    let outcome = world.race(
        "git commit -q --allow-empty -m guest",
        "git commit -q --allow-empty -m host; git pack-refs --all",
    );
    assert_eq!(outcome.side_branches, ["awf/run-000/main"], "{outcome}");
    assert_clean(&world, &outcome);
    assert_eq!(world.host("git log --format=%s main | xargs"), "host first");
    assert_eq!(world.host("git log --format=%s awf/run-000/main | xargs"), "guest first");
}

#[test]
fn objects_only_add() {
    let world = World::repository("");
    world.race(
        "for f in .git/objects/??/*; do chmod u+w $f; echo bad >$f; done; rm -r $(dirname $f); echo >marker",
        "git commit -q --allow-empty -m host",
    );
    assert!(world.has("marker"));
    world.host("git fsck --strict");
}

#[test]
fn a_ref_is_not_written_while_git_holds_its_lock() {
    let world = World::repository("");
    let mut guest = world.guest("echo 2 >a; git commit -qam second");
    world.host(": >.git/refs/heads/main.lock");
    guest.receive();
    let error = guest.transaction.finish(CopyBack::Apply, 0).unwrap_err();
    assert!(format!("{error:?}").contains("main.lock"), "{error:?}");
    assert_eq!(world.host("rm .git/refs/heads/main.lock; git status --porcelain; cat a"), "one");
    assert_clean(&world, &world.apply(&[], None));
    assert_eq!(world.read("a"), "2\n");
}

#[test]
fn credentials_do_not_reach_the_guest_and_survive_on_the_host() {
    let world = World::new(
        "git init -q; git init -q nested; git remote add origin https://x:SECRET1@example.test/r
         git config http.https://example.test/.extraheader 'AUTHORIZATION: basic SECRET2'
         git config url.https://SECRET3@example.test/.insteadOf gh:; echo '# url = https://u:SECRET4@example.test' >>.git/config
         git config credential.helper 'store --file=.git/logins'; echo SECRET5 >.git/logins
         git config include.path more; git config -f .git/more github.token SECRET6
         git -C nested config http.extraheader SECRET7",
    );
    let count = "grep -rho 'SECRET.' . | sort -u | wc -l";
    let guest = world.guest(&format!("{count}; git remote get-url origin; git remote add up https://example.test/up; git -C nested config user.name N"));
    assert_eq!(guest.output, "0\nhttps://example.test/r");
    assert_eq!(guest.finish(CopyBack::Apply).withheld, []);
    assert_eq!(
        world.host(&format!("{count}; git remote | xargs; git -C nested config user.name")),
        "7\norigin up\nN"
    );

    let outcome = world.run("git -C nested remote add origin https://elsewhere.test/");
    assert!(outcome.withholds("nested/.git/config"), "{outcome}");
}

#[test]
fn a_commit_in_a_linked_work_tree_arrives_and_siblings_are_untouched() {
    let world = World::new(
        "git init -q ../main; cd ../main; echo 1 >a; git add a; git commit -qm first
         git worktree add -q ../workspace -b mine; git worktree add -q ../sibling -b theirs",
    );
    let outcome = world.run(
        "echo 2 >a; git commit -qam second; git update-ref refs/heads/theirs HEAD; cd \"$(git rev-parse --git-common-dir)\"
         rm -r worktrees/sibling; echo 'ref: refs/heads/mine' >HEAD; cp worktrees/workspace/index index",
    );
    assert_eq!(outcome.withheld.len(), 1, "{outcome}");
    let state = "git status --porcelain; git log -1 --format=%s; git branch --show-current";
    assert_eq!(
        world.host(&format!("for d in . ../main ../sibling; do (cd $d; {state}); done | xargs")),
        "second mine first main first theirs"
    );
}

#[test]
fn work_trees_and_submodules_made_in_the_workspace_work_on_the_host() {
    let world = World::repository(
        "git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib; echo tree >.gitignore",
    );
    let outcome = world.run("git worktree add -q tree; git submodule -q add $OUTSIDE/lib libs/lib; git commit -qm second");
    assert_clean(&world, &outcome);
    assert_eq!(
        world.host("git -C tree branch --show-current; git -C libs/lib log --format=%s"),
        "tree\nlib"
    );
}

#[test]
fn a_submodule_can_be_the_workspace() {
    let mut world = World::repository(
        "git init -q ../lib; git -C ../lib commit -q --allow-empty -m lib; git submodule -q add $OUTSIDE/lib lib",
    );
    world.workspace.push("lib");
    assert_clean(&world, &world.run("echo >f; git add f; git commit -qm second"));
    assert_eq!(world.host("git log --format=%s | xargs"), "second lib");
}

#[test]
fn files_out_of_sight_are_not_taken_for_deleted() {
    let mut world = World::repository("mkdir sub; echo 1 >sub/f; echo s >sub/secret");
    world.workspace.push("sub");
    let begin = Begin { hide: vec!["secret".into()], ..world.begin() };
    let guest = world.guest_with(begin, "git ls-files -t :/ | xargs; git status --porcelain; echo 2 >f; git add -A; git commit -qm second");
    assert_eq!(guest.output, "S ../a H f S secret");
    assert_clean(&world, &guest.finish(CopyBack::Apply));
    assert_eq!(
        world.host("git ls-files -t :/ | xargs; git show --format= --name-only"),
        "H ../a H f H secret\nsub/f"
    );
}

#[test]
fn a_repository_is_shared_only_if_the_workspace_belongs_to_it() {
    let mut world = World::new(
        "git init -q ../private; echo \"gitdir: $OUTSIDE/private/.git\" >.git; git init -q ../home; mkdir ../home/project",
    );
    assert_eq!(world.store.begin(world.begin()).unwrap().trees().len(), 1);
    world.workspace = world.outside("home/project");
    assert_eq!(world.store.begin(world.begin()).unwrap().trees().len(), 1);
    assert_eq!(world.store.begin(Begin { home: None, ..world.begin() }).unwrap().trees().len(), 2);
}

#[test]
fn the_guest_inherits_only_harmless_global_settings() {
    let world = World::new(
        "printf '\\357\\273\\277[User]\\r\\n\\r\\nName = \"Zo\\303\\253 ;\" # c\\r\\n' >../home/more
         git config --global include.path '~/more'; git config --global github.token SECRET; git config --global core.pager less",
    );
    std::fs::write(world.path("guest"), guest_git_config(&world.outside("home"), None)).unwrap();
    let listed = world.host("git config -f guest --get-regexp 'user.name|token|pager|checkstat'");
    assert_eq!(listed, "user.name Tester\nuser.name Zoë ;");
}

#[test]
fn a_stash_whose_log_has_expired_survives() {
    let stash =
        |side: &str| format!("echo {side} >a; git stash -q; git reflog expire --expire=now --all");
    for earlier in [stash("earlier"), "echo earlier >a; git stash -q".into()] {
        let world = World::repository("");
        world.host(&earlier);
        world.race(&stash("guest"), &stash("host"));
        let named = "for id in $(git rev-list --all $(git stash list --format=%H)); do git show $id:a; done | sort -u | xargs";
        assert_eq!(world.host(named), "guest host one", "{earlier}");
    }
}

#[test]
fn packs_shallow_clones_and_large_file_objects_come_back() {
    let world = World::repository("");
    world.host(
        "git clone -q . ../origin; cd ../origin; seq 9000 >big; git add big; git commit -qm big
        echo more >>big; git commit -qam more",
    );
    let outcome = world.run(
        "git clone -q --depth=1 file://$OUTSIDE/origin shallow
         git -c fetch.unpackLimit=1 pull -q ../origin main; git gc -q --aggressive
         place() { id=$(echo $1 | sha256sum | cut -c1-64); d=.git/lfs/objects/$(echo $id | cut -c1-2)/$(echo $id | cut -c3-4); mkdir -p $d; echo $2 >$d/$id; }
         place honest honest; place claimed forged",
    );
    assert_eq!(outcome.disposition, Disposition::Applied, "{outcome}");
    let each = "for d in . shallow; do git -C $d fsck --strict --no-dangling 2>&1; git -C $d log --format=%s | xargs; done";
    assert_eq!(world.host(each), "more big first\nmore");
    assert_eq!(world.host("cat .git/lfs/objects/*/*/*"), "honest");
}

#[test]
fn a_branch_whose_history_has_a_gap_stays_behind() {
    let commit = "echo two >a; git commit -qam second";
    let lose = "rm -f .git/objects/$(git rev-parse HEAD:a | sed 's|..|&/|')";
    for (script, tip) in [(commit.to_owned(), "second"), (format!("{commit}; {lose}"), "first")] {
        let world = World::repository("");
        world.run(&script);
        assert_eq!(world.host("git fsck --strict --no-dangling 2>&1; git log -1 --format=%s"), tip);
    }
}
