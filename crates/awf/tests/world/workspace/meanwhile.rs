//! The user keeps working while the command runs.

use super::git::repository;
use super::{awf, host, race, race_then};
use awf_testkit::{Case, Run, World};

const FSCK: &str = "git fsck --strict --no-dangling 2>&1";

pub fn cases() -> Vec<Case> {
    let everywhere = |name, body: fn(&World)| Case::new(name, body).namespace().other_runtimes();
    vec![
        everywhere("workspace-meanwhile-gc", gc_and_new_files),
        everywhere("workspace-meanwhile-second-run", second_run),
        everywhere("workspace-meanwhile-database", database),
        everywhere("workspace-meanwhile-history", history),
        everywhere("workspace-meanwhile-same-files", same_files),
    ]
}

fn gc_and_new_files(world: &World) {
    world.use_host_tools();
    repository(world);
    host(
        world,
        "git checkout -qb dev; git pack-refs --all; for n in 1 2 3; do git commit -q --allow-empty -m $n; done; git checkout -q main",
    );
    let after = "ls | xargs; cat top; git checkout -q dev; git commit -q --allow-empty -m guest";
    race_then(
        world,
        "git status >/dev/null; test ! -e n",
        "git gc -q --prune=now; echo new >n; echo 2 >top",
        after,
    )
    .ok()
    .prints("dir top\n1\n");
    assert_eq!(
        host(world, &format!("{FSCK}; git log --format=%s dev | xargs; cat n top")),
        "guest 3 2 1 first\nnew\n2"
    );
}

fn second_run(world: &World) {
    world.use_host_tools();
    repository(world);
    let commit =
        |name| format!("git checkout -qb {name}; echo >{name}; git add -A; git commit -qm {name}");
    let slow = world.command(&[], &format!("echo ready; cat; {}", commit("slow"))).start();
    world.run(&[], &commit("quick")).ok();
    slow.finish().ok();
    let files = |branch| host(world, &format!("{FSCK}; git ls-tree --name-only {branch} | xargs"));
    assert_eq!([files("quick"), files("slow")], ["dir quick top", "dir slow top"]);
    assert_eq!(host(world, "git branch --show-current; git status --porcelain"), "quick");
}

fn database(world: &World) {
    world.use_host_tools();
    let open = "import sqlite3, sys\ndb = sqlite3.connect('dev.db', isolation_level=None)";
    world.write(
        "../count.py",
        format!("{open}\nprint(db.execute('select count(*) from t').fetchone()[0])"),
    );
    host(world, "cp ../count.py .");
    let server = format!(
        "{open}\ndb.execute('pragma journal_mode=wal'); db.execute('create table t(n)'); db.execute('insert into t values(0)')
print('ready', flush=True); sys.stdin.read()
for n in range(100): db.execute('insert into t values(1)')"
    );
    let server = world.program("python3").args(["-c", &server]).start();
    world.run(&[], "python3 count.py; echo >other").ok().prints("1\n").says("dev.db");
    server.finish().ok();
    assert_eq!(host(world, "python3 count.py; ls other"), "101\nother");

    let insert = "python3 -c \"import sqlite3; sqlite3.connect('dev.db', isolation_level=None).execute('insert into t values(2)')\"";
    world.run(&[], insert).ok();
    assert_eq!(host(world, "python3 count.py"), "102");
}

/// One run, with a repository for each thing that the host may do.
fn history(world: &World) {
    world.use_host_tools();
    repository(world);
    let cases = [
        ("idle", "true", "true"),
        ("commits", "echo host >h; git add h; git commit -qm host", "true"),
        (
            "rebases",
            "GIT_SEQUENCE_EDITOR='sed -i s/^pick/edit/' git rebase -qi HEAD~ 2>/dev/null",
            "git rebase --abort",
        ),
        ("switches", "git checkout -qb other", "true"),
        (
            "prunes",
            "git reset -q --hard HEAD~; git reflog expire --expire=now --all; rm .git/ORIG_HEAD; git gc -q --prune=now",
            "true",
        ),
    ];
    let names = cases.map(|(name, ..)| name).join(" ");
    let each = |script: &str| format!("for name in {names}; do (cd $name; {script}); done");
    host(
        world,
        &format!(
            "echo 2 >top; git commit -qam second; mkdir ../one; mv .git * ../one; for name in {names}; do cp -a ../one $name; done"
        ),
    );
    let meanwhile = cases.map(|(name, script, _)| format!("(cd {name}; {script})")).join("; ");
    race(world, &each("echo guest >g; git add g; git commit -qm guest"), &meanwhile)
        .ok()
        .says("/main");
    for (name, _, afterwards) in cases {
        let git = |script: &str| host(world, &format!("cd {name}; {script}"));
        git(afterwards);
        let named = git(&format!("{FSCK}; git log --branches --format=%s | sort | xargs"));
        let expected =
            if name == "commits" { "first guest host second" } else { "first guest second" };
        assert_eq!(
            (named.as_str(), git("git status --porcelain").as_str()),
            (expected, ""),
            "{name}"
        );
        assert_eq!(git("git log -1 --format=%s") == "guest", name == "idle", "{name}");
    }
}

fn same_files(world: &World) {
    repository(world);
    host(
        world,
        "printf '*.log\\ncache/\\n' >.gitignore; seq 30 >f; echo base >dev.log; mkdir cache; echo base >cache/x",
    );
    let both = |side: &str, line: u8| {
        format!(
            "echo {side} >>dev.log; echo {side} >cache/x; echo {side} >cache/{side}; sed -i {line}s/.*/{side}/ f"
        )
    };
    race(world, &both("guest", 1), &both("host", 30)).ok().says("Merged: f").says("dev.log");
    assert_eq!(
        host(world, "grep -h '[a-z]' f dev.log cache/* | xargs"),
        "guest host base host host host"
    );
    awf(world, &["diff", "dev.log"]).ok().prints("+guest");
}
