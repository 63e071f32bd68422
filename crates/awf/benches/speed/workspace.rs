//! The workspace in and back.

use crate::launch::launch_time;
use crate::scale::cost;
use crate::{Samples, milliseconds, row};
use awf_testkit::{Case, Run, World};

const LINUX: &str =
    "tar xf /usr/src/linux-source-6.1.tar.xz --strip-components=1; rm -f .gitignore";
const COMMIT: &str = "git init -q; git add -A; git -c user.name=b -c user.email=b@example.test -c gc.auto=0 commit -qm all
    git repack -qad --window=0; sleep 3; git status >/dev/null; sync";
const EDIT: &str = "echo edited >>Makefile";

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("workspace-project", project).once(),
        Case::new("workspace-linux", linux).once(),
        Case::new("workspace-vm", virtual_machine).qemu(),
        Case::new("workspace-unpack", unpack).once(),
        Case::new("workspace-rename", rename).once(),
        Case::new("workspace-churn", churn).once(),
    ]
}

/// Writes `count` files of up to `most` bytes below `root`, a dozen to a directory.
fn fill(world: &World, root: &str, count: usize, most: usize) {
    let mut random = fastrand::Rng::with_seed(1);
    let text: Vec<_> = std::iter::repeat_with(|| random.u8(b'\n'..=b'~')).take(2 * most).collect();
    for number in 0..count {
        let directory = world.workspace.join(format!("{root}/{}/{}", number / 600, number / 12));
        std::fs::create_dir_all(&directory).unwrap();
        std::fs::write(
            directory.join(number.to_string()),
            &text[random.usize(..most)..][..random.usize(..most)],
        )
        .unwrap();
    }
    world.admin(&format!("chown -R {0}:{0} workspace; sync", world.uid));
}

fn project(world: &World) {
    fill(world, "src", 4500, 16_000);
    fill(world, "node_modules", 33_000, 8000);
    world.outside(&format!("echo node_modules >.gitignore; touch Makefile; {COMMIT}")).ok();
    later_runs(world, "4,500 files and 33,000 ignored", 31, 1.5);
}

fn linux(world: &World) {
    world.outside(&format!("{LINUX}; {COMMIT}")).ok();
    let mut first = || {
        world.outside("rm -rf ~/.local/state/awf/snapshots; sync").ok();
        launch_time(world, &mut world.command(&[], "true"))
    };
    let mut copy = || {
        world.outside("rm -rf ../copy; mkdir ../copy; sync").ok();
        milliseconds(world.program("sh").args(["-c", "cp -a * ../copy"]))
    };
    let [first, copy] = Samples::interleave(3, "ms", [&mut first, &mut copy]);
    row(
        "The first run in the Linux 6.1 source",
        &first,
        format!("`cp -a`: {copy}"),
        first.median() / copy.median(),
        "≤ 1×",
    );
    world.outside("rm -rf ../copy; sync").ok();
    later_runs(world, "the Linux source", 15, 1.5);
}

fn virtual_machine(world: &World) {
    world.outside(&format!("{LINUX}; {COMMIT}")).ok();
    later_runs(world, "the Linux source, in QEMU", 7, 2.0);
}

/// Times runs that find a snapshot, against an empty launch and `statuses` times `git status`.
fn later_runs(world: &World, place: &str, rounds: usize, statuses: f64) {
    world.outside("mkdir ../empty").ok();
    world.run(&[], EDIT).ok().says("Applied to the workspace: 1 modified");
    world.admin("sync");
    let run = |script| launch_time(world, &mut world.command(&[], script));
    let [edit, idle, launch, status] = Samples::interleave(
        rounds,
        "ms",
        [
            &mut || run(EDIT),
            &mut || run("true"),
            &mut || {
                launch_time(world, world.command(&[], "true").current_dir(world.dir.join("empty")))
            },
            &mut || milliseconds(world.program("git").arg("status")),
        ],
    );
    let allowed = launch.median() + statuses * status.median();
    let peer = format!("An empty launch, {launch}, and {statuses} times `git status`, {status}");
    row(&format!("Editing one line in {place}"), &edit, peer, edit.median() / allowed, "≤ 1×");
    row("`true` there", &idle, "The same", idle.median() / allowed, "≤ 1×");
}

fn unpack(world: &World) {
    fill(world, "target", 33_000, 8000);
    world.outside(&format!("tar cf all.tar target; rm -r target; printf 'target\\nall.tar\\n' >.gitignore; {COMMIT}")).ok();
    world.run(&[], "true").ok();
    let timed = |command: &mut std::process::Command| {
        world.outside("rm -rf target ~/.local/state/awf/runs/*; sync").ok();
        launch_time(world, command)
    };
    let [native, ours] = Samples::interleave(
        5,
        "ms",
        [&mut || timed(world.program("tar").args(["xf", "all.tar"])), &mut || {
            timed(&mut world.command(&[], "tar xf all.tar"))
        }],
    );
    let work = "Unpacking 33,000 files into an ignored directory, and bringing them back";
    row(work, &ours, format!("`tar xf`: {native}"), ours.median() / native.median(), "≤ 1.3×");
    // `du` counts a file with two names only at the first.
    let sizes = world.outside("du -sm target ~/.local/state/awf/runs | cut -f1").ok().stdout;
    let sizes: Vec<f64> = sizes.lines().map(|size| size.parse().unwrap()).collect();
    row(
        "What its record adds",
        format!("{} MB", sizes[1]),
        format!("The files: {} MB", sizes[0]),
        sizes[1] / sizes[0],
        "no second copy",
    );
}

fn rename(world: &World) {
    fill(world, "old", 200_000, 200);
    world.run(&[], "true").ok();
    world.admin("sync");
    let copy = milliseconds(world.program("cp").args(["-a", "old", "../copy"])) / 1000.0;
    world.admin("sync");
    let (ours, _) = cost(world, &mut world.command(&[], "mv old new"));
    row(
        "Renaming a directory of 200,000 files without root, once",
        format!("{ours:.1} s"),
        format!("`cp -a`: {copy:.1} s"),
        ours / copy,
        "≤ 1.5×",
    );
    world.assert_no_residue();
    let find = milliseconds(world.program("find").arg("new")) / 1000.0;
    for (name, arguments) in [
        ("diff --stat", &["diff", "--stat"][..]),
        ("report", &["report", "--output=../report.html"]),
    ] {
        let (seconds, megabytes) = cost(world, world.awf().args(arguments));
        row(
            &format!("`awf {name}` of that run"),
            format!("{seconds:.2} s, {megabytes:.0} MB"),
            format!("`find`: {find:.2} s"),
            seconds / find,
            "≤ 1×, ≤ 100 MB",
        );
    }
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
