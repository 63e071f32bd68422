//! Both sides do random work in one repository at once, and none of it is lost.
//! `AWF_TEST_SEEDS=FROM..TO` chooses the seeds.

use std::collections::BTreeSet;

use awf_workspace::{ApplyOptions, CopyBack, Disposition, Side, Status, Style};
use fastrand::Rng;

use crate::world::World;

const SETUP: &str = "git init -q --template=; mkdir d; echo '*.log' >.gitignore; for f in a b d/c; do seq 12 >$f; done
    git add -A; git commit -qm first; git branch dev; git pack-refs --all; echo more >>b; git commit -qam second";
/// The commits that have a name, each name that leads to one, and the marks in the work tree and in the index.
const HOLDINGS: &str = "set +e
    git rev-list --all $(git stash list --format=%H) | sed 's/^/commit /'
    for name in HEAD $(git for-each-ref --format='%(refname)' refs/heads refs/tags) $(git stash list --format=%H); do
        [ $name = HEAD ] && git symbolic-ref -q HEAD >/dev/null || git rev-list $name | sed \"s|^|reach $name |\"
    done
    grep -rhoI --exclude-dir=.git '<[a-z]*[0-9]*>' . | sed 's/^/file /'
    git grep --cached -hoI '<[a-z]*[0-9]*>' | sed 's/^/staged /'; true";
const HISTORY: &str = "git log -p -m --all $(git stash list --format=%H)";
const STATE: &str = "cat .git/HEAD; git for-each-ref; git stash list --format=%H; git ls-files -s; ls .git | grep ^rebase- || true
    find . -name .git -prune -o -type f -exec md5sum {} + | sort";
const FSCK: &str = "git fsck --strict --no-dangling --no-progress 2>&1";

/// Commands that may fail. Each write leaves a mark that nothing else has.
fn work(random: &mut Rng, side: &str, most: usize) -> String {
    let mut script = String::from("set +e; export GIT_EDITOR=true; {\n");
    for step in 0..random.usize(1..=most) {
        let mark = format!("<{side}{step}>");
        let mut file = || random.choice(["a", "b", "d/c", "d/new", "e", "out.log"]).unwrap();
        let (file, other) = (file(), file());
        let branch = random.choice(["main", "dev", "topic"]).unwrap();
        let commit = format!("git add -A; git commit -m '{mark}'");
        script += &match random.u8(..24) {
            0..=2 => format!("echo '{mark}' >>{file}"),
            3..=4 => format!("sed -i '{}s/$/{mark}/' {file}", random.u8(1..=12)),
            5 => format!("rm {file}"),
            6 => format!("mv -n {file} {other}"),
            7 => format!("echo '{mark}' >>{file}; git add {file}"),
            8..=11 => format!("echo '{mark}' >{side}{step}; {commit}"),
            12 => format!("echo '{mark}' >>{file}; {commit}"),
            13 => format!("git checkout {branch}"),
            14 => format!("git checkout -b {branch} || git checkout --detach"),
            15 => format!("echo '{mark}' >>a; git stash"),
            16 => "git stash pop".into(),
            17 => format!("git rebase {branch}"),
            18 => format!("git rebase --abort || git merge {branch}"),
            19 => "git commit --amend --allow-empty -m amended".into(),
            20 => format!("git tag -f v{} || git branch -D {branch}", random.u8(..2)),
            21 => format!("git branch -D {branch} || git reset --hard HEAD~"),
            22 => "git reflog expire --expire-unreachable=now --all; git gc --prune=now".into(),
            _ => "git pack-refs --all".into(),
        };
        script += "\n";
    }
    script + "} >/dev/null 2>&1; true"
}

fn lines(text: &str) -> BTreeSet<String> {
    text.lines().map(Into::into).collect()
}

fn mark(holding: &str) -> Option<&str> {
    holding.strip_prefix("file ").or_else(|| holding.strip_prefix("staged "))
}

/// All that `awf diff` can show of a run, with each path named.
fn recorded(world: &World, id: &str) -> String {
    let mut patch = Vec::new();
    let run = world.store.run(id).unwrap();
    if run.info().has_changes {
        let diff = run.diff(&[]).unwrap();
        for one in diff.differences.iter().filter(|one| !one.in_git) {
            diff.write_one(one, &mut patch, Style::Exact).unwrap();
        }
    }
    String::from_utf8_lossy(&patch).into_owned()
}

