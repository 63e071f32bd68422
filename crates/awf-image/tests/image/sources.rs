//! The forms an image comes in, its digests, and the store.

use crate::fixture::{ARCHITECTURE, Blobs, Tar, config, for_platform, gzip};
use crate::{Place, assert_refused, contents};
use awf_image::Digest;
use ruzstd::encoding::{CompressionLevel, compress_to_vec};
use serde_json::json;
use std::fs;
use std::os::unix::fs::MetadataExt;

fn layer(text: &str) -> [Tar; 1] {
    [Tar::default().file("f", text)]
}

fn zstd_in_frames(bytes: &[u8]) -> Vec<u8> {
    let skippable = [0x50, 0x2a, 0x4d, 0x18, 1, 0, 0, 0, 9];
    let frame = |part| [&compress_to_vec(part, CompressionLevel::Fastest)[..], &skippable].concat();
    bytes.chunks(700).flat_map(frame).collect()
}

/// As Docker before version 25 writes it, with a link for a repeated layer.
fn docker_save(layers: &[Tar; 1], tags: &[&str]) -> Vec<u8> {
    let config = config(layers).to_string();
    let name = format!("{}.json", Digest::of(config.as_bytes()).hex());
    let entry = |tag| json!({ "Config": name, "RepoTags": [tag], "Layers": ["b/layer.tar"] });
    let manifest = json!(tags.iter().map(entry).collect::<Vec<_>>()).to_string();
    let tar =
        Tar::default().file("a/layer.tar", &layers[0].0).symlink("b/layer.tar", "../a/layer.tar");
    tar.file(&name, config).file("manifest.json", manifest).0
}

#[test]
fn every_form_gives_the_same_file() {
    let layers = layer("1");
    let place = Place::new();
    let first = place.pull_layers(&layers).unwrap();
    assert_eq!(contents(&first), "f=1");
    assert_eq!(Digest::of(&fs::read(&first.path).unwrap()).hex(), first.sha256);
    assert_eq!(fs::metadata(&first.path).unwrap().mode() & 0o7777, 0o644);
    assert_eq!(first.environment[1..], [("FROM_IMAGE".into(), "a=b".into())]);
    let oci = |packed| {
        let mut blobs = Blobs::default();
        let image = blobs.manifest(&config(&layers), vec![packed]);
        blobs.archive(&[image])
    };
    let (plain, saved) = (&layers[0].0, docker_save(&layers, &["app:1"]));
    for archive in [
        oci(plain.clone()),
        oci(plain.chunks(700).flat_map(gzip).collect()),
        oci(zstd_in_frames(plain)),
        gzip(&saved),
        zstd_in_frames(&saved),
        saved,
    ] {
        let place = Place::new();
        fs::write(place.path("image"), archive).unwrap();
        assert_eq!(place.pull(&place.path("image")).unwrap().sha256, first.sha256);
    }
}

