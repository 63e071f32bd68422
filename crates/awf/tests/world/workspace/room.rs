//! Large files, and what they do to the store.

use super::{awf, host};
use awf_testkit::{Case, Run, World};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("workspace-own-share", own_share).namespace(),
        Case::new("workspace-small-state-disk", small_state_disk).namespace(),
        Case::new("workspace-huge-hole", huge_hole).namespace().other_runtimes(),
        Case::new("workspace-touch-large", touch_large).namespace().other_runtimes(),
    ]
}

fn own_share(world: &World) {
    host(world, "truncate -s 5G disk.img; echo only >notes; mkdir ../other");
    world.run(&[], "rm disk.img notes").ok();
    world.run(&["--copy-back=review"], "echo reviewed >later").ok();
    for number in 0..52 {
        world
            .command(&[], &format!("echo {number} >f"))
            .current_dir(world.dir.join("other"))
            .run()
            .ok();
    }
    awf(world, &["apply"]).ok();
    world.command(&[], "echo last >f").current_dir(world.dir.join("other")).run().ok();
    assert_eq!(world.read("later"), "reviewed\n");
    awf(world, &["undo"]).ok();
    awf(world, &["undo"]).ok();
    assert_eq!(host(world, "cat notes; stat -c %s disk.img; ls | wc -l"), "only\n5368709120\n2");
}

fn small_state_disk(world: &World) {
    let state = world.home.join(".local/state");
    host(
        world,
        "mkdir -p ~/.local/state ../other; head -c 30M /dev/urandom >big; md5sum big >../sum",
    );
    world.admin(&format!(
        "mount -t tmpfs -o size=20m,uid={0},gid={0} tmpfs {1}",
        world.uid,
        state.display()
    ));
    world.run(&[], "rm big").exits(1).says("No space left").says("were not applied");
    host(world, "md5sum -c ../sum; test $(du -sm ~/.local/state | cut -f1) -lt 5");
    awf(world, &["runs"]).ok();
    world.run(&[], "echo >small").ok();
    world.command(&[], "echo >f").current_dir(world.dir.join("other")).run().ok();
    host(world, "ls small ../other/f");
}

fn huge_hole(world: &World) {
    host(world, "echo old >a");
    world.run(&[], "echo precious >>a; truncate -s $((5 << 40)) sparse").ok().says("sparse");
    assert_eq!(host(world, "cat a; ls"), "old\nprecious\na");
}

fn touch_large(world: &World) {
    let megabytes = if world.runtime.is_vm() { 64 } else { 256 };
    host(world, &format!("yes | head -c {megabytes}M >big; touch -d @1000 big"));
    let inode = host(world, "stat -c %i big");
    world.run(&[], "touch big").ok();
    assert_eq!(host(world, "find big -newermt @2000 -printf %i"), inode);
    assert_eq!(host(world, "du -sm ~/.local/state/awf/runs | cut -f1"), "1");
}
