//! Streams that no honest exporter writes.

use awf_changes::{Attributes, Item, MAX_DEPTH, Record, Time, Writer};
use awf_workspace::{Begin, CopyBack, Error, Limits, Outcome, Status};

use crate::script::random_script;
use crate::world::{World, assert_same, snapshot};

const PLAIN: Attributes = Attributes { mode: 0o755, mtime: Time { seconds: 1, nanos: 0 } };

fn file(name: &str, size: u64) -> Record {
    Record::Entry(name.into(), Item::File { attributes: PLAIN, size })
}

fn directory(name: &str) -> Record {
    Record::Entry(name.into(), Item::Directory { attributes: PLAIN, complete: false })
}

fn symlink(name: &str, target: &str) -> Record {
    Record::Entry(name.into(), Item::Symlink { mtime: PLAIN.mtime, target: target.into() })
}

fn data(offset: u64, length: u64) -> Record {
    Record::Data { offset, length }
}

fn stream(records: &[Record]) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes).unwrap();
    for record in [Record::Tree].iter().chain(records).chain([&Record::Leave]) {
        match *record {
            Record::Data { offset, length } if length < 1 << 20 => {
                writer.data(offset, &vec![b'x'; length.try_into().unwrap()]).unwrap();
            }
            _ => writer.record(record).unwrap(),
        }
    }
    writer.finish().unwrap();
    bytes
}

fn deliver(world: &World, limits: Limits, mut stream: &[u8]) -> Result<Outcome, Error> {
    let mut transaction = world.store.begin(Begin { limits, ..world.begin() })?;
    transaction.receive(&mut stream, &[])?;
    transaction.finish(CopyBack::Apply, 0)
}

#[test]
fn malformed_streams_are_refused_whole() {
    let world = World::new("");
    let bad_time =
        Item::Symlink { mtime: Time { seconds: 0, nanos: (1 << 30) - 1 }, target: "t".into() };
    for records in [
        vec![directory(".."), file("escape", 0), Record::Leave],
        vec![file("../escape", 0)],
        vec![file(world.outside("escape").to_str().unwrap(), 0)],
        vec![file("", 0)],
        vec![file("nul\0", 0)],
        vec![file(&"n".repeat(256), 0)],
        vec![symlink("twice", ".."), directory("twice"), file("escape", 0), Record::Leave],
        vec![file("b", 0), file("a", 0)],
        vec![symlink("l", "")],
        vec![symlink("l", "x"), data(0, 1)],
        vec![file("f", 4), data(2, 3)],
        vec![file("f", 4), data(u64::MAX, 2)],
        vec![file("f", 4), data(2, 2), data(0, 2)],
        vec![Record::Entry("l".into(), Item::HardLink { file: 0 })],
        vec![Record::Entry("l".into(), bad_time)],
        vec![Record::Leave, Record::Tree, file("escape", 0)],
        vec![directory("open")],
    ] {
        let result = deliver(&world, Limits::default(), &stream(&records));
        assert!(matches!(result, Err(Error::Invalid(_))), "{records:?}: {result:?}");
        assert_eq!((world.host("ls -A").as_str(), world.latest().status), ("", Status::Abandoned));
    }
    assert!(!world.outside("escape").exists());
    deliver(&world, Limits::default(), &stream(&[file("f", 4), data(2, 2)])).unwrap();
    assert_eq!(world.read("f"), "\0\0xx");
}

#[test]
fn a_stream_cut_anywhere_is_never_taken_for_a_whole_one() {
    let world = World::new("");
    let whole = stream(&[directory("d"), file("f", 9), data(0, 9), Record::Leave]);
    for length in 0..whole.len() {
        let result = deliver(&world, Limits::default(), &whole[..length]);
        assert!(
            matches!(result, Err(Error::Stream(awf_changes::Error::CutShort))),
            "{length}: {result:?}"
        );
    }
    assert_eq!(deliver(&world, Limits::default(), &whole).unwrap().changes.added, 2);
}

