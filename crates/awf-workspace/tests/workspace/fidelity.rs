//! After copy-back the workspace is what the command would have left without a sandbox.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use awf_changes::Xattrs;
use awf_workspace::{Begin, CopyBack, Disposition, Medium, Status};

use crate::script::random_script;
use crate::world::{World, assert_same, contents, is_root, snapshot, without_times};

#[test]
fn random_operations_match_a_plain_copy_and_undo_restores_the_original() {
    for seed in 0..24 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut world = World::new(&random_script(&mut random, 50));
        if seed % 2 == 0 {
            world.xattrs = Xattrs::User;
        }
        world.is_local = seed % 4 < 2;
        let original = contents(&world.workspace);
        let script = random_script(&mut random, 50);
        world.host("cp -a . \"$OUTSIDE/plain\"");
        world.shell(&world.outside("plain"), &["sh", "-c", &script]);

        let outcome = world.run(&script);
        let context = format!("seed {seed}\n{outcome}\n{script}");
        assert_eq!(outcome.disposition, Disposition::Applied, "{context}");
        let applied = snapshot(&world.workspace);
        // Times that `touch` did not set differ between two runs of one script.
        let comparable = |tree| without_times(tree, |entry| entry.mtime.0 > 1_000_000);
        assert_same(
            &comparable(applied.clone()),
            &comparable(snapshot(&world.outside("plain"))),
            &context,
        );

        world.reopen().undo(false).unwrap();
        assert_same(&contents(&world.workspace), &original, &context);
        assert_eq!(world.apply(&[], None).disposition, Disposition::Applied, "{context}");
        // The undo has dated the directories.
        let files =
            |tree| without_times(comparable(tree), |entry| entry.mode & 0o170_000 == 0o040_000);
        assert_same(&files(snapshot(&world.workspace)), &files(applied), &context);
    }
}

#[test]
fn untouched_files_keep_their_inode_and_mtime() {
    let world = World::new("mkdir d; echo 1 >d/kept; echo 2 >d/opened; echo 3 >d/edited");
    let identities = || world.host("stat -c '%i %y' d/kept d/opened");
    let before = identities();
    let outcome = world.run("echo 4 >d/edited; : >>d/opened");
    assert_eq!((outcome.changes.modified, outcome.changes.total()), (1, 1));
    assert_eq!(identities(), before);
}

#[test]
fn a_run_that_leaves_nothing_stores_nothing() {
    let world = World::new("mkdir d; echo 1 >d/f");
    for script in ["true", "echo >d/scratch; rm d/scratch"] {
        let outcome = world.run(script);
        assert_eq!(outcome.to_string(), "");
        assert_eq!((world.latest().status, world.latest().has_changes), (Status::Unchanged, false));
    }
}

#[test]
fn holes_and_hard_links_arrive() {
    let world = World::new("echo old >old");
    world.run(
        "truncate -s 20G sparse; echo middle | dd of=sparse bs=1M seek=700 conv=notrunc 2>/dev/null
         head -c 3000000 /dev/urandom >big; mkdir d; ln big d/big; ln old new; sha1sum big >sum",
    );
    let metadata = |name| fs::metadata(world.path(name)).unwrap();
    assert_eq!(metadata("sparse").len(), 20 << 30);
    assert!(metadata("sparse").blocks() < 4096);
    assert_eq!(world.host("dd if=sparse bs=1 skip=700M count=6 2>/dev/null"), "middle");
    assert_eq!(metadata("big").ino(), metadata("d/big").ino());
    assert_eq!(metadata("old").ino(), metadata("new").ino());
    world.host("sha1sum -c sum");
    world.reopen().undo(false).unwrap();
    assert_eq!(world.host("ls"), "old");
}

#[test]
fn special_files_and_setuid_bits_never_arrive() {
    let world = World::new("echo 1 >replaced");
    let outcome = world.run("rm replaced; mkfifo replaced pipe; echo >tool; chmod 6755 tool");
    assert_eq!(outcome.dropped.len(), 2);
    assert_eq!(world.host("ls; stat -c %a tool"), "tool\n755");
}

#[test]
fn read_only_directories_are_filled_emptied_and_restored() {
    let world = World::new("mkdir -p old/in; echo 1 >old/in/f; chmod -R a-w old");
    let original = contents(&world.workspace);
    world.run("chmod -R u+w old; rm -r old; mkdir -p new/in; echo 2 >new/in/f; chmod -R a-w new");
    assert_eq!(world.host("ls; stat -c %a new/in; cat new/in/f"), "new\n555\n2");
    world.reopen().undo(false).unwrap();
    assert_same(&contents(&world.workspace), &original, "after undo");
}

