//! The cached snapshot always shows the workspace as it is at launch.

use awf_workspace::{Begin, CopyBack, Limits, Medium};
use fastrand::Rng;

use crate::script::random_script;
use crate::world::{World, assert_same, snapshot};

const DESCRIBE: &str = "find . -mindepth 1 -printf '%p %y %m %T@ %l\\n' , -type f -exec md5sum {} + | LC_ALL=C sort | cat -v";

#[test]
fn later_launches_see_every_change_while_earlier_runs_go_on() {
    for seed in 0..6 {
        let mut random = Rng::with_seed(seed);
        let world = World::new("");
        let mut running = Vec::new();
        for _ in 0..6 {
            world.host(&random_script(&mut random, 20));
            let guest = world.guest(DESCRIBE);
            assert_eq!(guest.output, world.host(DESCRIBE), "seed {seed}");
            if random.bool() {
                let layers = guest.transaction.trees()[0].layers.clone();
                running.push((snapshot(layers.last().unwrap()), layers, guest));
            } else {
                guest.finish(CopyBack::Discard);
            }
        }
        for (before, layers, _guest) in &running {
            assert_same(&snapshot(layers.last().unwrap()), before, "a layer in use");
        }
    }
}

#[test]
fn an_updated_image_holds_the_workspace_and_no_removed_bytes() {
    let mut random = Rng::with_seed(3);
    let world = World::new("seq -f 'SECRET %g' 3000 >secret; echo SECRET >small");
    for round in 0..8 {
        let medium = Medium::Image { guest: awf_sys::Ids::current(), limit_bytes: 1 << 30 };
        let transaction = world.store.begin(Begin { medium, ..world.begin() }).unwrap();
        let image = transaction.trees()[0].layers[0].display().to_string();
        world.host(&format!("fsck.erofs --extract=../{round} --preserve-perms {image}"));
        assert_same(
            &snapshot(&world.outside(&round.to_string())),
            &snapshot(&world.workspace),
            "in the image",
        );
        assert_eq!(
            world.host(&format!("grep -aq SECRET {image} && echo seen || true")) == "seen",
            round == 0
        );
        transaction.finish(CopyBack::Discard, 0).unwrap();
        world.host(&format!("rm -f secret small; {}", random_script(&mut random, 20)));
    }
}

#[test]
fn past_the_bound_large_files_are_not_copied_and_the_run_says_so() {
    for (snapshot_bytes, is_past) in [(1 << 30, false), (1 << 20, true)] {
        let world = World::new("yes | head -c 8M >big; echo small >small");
        let limits = Limits { snapshot_bytes, ..Limits::default() };
        let guest = world.guest_with(
            Begin { limits, ..world.begin() },
            "wc -c <big; echo edit >>big; cat small",
        );
        assert_eq!(guest.output, "8388608\nsmall");
        let own: u64 =
            world.host("du -sm big ../state/snapshots | tail -1 | cut -f1").parse().unwrap();
        assert_eq!(own < 8, is_past);
        assert_eq!(world.host("wc -c <big"), "8388608");
        assert_eq!(guest.finish(CopyBack::Apply).notes.len(), usize::from(is_past));
        assert_eq!(world.host("tail -1 big"), "edit");
    }
}