fn check(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let mut world = World::new(SETUP);
    world.is_local = random.bool();
    let earlier = work(&mut random, "earlier", 3);
    world.host(&earlier);
    let launch = lines(&world.host(HOLDINGS));

    let script = work(&mut random, "guest", 7);
    let guest = world.guest(&format!("{script}\n{HOLDINGS}"));
    let (id, guests) = (guest.transaction.id().to_owned(), lines(&guest.output));
    let meanwhile = work(&mut random, "host", 5);
    world.host(&meanwhile);
    let second = if random.u8(..4) == 0 { work(&mut random, "second", 4) } else { String::new() };
    if !second.is_empty() {
        world.run(&second);
    }
    let (hosts, before) = (lines(&world.host(HOLDINGS)), world.host(STATE));

    let mut outcome = guest.finish(CopyBack::Apply);
    let context = format!(
        "seed {seed}\n{earlier}\nGUEST {script}\nHOST {meanwhile}\nSECOND {second}\n{outcome}"
    );
    let recorded = recorded(&world, &id);
    if outcome.is_conflict() {
        assert_eq!(world.host(STATE), before, "a conflict changed something; {context}");
        let options = ApplyOptions { take: Some(Side::Host), ..ApplyOptions::default() };
        outcome = world.store.run(&id).unwrap().apply(&options).unwrap();
        assert_ne!(outcome.disposition, Disposition::Conflict, "{context}{outcome}");
    }
    let context = format!("{context}{outcome}");
    assert!(outcome.withheld.is_empty(), "{context}");
    assert_eq!(world.host(&format!("{FSCK} || true")), "", "{context}");

    let (now, history) = (lines(&world.host(HOLDINGS)), world.host(HISTORY));
    let is_somewhere =
        |mark: &str| history.contains(mark) || now.iter().any(|holding| holding.ends_with(mark));
    let is_held = |holding: &str| match holding.strip_prefix("reach ") {
        Some(rest) => now.contains(&format!("commit {}", rest.split_once(' ').unwrap().1)),
        None => now.contains(holding),
    };
    // What was there at launch may go if either side dropped it. So may a commit, once each of its
    // names has been dropped by one side or the other.
    let both_keep = |it: &String| guests.contains(it) && !it.starts_with("commit");
    for holding in hosts.iter().filter(|it| !launch.contains(*it) || both_keep(it)) {
        let is_old = launch.contains(holding) || holding.starts_with("staged");
        let is_kept = is_held(holding) || is_old && mark(holding).is_some_and(is_somewhere);
        // The guest may have removed a file whose old contents the host only moved or staged.
        let is_dropped = mark(holding).is_some_and(|mark| {
            mark.starts_with("<earlier") && !guests.iter().any(|it| it.ends_with(mark))
        });
        assert!(is_kept || is_dropped, "the host's {holding} is lost; {context}");
    }
    for holding in guests.difference(&launch) {
        let is_kept = is_held(holding)
            || mark(holding).is_some_and(|mark| {
                is_somewhere(mark) || recorded.contains(mark) || !mark.starts_with("<guest")
            });
        assert!(is_kept, "the guest's {holding} is lost; {context}");
    }

    let mut run = world.store.run(&id).unwrap();
    if matches!(run.info().status, Status::Applied | Status::PartlyApplied) {
        run.undo(false).unwrap_or_else(|error| panic!("{error}; {context}"));
    }
    assert_eq!(world.host(STATE), before, "after the undo; {context}");
    assert_eq!(world.host(&format!("{FSCK} || true")), "", "after the undo; {context}");
}

#[test]
fn neither_side_loses_work() {
    let seeds = std::env::var("AWF_TEST_SEEDS").unwrap_or_else(|_| "0..60".into());
    let (from, to) = seeds.split_once("..").expect("AWF_TEST_SEEDS is FROM..TO");
    let seeds = from.parse().unwrap()..to.parse().unwrap();
    let failed: Vec<u64> =
        seeds.filter(|&seed| std::panic::catch_unwind(|| check(seed)).is_err()).collect();
    assert_eq!(failed, [0; 0]);
}