#[test]
fn each_limit_holds() {
    let world = World::new("");
    let limits =
        Limits { entries: 1000, name_bytes: 200_000, data_bytes: 100, ..Limits::default() };
    let many = |count: usize, width: usize| {
        (0..count).map(|n| file(&format!("{n:0width$}"), 0)).collect::<Vec<_>>()
    };
    let nested =
        |depth, name: &str| [vec![directory(name); depth], vec![Record::Leave; depth]].concat();
    for (records, unit) in [
        (many(1001, 4), "entries"),
        (many(900, 250), "bytes of names"),
        (vec![file("f", 101), data(0, 101)], "bytes of data"),
        (nested(MAX_DEPTH + 1, "d"), "levels"),
        (nested(20, &"d".repeat(250)), "one path"),
    ] {
        let error = deliver(&world, limits, &stream(&records)).unwrap_err();
        assert!(
            matches!(error, Error::PastLimit { .. }) && error.to_string().contains(unit),
            "{error}"
        );
    }
    assert_eq!(
        deliver(&world, limits, &stream(&nested(MAX_DEPTH, "d"))).unwrap().changes.added,
        256
    );
}

#[test]
fn nothing_is_written_or_removed_through_a_symlink() {
    let world = World::new(
        "mkdir ../victim; echo safe >../victim/f; echo safe >../victim/g; ln -s ../victim d; ln -s ../victim/f f",
    );
    let victim = snapshot(&world.outside("victim"));
    let removed = Record::Entry("g".into(), Item::Removed);
    let records = [
        directory("d"),
        file("f", 1),
        data(0, 1),
        removed,
        Record::Leave,
        file("f", 1),
        data(0, 1),
    ];
    deliver(&world, Limits::default(), &stream(&records)).unwrap();
    assert_eq!(world.host("cat d/f f; stat -c %F d f"), "xxdirectory\nregular file");
    assert_same(&snapshot(&world.outside("victim")), &victim, "outside");
}

#[test]
fn hidden_files_cannot_be_removed() {
    let world = World::new("mkdir keys; echo s >keys/k; echo s >secret; echo p >visible");
    let removed = |name: &str| Record::Entry(name.into(), Item::Removed);
    let records =
        [directory("keys"), removed("k"), Record::Leave, removed("secret"), removed("visible")];
    let hide = vec!["keys".into(), "secret".into()];
    let mut transaction = world.store.begin(Begin { hide, ..world.begin() }).unwrap();
    transaction.receive(&mut stream(&records).as_slice(), &[]).unwrap();
    transaction.finish(CopyBack::Apply, 0).unwrap();
    assert_eq!(world.host("find * | xargs"), "keys keys/k secret");
}

#[test]
fn a_file_that_is_hard_linked_from_outside_is_replaced_not_edited() {
    let world = World::new("echo safe >../victim; ln ../victim f");
    world.run("echo guest >f; chmod 777 f");
    assert_eq!(world.host("cat f ../victim; stat -c %a ../victim"), "guest\nsafe\n644");
}

#[test]
fn damaged_streams_never_panic_or_reach_outside() {
    let mut random = fastrand::Rng::with_seed(7);
    let mut world = World::new(&random_script(&mut random, 30));
    world.is_local = false;
    world.host("mkdir ../victim; echo safe >../victim/a; rm -rf b; ln -s ../victim b");
    let (victim, honest) = (
        snapshot(&world.outside("victim")),
        world.guest("mkdir -p c2/b; echo 1 >c2/b/a; ln -s ../b c2/l; rm -rf a").stream,
    );
    let mut accepted = 0;
    for _ in 0..150 {
        let mut stream = honest.clone();
        let at = random.usize(14..stream.len());
        stream[at] = *random.choice(b"./b\0\x01\x02\x05\xff").unwrap();
        accepted += usize::from(deliver(&world, Limits::default(), &stream).is_ok());
    }
    assert!(accepted > 10);
    assert_same(&snapshot(&world.outside("victim")), &victim, "outside");
}

#[test]
fn names_cannot_act_on_the_terminal() {
    let world = World::new("");
    let outcome = deliver(
        &world,
        Limits::default(),
        &stream(&[symlink("\x1b[2J\n\u{202e}", "/\x1b]0;x\x07")]),
    )
    .unwrap();
    let summary = outcome.to_string();
    assert!(
        summary.contains("\\u{1b}[2J\\n\\u{202e}: a symlink to /\\u{1b}]0;x\\u{7}"),
        "{summary}"
    );
}