#[test]
fn everything_belongs_to_the_owner_of_the_workspace() {
    let world = World::new("echo 1 >f");
    if is_root() {
        world.host("chown -R 4242:4243 .");
    }
    world.run("echo 2 >f; mkdir d; echo 3 >d/g; ln -s f link; chown 77:77 d/g 2>/dev/null || true");
    assert_eq!(world.host("stat -c %u:%g f d d/g link | sort -u"), world.host("stat -c %u:%g ."));
}

#[test]
fn hidden_paths_are_unseen_and_survive() {
    let world = World::new(
        "mkdir -p d/keys logs; echo s >.env; echo s >d/.env; echo s >d/keys/k; echo p >d/public",
    );
    let begin = Begin {
        hide: vec![".env".into(), "./d/keys".into()],
        hide_paths: vec!["logs".into()],
        ..world.begin()
    };
    let guest =
        world.guest_with(begin, "find . -mindepth 1 | sort | xargs; mv d moved; echo mine >.env");
    assert_eq!(guest.output, "./d ./d/public");
    let outcome = guest.finish(CopyBack::Apply);
    assert!(outcome.withholds(".env"), "{outcome}");
    assert_eq!(
        world.host("cat .env d/.env d/keys/k | xargs; ls -A moved; ls d"),
        "s s s\npublic\nkeys"
    );
}

#[test]
fn a_hide_pattern_reaches_into_git_only_by_naming_it() {
    let world = World::repository("mkdir logs");
    let begin = Begin { hide: vec!["logs".into(), ".git/hooks".into()], ..world.begin() };
    let look = "ls -d logs .git/hooks .git/logs 2>/dev/null | xargs";
    assert_eq!(world.guest(look).output, ".git/hooks .git/logs logs");
    assert_eq!(world.guest_with(begin, look).output, ".git/logs");
}

#[test]
fn a_hide_pattern_that_can_match_nothing_is_refused() {
    let world = World::new("");
    for pattern in ["", "../x", "a//b", "/"] {
        let error =
            world.store.begin(Begin { hide: vec![pattern.into()], ..world.begin() }).err().unwrap();
        assert!(error.to_string().contains("--hide"), "{error}");
    }
}

fn image(limit_bytes: u64) -> Medium {
    Medium::Image { guest: awf_sys::Ids { uid: 1000, gid: 1000 }, limit_bytes }
}

#[test]
fn the_image_is_the_tree_without_what_the_guest_must_not_see() {
    let world = World::repository(
        "mkdir d; echo s >d/secret; echo p >d/secret2; ln -s ../a d/l; touch -d @1234.5 a",
    );
    world.host("git config http.extraheader 'AUTHORIZATION: basic c2VjcmV0'");
    let begin = Begin { hide: vec!["secret".into()], medium: image(1 << 30), ..world.begin() };
    let transaction = world.store.begin(begin).unwrap();
    fs::copy(&transaction.trees()[0].layers[0], world.outside("image")).unwrap();
    world.host("fsck.erofs --extract=\"$OUTSIDE/unpacked\" --preserve-perms \"$OUTSIDE/image\"");

    let mut expected = snapshot(&world.workspace);
    let mut unpacked = snapshot(&world.outside("unpacked"));
    expected.remove(Path::new("d/secret")).unwrap();
    for rewritten in [".git/config", ".git/index"].map(Path::new) {
        assert_ne!(
            expected.remove(rewritten).unwrap().bytes,
            unpacked.remove(rewritten).unwrap().bytes
        );
    }
    assert_same(&unpacked, &expected, "in the image");
    assert_eq!(
        world.host("grep -c c2VjcmV0 ../image .git/config || true"),
        "../image:0\n.git/config:1"
    );
}

#[test]
fn a_workspace_past_the_limit_is_refused_with_its_largest_parts() {
    let world = World::new(
        "mkdir target src; truncate -s 9M target/big; truncate -s 2M src/less; echo >small",
    );
    let write = |begin| world.store.begin(Begin { medium: image(10 << 20), ..begin }).map(drop);
    let error = write(world.begin()).unwrap_err().to_string();
    assert!(error.contains("target (9.0 MiB), src (2.0 MiB)"), "{error}");
    assert!(world.store.runs().unwrap().is_empty());
    write(Begin { hide: vec!["target".into()], ..world.begin() }).unwrap();
}
