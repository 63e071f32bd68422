//! The workspace in and back.

use crate::launch::{codex, launch_time};
use crate::{Samples, milliseconds, row};
use awf_changes::{Overlay, Xattrs, export};
use awf_testkit::{Caller, Case, Run, Runtime, World};
use awf_workspace::{Begin, CopyBack, Store};
use std::fs;
use std::time::Instant;

const LINUX: &str = "tar xf /usr/src/linux-source-6.1.tar.xz --strip-components=1; sync";

pub fn cases() -> Vec<Case> {
    let as_root = |name, body| Case::new(name, body).on(Runtime::Namespace, &[Caller::Root]);
    vec![
        as_root("workspace-small", small as fn(&World)),
        Case::new("workspace-linux", linux).qemu(),
        Case::new("workspace-churn", churn).once(),
    ]
}

fn small(world: &World) {
    let mut random = fastrand::Rng::with_seed(1);
    for number in 0..1253 {
        let size = if number % 25 == 0 { 1_000_000 } else { random.usize(..26_000) };
        let text: Vec<_> = std::iter::repeat_with(|| random.u8(b' '..=b'~')).take(size).collect();
        world.write(format!("{}/{}/{number}", number % 12, number % 7), text);
    }
    world.write("Makefile", "");
    world.admin("sync");
    in_and_back(world, "VM workspace in and back, 1,253 files, 64 MB", 31, "≤ 1.5×");
}

fn linux(world: &World) {
    world.outside(LINUX).ok();
    in_and_back(world, "The same, Linux 6.1 source", 5, "≤ 1.25×");

    let mut codex = codex(world);
    let launch = || launch_time(world, world.awf().args(["--", "true"]));
    let mut first = || {
        world.outside("rm -rf ~/.local/state/awf/searches").ok();
        launch()
    };
    let [first, again, codex] = Samples::interleave(
        101,
        "ms",
        [&mut first, &mut || launch(), &mut || milliseconds(&mut codex)],
    );
    for (work, large) in [("A first launch in the Linux source", first), ("A later one", again)] {
        let ratio = large.median() / codex.median();
        row(work, &large, format!("`codex sandbox`: {codex}"), ratio, "≤ 0.5×");
    }

    let identities = || {
        world.outside("find . ! -path ./Makefile -printf '%p %i %m %T@ %l\\n' | tail -n +2 | sort | md5sum").ok().stdout
    };
    let (before, count) = (identities(), world.outside("find . | wc -l").ok().stdout);
    let unchanged = world.run(&[], "find . | wc -l").ok();
    assert!(unchanged.stdout == count && !unchanged.stderr.contains("Applied"), "{unchanged}");
    world.run(&[], "echo edited >>Makefile").ok().says("Applied to the workspace: 1 modified");
    assert!(world.read("Makefile").ends_with("edited\n") && identities() == before);
}

/// Times all that the host does for a VM's workspace, from the record and the image to applying
/// one edit, against `mkfs.erofs` alone.
fn in_and_back(world: &World, work: &str, rounds: usize, target: &str) {
    let mkfs = world.outside("command -v mkfs.erofs").ok().stdout;
    let (mkfs, image, upper) = (mkfs.trim(), world.dir.join("image"), world.dir.join("upper"));
    let mut round = 0;
    let mut ours = || {
        round += 1;
        world.write(upper.join("Makefile"), format!("{}# {round}\n", world.read("Makefile")));
        let start = Instant::now();
        let begin = Begin {
            run_id: round.to_string(),
            workspace: world.workspace.clone(),
            ..Begin::default()
        };
        let mut transaction = Store::open(&world.dir.join("state")).unwrap().begin(begin).unwrap();
        transaction.watch();
        transaction.write_image(0, &image, mkfs.as_ref(), 8 << 30, (1000, 1000)).unwrap();
        let mut stream = Vec::new();
        export(
            &[Overlay { upper: upper.clone(), lowers: Vec::new(), xattrs: Xattrs::User }],
            &mut stream,
        )
        .unwrap();
        transaction.receive(&mut stream.as_slice()).unwrap();
        assert_eq!(transaction.finish(CopyBack::Apply, 0).unwrap().changes.modified, 1);
        let elapsed = start.elapsed();
        fs::remove_file(&image).unwrap();
        elapsed.as_secs_f64() * 1000.0
    };
    let mut floor = || {
        let elapsed =
            milliseconds(world.program(mkfs).arg("--quiet").args([&image, &world.workspace]));
        fs::remove_file(&image).unwrap();
        elapsed
    };
    let [ours, floor] = Samples::interleave(rounds, "ms", [&mut ours, &mut floor]);
    row(work, &ours, format!("`mkfs.erofs`: {floor}"), ours.median() / floor.median(), target);
}

fn churn(world: &World) {
    let create = "mkdir d; cd d; seq 20000 | xargs touch; cd ..";
    for (work, script) in [
        ("Create and delete 20,000 files", format!("{create}; rm -r d")),
        ("Create 20,000 files and copy them back", create.into()),
        ("Write 256 MiB and copy it back", "mkdir d; yes | head -c 256M >d/big".into()),
    ] {
        let timed = |command: &mut std::process::Command| {
            let elapsed = launch_time(world, command);
            world.program("rm").args(["-rf", "d"]).run().ok();
            elapsed
        };
        let [ours, native] = Samples::interleave(
            5,
            "ms",
            [&mut || timed(&mut world.command(&[], &script)), &mut || {
                timed(world.program("sh").args(["-c", &script]))
            }],
        );
        row(work, &ours, format!("No sandbox: {native}"), ours.median() / native.median(), "");
    }
}
