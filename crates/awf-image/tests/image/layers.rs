//! What layers add up to, and what they may not do.

use crate::fixture::{MTIME, Tar};
use crate::{Place, assert_refused, contents, inspect};
use std::fs;
use tar::EntryType;

fn tar() -> Tar {
    Tar::default()
}

fn merged(layers: &[Tar]) -> String {
    contents(&Place::new().pull_layers(layers).unwrap())
}

#[test]
fn whiteouts_hide_only_earlier_layers() {
    let lower = tar().file("gone", "1").file("tree/a/b", "1").file("kept", "1").file("d/old", "1");
    let upper = tar().file(".wh.gone", "").file(".wh.tree", "").file(".wh.absent", "");
    let upper = upper.file("new", "2").file(".wh.new", "").file("d/new", "2").file(".wh.d", "");
    assert_eq!(merged(&[lower, upper]), "d/new=2 kept=1 new=2");
}

#[test]
fn an_opaque_marker_works_before_or_after_its_siblings() {
    let lower = tar().file("d/old", "1").file("d/sub/old", "1").file("other", "1");
    let before = tar().file("d/.wh..wh..opq", "").file("d/sub/new", "2");
    let after = tar().file("d/sub/new", "2").file("d/.wh..wh..opq", "");
    for upper in [before, after] {
        assert_eq!(merged(&[lower.clone(), upper]), "d/sub/new=2 other=1");
    }
}

#[test]
fn an_entry_replaces_one_of_another_type() {
    let lower = tar().file("a/x", "1").file("b", "1").symlink("c", "e").file("e/x", "1");
    let upper = tar().file("a", "2").dir("b", 0o755).dir("c", 0o755).file("c/.wh..wh..opq", "");
    assert_eq!(merged(&[lower, upper.dir("e", 0o755)]), "a=2 b/ c/ e/x=1");
}

#[test]
fn a_hard_link_outlives_its_first_name() {
    let lower = tar().file("a", "1").hard_link("b", "./a").hard_link("c", "/b");
    let upper = tar().file("a", "2").file(".wh.b", "").hard_link("d", "c");
    assert_eq!(merged(&[lower, upper]), "a=2 c=1 d=1");
}

#[test]
fn deleted_contents_are_nowhere_in_the_file() {
    let place = Place::new();
    let holds = |layers: &[Tar]| {
        let bytes = fs::read(place.pull_layers(layers).unwrap().path).unwrap();
        bytes.windows(12).any(|window| window == b"build-secret")
    };
    let layers = [tar().file("key", "build-secret"), tar().file(".wh.key", "")];
    assert!(holds(&layers[..1]));
    assert!(!holds(&layers));
}

#[test]
fn modes_and_times_stay_but_setuid_bits_and_devices_go() {
    let layer = tar().dir("./", 0o700).dir("tmp", 0o3777).file_with(0o6755, "su", "x");
    let layer = layer.file("null", "x").entry(EntryType::Char, "null", 0o666, "", b"");
    let layer = layer.hard_link("zero", "null").entry(EntryType::Fifo, "pipe", 0o666, "", b"");
    let place = Place::new();
    let image = place.pull_layers(&[layer.file_with(0o400, "key", "x")]).unwrap();
    assert_eq!(
        inspect(&image, "stat -c '%n %a %Y' . *"),
        format!(". 755 0\nkey 400 {MTIME}\nsu 755 {MTIME}\ntmp 1777 {MTIME}\n")
    );
}

#[test]
fn links_lead_no_further_than_the_images_root() {
    let place = Place::new();
    let outside = place.path("outside");
    fs::create_dir(&outside).unwrap();
    fs::write(place.path("outside/victim"), "host").unwrap();
    let layer = tar().symlink("out", &outside).file("out/new", "1").file("out/.wh.victim", "");
    let layer = layer.symlink("d/up", "../../../..").file("d/up/top", "2").file("/absolute", "3");
    let found = contents(&place.pull_layers(&[layer]).unwrap());
    for wanted in [&format!("{}/new=1", &outside[1..]), " top=2", "absolute=3"] {
        assert!(found.contains(wanted), "{found}");
    }
    let steal = tar().symlink("out", &outside).hard_link("stolen", "out/victim");
    assert_refused(place.pull_layers(&[steal]), "hard link to something that is no file");
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read(place.path("outside/victim")).unwrap(), b"host");
}

#[test]
fn large_directories_and_files_span_blocks() {
    let name = |n: usize| format!("d/{}{n}", ["!", "-", "z", "é"][n % 4].repeat(n % 120 + 1));
    let text = |n: usize| "x".repeat([0, 1, 4095, 4096, 4097, 9000][n % 6]);
    let layer = (0..300).fold(tar(), |layer, n| layer.file(&name(n), text(n)));
    let mut wanted: Vec<_> = (0..300).map(|n| format!("{}={}", name(n), text(n))).collect();
    wanted.sort();
    assert!(merged(&[layer]) == wanted.join(" "));
}

#[test]
fn bad_entries_are_refused_by_name() {
    let cut = Tar(tar().file("cut", [0; 2000]).0[..1024].to_vec());
    let sparse = tar().entry(EntryType::XHeader, "x", 0, "", b"22 GNU.sparse.major=1\n");
    for (layer, reason) in [
        (tar().file("a/../../\x1b", ""), r#""a/../../\u{1b}": its path holds "..""#),
        (tar().symlink(".", "/"), "replaces the root"),
        (tar().file("a", "").file("a/b", ""), "its parent is not a directory"),
        (tar().dir("a", 0o755).hard_link("a/b", "a"), "hard link"),
        (tar().file(&"n".repeat(256), ""), "up to 255 bytes"),
        (tar().file("a\0b", ""), "no NUL"),
        (tar().symlink("a", ""), "target is no path"),
        (sparse.file("holes", ""), "sparse"),
        (cut, "ends inside it"),
        (Tar(vec![b'x'; 1024]), "cannot unpack layer 1 of 1"),
    ] {
        let place = Place::new();
        assert_refused(place.pull_layers(&[layer]), reason);
        assert_eq!(fs::read_dir(place.data().join("images")).unwrap().count(), 1, "only names/");
    }
}

#[test]
fn limits_are_enforced() {
    let mut huge = tar::Header::new_gnu();
    huge.set_path("huge").unwrap();
    huge.set_size(33 << 30);
    huge.set_cksum();
    let deep = "d/".repeat(128);
    let many = (0..8000).fold(tar(), |layer, n| layer.file(&format!("{n}/{}f", &deep[2..]), ""));
    let place = Place::new();
    place.pull_layers(&[tar().file(&format!("{deep}f"), "")]).unwrap();
    for (layers, reason) in [
        (vec![Tar(huge.as_bytes().to_vec())], "32 GiB"),
        (vec![tar().file(&format!("{deep}d/f"), "")], "128 nested directories"),
        (vec![tar().symlink("a", "a").file("a/f", "")], "512 steps"),
        (vec![tar().file(&"n".repeat(2 << 20), "")], "1 MiB of headers"),
        (vec![Tar(vec![0; 2 << 20])], "1 MiB of headers"),
        (vec![tar(); 257], "256 layers"),
        (vec![many], "1,000,000 entries"),
    ] {
        assert_refused(place.pull_layers(&layers), reason);
    }
}
