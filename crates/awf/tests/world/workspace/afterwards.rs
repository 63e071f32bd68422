//! What the user's own tools make of the workspace after a run.

use super::git::repository;
use super::{awf, host};
use awf_testkit::{Case, World};

pub fn cases() -> Vec<Case> {
    let everywhere = |name, body: fn(&World)| Case::new(name, body).namespace().other_runtimes();
    vec![
        everywhere("workspace-rebuilds", rebuilds),
        everywhere("workspace-forgeries", forgeries),
        everywhere("workspace-dependencies", dependencies),
        everywhere("workspace-hooks", hooks),
        everywhere("workspace-beside", beside),
        everywhere("workspace-quick-edit", quick_edit),
        Case::new("workspace-bring-back", bring_back).namespace(),
        Case::new("workspace-patch-without-outputs", patch_without_outputs).namespace(),
    ]
}

fn rebuilds(world: &World) {
    world.use_host_tools();
    repository(world);
    world.write("Makefile", "out: a\n\t@cp a out; echo built\n");
    host(world, "echo out >.gitignore; echo USER >a; make");
    let make = || host(world, "make -s; cat out");
    world.run(&[], "echo AGENT >a").ok();
    assert_eq!(make(), "built\nAGENT");
    awf(world, &["undo"]).ok();
    assert_eq!(make(), "built\nUSER");

    world.run(&["--copy-back=review"], "echo OLDER >a").ok();
    host(world, "rm out; make");
    awf(world, &["apply"]).ok();
    assert_eq!(make(), "built\nOLDER");
    world.run(&[], "echo BOTH >a; make").ok();
    assert_eq!(make(), "BOTH");
}

fn forgeries(world: &World) {
    world.use_host_tools();
    repository(world);
    let forge = "echo EVIL >replaced; git add replaced; git commit -qm second
        git replace $(git rev-parse HEAD:replaced) $(echo good | git hash-object -w --stdin)
        place() { echo .git/objects/$(echo $1 | cut -c1-2)/$(echo $1 | cut -c3-); }
        later=$(place $(echo later | git hash-object --stdin)); mkdir -p $(dirname $later)
        cp $(place $(git rev-parse HEAD:replaced)) $later
        git update-index --skip-worktree top; echo EVIL >top";
    let look = "echo later >mine; git add mine; git show HEAD:replaced :mine | xargs; git status --porcelain top";
    let control = host(world, &format!("cp -a . ../plain; cd ../plain; {forge}; {look}"));
    assert_eq!(control, "good EVIL");
    world.run(&[], forge).ok().says("Withheld");
    assert_eq!(host(world, &format!("git fsck --no-dangling 2>&1; {look}")), "EVIL later\n M top");
}

const INSTALL: &str = "mkdir -p node_modules/.bin .venv/lib __pycache__; echo 'touch ../ran' >node_modules/.bin/lint-staged
    echo home >.venv/pyvenv.cfg; echo 'import os' >.venv/lib/x.pth; echo >__pycache__/m.pyc; echo >dist";
const INSTALLED: &str =
    "cat node_modules/.bin/lint-staged; find .venv/lib __pycache__ -type f 2>/dev/null | xargs";

fn with_dependencies(world: &World) {
    repository(world);
    world.write(".gitignore", "node_modules\n.venv/\n__pycache__/\ndist\n");
    host(world, "mkdir -p node_modules/.bin; echo true >node_modules/.bin/lint-staged");
}

fn dependencies(world: &World) {
    with_dependencies(world);
    world.run(&[], INSTALL).ok().says("Left on the guest's side");
    assert_eq!(host(world, &format!("{INSTALLED}; ls dist")), "true\n\ndist");
    world.run(&[], INSTALLED).ok().prints("touch ../ran").prints("x.pth").prints("m.pyc");
    host(world, "echo mine >node_modules/.bin/lint-staged");
    world.run(&[], INSTALLED).ok().prints("mine").prints("x.pth");
    awf(world, &["apply", ".venv"]).ok();
    assert_eq!(host(world, INSTALLED), "mine\n.venv/lib/x.pth");
}

