//! An image's documents, and the way from an index to the one image that is meant.

use crate::digest::Digest;
use crate::error::{Context, Error, Result, parse_json};
use crate::limits::{BYTES, DOCUMENT, INDEXES, LAYERS};
use crate::reference::Remote;
use serde::Deserialize;
use std::collections::BTreeMap;
use std::io::Read;

/// A registry, a layout directory or an archive.
pub(crate) trait Source {
    /// Opens content that is not yet verified.
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>>;

    fn document(&mut self, blob: &Blob, what: &str) -> Result<Vec<u8>> {
        let bytes = read_document(self.open(blob)?, what)?;
        blob.digest().map_or(Ok(()), |wanted| Digest::of(&bytes).expect(wanted, what))?;
        Ok(bytes)
    }
}

pub(crate) enum Blob {
    Manifest(Digest),
    Content {
        digest: Digest,
        size: u64,
    },
    /// A file of a `docker save` archive. A layer there has only its unpacked digest.
    Member {
        path: String,
        digest: Option<Digest>,
    },
}

impl Blob {
    pub fn digest(&self) -> Option<Digest> {
        match self {
            Self::Manifest(digest) | Self::Content { digest, .. } => Some(*digest),
            Self::Member { digest, .. } => *digest,
        }
    }

    /// How far to read.
    pub fn size(&self) -> u64 {
        if let Self::Content { size, .. } = self { *size } else { BYTES.most }
    }
}

pub(crate) struct Manifest {
    /// The digest of the configuration, which in turn holds the digest of each unpacked layer.
    pub id: Digest,
    pub config: Blob,
    pub layers: Vec<Blob>,
}

pub(crate) fn read_document(reader: impl Read, what: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(DOCUMENT.most + 1).read_to_end(&mut bytes).to(format_args!("read {what}"))?;
    DOCUMENT.check(bytes.len()).map(|()| bytes)
}

/// An index or a manifest, in OCI's form or Docker's.
#[derive(Deserialize)]
pub(crate) struct Document {
    pub manifests: Option<Vec<Descriptor>>,
    config: Option<Descriptor>,
    layers: Option<Vec<Descriptor>>,
}

#[derive(Deserialize)]
pub(crate) struct Descriptor {
    pub digest: Digest,
    size: u64,
    platform: Option<Platform>,
    annotations: Option<BTreeMap<String, String>>,
}

impl Descriptor {
    pub fn names(&self) -> Vec<&str> {
        let keys = ["io.containerd.image.name", "org.opencontainers.image.ref.name"];
        keys.iter().filter_map(|key| Some(self.annotations.as_ref()?.get(*key)?.as_str())).collect()
    }

    pub fn runs_here(&self) -> bool {
        self.platform.as_ref().is_none_or(Platform::is_ours)
    }

    fn blob(&self) -> Blob {
        Blob::Content { digest: self.digest, size: self.size }
    }
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

const ARCHITECTURE: &str = if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" };

impl Platform {
    fn is_ours(&self) -> bool {
        self.os == "linux" && self.architecture == ARCHITECTURE
    }
}

fn wrong_platform<'a>(offered: impl Iterator<Item = &'a Platform>) -> Error {
    let offered: Vec<_> =
        offered.take(20).map(|p| format!("{}/{}", p.os, p.architecture)).collect();
    Error::Unusable(format!(
        "it is built for {offered:?}, and this host needs linux/{ARCHITECTURE}"
    ))
}

impl Document {
    /// Follows indexes down to the manifest for this host.
    pub fn follow(mut self, source: &mut dyn Source) -> Result<Manifest> {
        let mut depth = 0;
        while let Some(entries) = self.manifests {
            INDEXES.charge(&mut depth, 1)?;
            // The lowest variant runs on every processor of its architecture.
            let rank = |entry: &&Descriptor| {
                let platform = entry.platform.as_ref();
                (platform.is_none(), platform.and_then(|platform| platform.variant.clone()))
            };
            let Some(entry) = entries.iter().filter(|e| e.runs_here()).min_by_key(rank) else {
                return Err(wrong_platform(entries.iter().flat_map(|entry| &entry.platform)));
            };
            let bytes = source.document(&Blob::Manifest(entry.digest), "the manifest")?;
            self = parse_json(&bytes, "the manifest")?;
        }
        let (Some(config), Some(layers)) = (self.config, self.layers) else {
            return Err(Error::Unusable(
                "its manifest is neither OCI's nor Docker's schema 2".into(),
            ));
        };
        BYTES.check(layers.iter().map(|layer| u128::from(layer.size)).sum::<u128>())?;
        let layers = layers.iter().map(Descriptor::blob).collect();
        Ok(Manifest { id: config.digest, config: config.blob(), layers })
    }
}

/// Keeps the candidates that are called `wanted`. With no name given, there must be no choice.
pub(crate) fn choose<T>(
    candidates: &mut Vec<T>,
    wanted: Option<&str>,
    names: impl Fn(&T) -> Vec<&str>,
    is_ambiguous: impl Fn(&[T]) -> bool,
) -> Result<()> {
    let all = format!("{:?}", candidates.iter().flat_map(&names).take(20).collect::<Vec<_>>());
    if let Some(wanted) = wanted {
        let full = Remote::parse(wanted).ok();
        let is_wanted =
            |name: &&str| *name == wanted || full.is_some() && Remote::parse(name).ok() == full;
        candidates.retain(|candidate| names(candidate).iter().any(is_wanted));
    }
    let problem = match wanted {
        Some(wanted) if candidates.is_empty() => format!("it holds {all}, and not {wanted:?}"),
        None if candidates.is_empty() => "it holds no image".to_owned(),
        _ if is_ambiguous(candidates) => {
            format!("it holds several images; choose one of {all} with oci:PATH:NAME")
        }
        _ => return Ok(()),
    };
    Err(Error::Unusable(problem))
}

#[derive(Deserialize)]
pub(crate) struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct Process {
    #[serde(rename = "Env")]
    env: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Vec<Digest>,
}

impl Config {
    pub fn fetch(manifest: &Manifest, source: &mut dyn Source) -> Result<Self> {
        LAYERS.check(manifest.layers.len())?;
        let what = "the image's configuration";
        let config: Self = parse_json(&source.document(&manifest.config, what)?, what)?;
        if !config.platform.is_ours() {
            return Err(wrong_platform([&config.platform].into_iter()));
        }
        if config.rootfs.diff_ids.len() != manifest.layers.len() {
            let why = "its manifest and its configuration count different numbers of layers";
            return Err(Error::Unusable(why.into()));
        }
        Ok(config)
    }

    pub fn unpacked_digests(&self) -> &[Digest] {
        &self.rootfs.diff_ids
    }

    /// Leaves out what no process could be given.
    pub fn environment(&self) -> Vec<(String, String)> {
        let lines = self.config.iter().flat_map(|process| &process.env).flatten();
        let pairs =
            lines.filter(|line| !line.contains('\0')).filter_map(|line| line.split_once('='));
        pairs.filter(|(name, _)| !name.is_empty()).map(|(a, b)| (a.into(), b.into())).collect()
    }
}