#[test]
fn an_index_yields_this_hosts_image() {
    let (place, mut blobs) = (Place::new(), Blobs::default());
    let foreign = for_platform(blobs.image(&layer("foreign")), "s390x", None);
    let demanding = for_platform(blobs.image(&layer("v9")), ARCHITECTURE, Some("v9"));
    let ours = for_platform(blobs.image(&layer("ours")), ARCHITECTURE, None);
    let mut index = blobs.index(&[foreign.clone(), demanding, ours]);
    assert_eq!(contents(&place.pull_layout(&blobs, &[index.clone()]).unwrap()), "f=ours");
    assert_refused(place.pull_layout(&blobs, &[foreign]), r#"built for ["linux/s390x"]"#);
    let mut windows = config(&[]);
    windows["os"] = json!("windows");
    let windows = blobs.manifest(&windows, Vec::new());
    assert_refused(place.pull_layout(&blobs, &[windows]), "built for [\"windows/");
    (0..3).for_each(|_| index = blobs.index(&[index.clone()]));
    assert_refused(place.pull_layout(&blobs, &[index]), "4 nested indexes");
}

#[test]
fn one_of_several_images_must_be_named() {
    let (place, mut blobs) = (Place::new(), Blobs::default());
    let images = ["one", "two"].map(|name| {
        let mut image = blobs.image(&layer(name));
        image["annotations"] = json!({ "org.opencontainers.image.ref.name": name });
        image
    });
    assert_refused(place.pull_layout(&blobs, &images), r#"choose one of ["one", "two"]"#);
    let named = |name| place.pull(&format!("oci:{}:{name}", place.path("layout")));
    assert_eq!(contents(&named("two").unwrap()), "f=two");
    assert_refused(named("three"), r#"and not "three""#);

    let saved = place.path("saved.tar");
    fs::write(&saved, docker_save(&layer("1"), &["a:latest", "b:2"])).unwrap();
    assert_refused(place.pull(&saved), "several images");
    place.pull(&format!("docker-archive:{saved}:docker.io/library/a")).unwrap();
}

#[test]
fn damage_to_any_blob_is_found() {
    let mut blobs = Blobs::default();
    let image = blobs.image(&layer("1"));
    let index = [blobs.index(&[image])];
    Place::new().pull_layout(&blobs, &index).unwrap();
    for (digest, bytes) in &blobs.0 {
        for at in [0, 5, bytes.len() / 2, bytes.len() - 1] {
            let mut damaged = blobs.clone();
            damaged.0.get_mut(digest).unwrap()[at] ^= 1;
            let result = Place::new().pull_layout(&damaged, &index);
            assert_refused(result, "does not match its digest");
        }
    }
}

#[test]
fn an_image_cannot_take_anothers_id() {
    let (place, mut blobs) = (Place::new(), Blobs::default());
    let impostor = blobs.manifest(&config(&layer("real")), vec![gzip(&layer("fake")[0].0)]);
    assert_refused(place.pull_layout(&blobs, &[impostor]), "unpacked, does not match");
    let hollow = blobs.manifest(&config(&layer("real")), Vec::new());
    assert_refused(place.pull_layout(&blobs, &[hollow]), "different numbers of layers");
    assert_eq!(contents(&place.pull_layers(&layer("real")).unwrap()), "f=real");
}

#[test]
fn what_is_no_image_is_named_as_such() {
    let place = Place::new();
    fs::write(place.path("rootfs.tar"), &layer("1")[0].0).unwrap();
    fs::write(place.path("text"), "hello\n".repeat(200)).unwrap();
    assert_refused(place.pull(&place.path("rootfs.tar")), "neither an OCI layout nor");
    assert_refused(place.pull(&place.path("text")), "as a tar archive");
    assert_refused(place.pull(&place.path("absent")), "cannot read");
    assert_refused(place.pull_layout(&Blobs::default(), &[]), "holds no image");
    fs::write(place.path("layout/index.json"), vec![b' '; 5 << 20]).unwrap();
    assert_refused(place.pull(&place.path("layout")), "4 MiB");
}

#[test]
fn a_file_lives_as_long_as_a_reference_to_it() {
    let place = Place::new();
    let (data, layout, saved) = (place.data(), place.path("layout"), place.path("my app.tar"));
    let missing = awf_image::resolve(&data, &saved).unwrap_err().to_string();
    assert!(missing.ends_with(&format!("run: awf image pull '{saved}'")), "{missing}");

    let old = place.pull_layers(&layer("old")).unwrap();
    place.pull_layers(&[Tar::default().file("..", "")]).unwrap_err();
    assert_eq!(contents(&awf_image::resolve(&data, &layout).unwrap()), "f=old");
    let new = place.pull_layers(&layer("new")).unwrap();
    assert!(!old.path.exists());

    fs::write(&saved, docker_save(&layer("new"), &["app:1"])).unwrap();
    fs::write(&new.path, "damaged").unwrap();
    assert_eq!(place.pull(&saved).unwrap().path, new.path);
    fs::remove_file(&saved).unwrap();
    assert_eq!(awf_image::list(&data).unwrap().len(), 2);
    assert!(awf_image::remove(&data, &layout).unwrap());
    assert!(!awf_image::remove(&data, &layout).unwrap());
    assert_eq!(contents(&awf_image::resolve(&data, &saved).unwrap()), "f=new");
    assert!(awf_image::remove(&data, &saved).unwrap());
    assert!(!new.path.exists());
}
