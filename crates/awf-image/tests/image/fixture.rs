//! Builds layers and images. The end-to-end suites use this file too.
#![allow(dead_code, reason = "each suite uses a part")]

use awf_image::Digest;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::path::Path;
use tar::{EntryType, Header};

pub const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
pub const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };
pub const MTIME: u64 = 1_700_000_000;

/// A tar stream, written with no check of what is in it.
#[derive(Clone, Default)]
pub struct Tar(pub Vec<u8>);

impl Tar {
    pub fn entry(
        mut self,
        kind: EntryType,
        path: &str,
        mode: u32,
        link: &str,
        data: &[u8],
    ) -> Self {
        let mut header = Header::new_gnu();
        for (text, long) in [(path, EntryType::GNULongName), (link, EntryType::GNULongLink)] {
            let old = header.as_old_mut();
            let field = if long.is_gnu_longname() { &mut old.name } else { &mut old.linkname };
            match field.get_mut(..text.len()).filter(|_| !text.contains('\0')) {
                Some(field) => field.copy_from_slice(text.as_bytes()),
                None => self = self.entry(long, "long", 0, "", text.as_bytes()),
            }
        }
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(1234);
        header.set_gid(1234);
        header.set_mtime(MTIME);
        header.set_size(data.len() as u64);
        header.set_cksum();
        self.0.extend([header.as_bytes(), data].concat());
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    pub fn file(self, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.file_with(0o644, path, data)
    }

    pub fn file_with(self, mode: u32, path: &str, data: impl AsRef<[u8]>) -> Self {
        self.entry(EntryType::Regular, path, mode, "", data.as_ref())
    }

    pub fn dir(self, path: &str, mode: u32) -> Self {
        self.entry(EntryType::Directory, path, mode, "", b"")
    }

    pub fn symlink(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, path, 0o777, target, b"")
    }

    pub fn hard_link(self, path: &str, target: &str) -> Self {
        self.entry(EntryType::Link, path, 0o644, target, b"")
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn config(layers: &[Tar]) -> Value {
    let digests: Vec<_> = layers.iter().map(|layer| Digest::of(&layer.0)).collect();
    json!({
        "os": "linux",
        "architecture": ARCHITECTURE,
        "config": { "Env": ["PATH=/opt/tools:/usr/bin:/bin", "FROM_IMAGE=a=b", "broken", "=x", "N=\0"] },
        "rootfs": { "type": "layers", "diff_ids": digests },
    })
}

pub fn digest(descriptor: &Value) -> &str {
    descriptor["digest"].as_str().unwrap()
}

/// Content by digest. Each method that adds some returns its descriptor.
#[derive(Clone, Default)]
pub struct Blobs(pub BTreeMap<String, Vec<u8>>);

impl Blobs {
    pub fn add(&mut self, media_type: &str, bytes: impl Into<Vec<u8>>) -> Value {
        let bytes = bytes.into();
        let (digest, size) = (Digest::of(&bytes).to_string(), bytes.len());
        self.0.insert(digest.clone(), bytes);
        json!({ "mediaType": media_type, "digest": digest, "size": size })
    }

    pub fn image(&mut self, layers: &[Tar]) -> Value {
        self.manifest(&config(layers), layers.iter().map(|layer| gzip(&layer.0)).collect())
    }

    pub fn manifest(&mut self, config: &Value, packed: Vec<Vec<u8>>) -> Value {
        let layer = |bytes| self.add("application/vnd.oci.image.layer.v1.tar+gzip", bytes);
        let layers: Vec<_> = packed.into_iter().map(layer).collect();
        let config = self.add("application/vnd.oci.image.config.v1+json", config.to_string());
        let manifest = json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers });
        self.add(MANIFEST, manifest.to_string())
    }

    pub fn index(&mut self, entries: &[Value]) -> Value {
        self.add("application/vnd.oci.image.index.v1+json", index(entries))
    }

    fn layout(&self, entries: &[Value]) -> Vec<(String, Vec<u8>)> {
        let path = |digest: &str| format!("blobs/{}", digest.replace(':', "/"));
        let blobs = self.0.iter().map(|(digest, bytes)| (path(digest), bytes.clone()));
        blobs.chain([("index.json".into(), index(entries).into())]).collect()
    }

    pub fn write_layout(&self, dir: &Path, entries: &[Value]) {
        fs::create_dir_all(dir.join("blobs/sha256")).unwrap();
        for (path, bytes) in self.layout(entries) {
            fs::write(dir.join(path), bytes).unwrap();
        }
    }

    pub fn archive(&self, entries: &[Value]) -> Vec<u8> {
        self.layout(entries)
            .iter()
            .fold(Tar::default(), |tar, (path, bytes)| tar.file(path, bytes))
            .0
    }
}

fn index(entries: &[Value]) -> String {
    json!({ "schemaVersion": 2, "manifests": entries }).to_string()
}

pub fn for_platform(mut descriptor: Value, architecture: &str, variant: Option<&str>) -> Value {
    descriptor["platform"] =
        json!({ "os": "linux", "architecture": architecture, "variant": variant });
    descriptor
}