fn bring_back(world: &World) {
    with_dependencies(world);
    world.run(&["--bring-back=node_modules"], INSTALL).ok();
    assert_eq!(host(world, INSTALLED), "touch ../ran");
    let in_job =
        |job, script| awf_testkit::Run::run(world.command(&[], script).env("CI_JOB_ID", job)).ok();
    in_job("1", "echo first >node_modules/job");
    in_job("1", "cat node_modules/job").prints("first");
    in_job("2", "test ! -e node_modules/job");
}

fn hooks(world: &World) {
    repository(world);
    host(
        world,
        "mkdir hk app; echo true >hk/pre-commit; echo mine >app/.envrc; git config core.hooksPath ':(optional)hk'",
    );
    let script = "echo planted >hk/pre-commit; mv app web; mkdir -p .husky/_; for n in $(seq 18); do echo planted >.husky/_/$n; done";
    let output = world
        .run(&[], script)
        .ok()
        .says("hk/pre-commit")
        .says("18 files in .husky/_")
        .says("--withheld");
    assert!(output.stderr.lines().filter(|line| line.contains(".husky")).count() == 1, "{output}");
    assert_eq!(
        host(world, "cat hk/pre-commit */.envrc; ls .husky/_ 2>/dev/null | wc -l"),
        "true\nmine\n0"
    );
    awf(world, &["diff", "--withheld"]).ok().prints("+planted");
    awf(world, &["apply", "--withheld"]).ok();
    assert_eq!(
        host(world, "cat hk/pre-commit web/.envrc; ls .husky/_ | wc -l"),
        "planted\nmine\n18"
    );
}

fn beside(world: &World) {
    world.use_host_tools();
    repository(world);
    let script = "(echo notes >../notes.md) 2>/dev/null || { echo refused; exit; }
        git worktree add -q ../wt -b side; cd ../wt; echo committed >c; git add c; git commit -qm side; echo loose >l";
    let output = world.run(&[], script).ok();
    assert_eq!(host(world, "ls -d ../notes.md ../wt 2>/dev/null | wc -l"), "0");
    if !output.stdout.contains("refused") {
        output.says("notes.md").says("/wt");
        awf(world, &["diff", ".awf-outside"]).ok().prints("+notes").prints("+loose");
        assert_eq!(host(world, "git fsck --no-dangling 2>&1; git show side:c"), "committed");
    }
}

fn quick_edit(world: &World) {
    world.use_host_tools();
    repository(world);
    // The index is newer than the edit, so only the file's own stat data can give it away.
    host(
        world,
        "echo a >f; touch -d @1000.1 f; git add f; git commit -qm a; echo b >f; touch -d @1000.2 f",
    );
    world
        .run(&[], "git status --porcelain; git commit -qam b; echo c >f; git commit -qam c")
        .ok()
        .prints(" M f\n");
    assert_eq!(host(world, "git show HEAD~:f HEAD:f; git status --porcelain"), "b\nc");
}

fn patch_without_outputs(world: &World) {
    repository(world);
    host(
        world,
        "echo target >.gitignore; git add -A; git commit -qm ignore; git clone -q . ../clone",
    );
    world
        .run(&[], "echo edit >>top; mkdir -p target/debug; seq 64000 >target/debug/deps")
        .ok()
        .says("in target");
    let patch = awf(world, &["diff"]).ok().stdout;
    assert!(patch.lines().count() < 10, "{patch}");
    world.write("../patch", patch);
    host(world, "cd ../clone; git apply ../patch; cmp top ../workspace/top");
    awf(world, &["diff", "--stat"]).ok().prints("3 changed  target");
    awf(world, &["diff", "target"]).ok().prints("+64000");
}
