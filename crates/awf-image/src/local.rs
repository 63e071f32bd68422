//! Images on this host: OCI layouts, as directories or archives, and `docker save` archives.

use crate::digest::Digest;
use crate::error::{Context, Error, Result, parse_json};
use crate::manifest::{Blob, Descriptor, Document, Manifest, Source, choose, read_document};
use crate::store::{Store, if_present};
use crate::unpack::{Unpacked, decompress};
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

pub(crate) enum Local {
    Directory(PathBuf),
    /// An archive is as hostile as a layer, and is read in the same way.
    Archive(Unpacked),
}

#[derive(serde::Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    repo_tags: Option<Vec<String>>,
    layers: Vec<String>,
}

impl Local {
    pub fn open(path: &Path, store: &Store) -> Result<Self> {
        if path.is_dir() {
            return Ok(Self::Directory(path.into()));
        }
        let stream = File::open(path).and_then(decompress).to(format_args!("read {path:?}"))?;
        let mut archive = Unpacked::new(store.scratch_file()?);
        archive.apply(stream, &format!("{path:?} as a tar archive, plain, gzip or zstd"))?;
        Ok(Self::Archive(archive))
    }

    pub fn manifest(&mut self, name: Option<&str>) -> Result<Manifest> {
        if let Some(mut index) = self.json::<Document>("index.json")? {
            let is_ambiguous = |entries: &[Descriptor]| {
                let mut ours = entries.iter().filter(|entry| entry.runs_here());
                ours.next().is_some_and(|first| ours.any(|other| other.digest != first.digest))
            };
            choose(index.manifests.get_or_insert_default(), name, Descriptor::names, is_ambiguous)?;
            return index.follow(self);
        }
        // These paths are the archive's own words, so they are never looked up in a directory.
        let saved = if let Self::Archive(_) = self { self.json("manifest.json")? } else { None };
        let mut images: Vec<Saved> = saved.ok_or_else(|| {
            Error::Unusable("it is neither an OCI layout nor an archive from docker save".into())
        })?;
        choose(&mut images, name, Saved::names, |images| images.len() > 1)?;
        images.swap_remove(0).manifest()
    }

    fn json<T: serde::de::DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.member(name)?.map(|file| parse_json(&read_document(file, name)?, name)).transpose()
    }

    fn member(&mut self, name: &str) -> Result<Option<Box<dyn Read + '_>>> {
        Ok(match self {
            Self::Directory(dir) => {
                let path = dir.join(name);
                // Opening a pipe would wait for ever.
                let open =
                    |found: fs::Metadata| found.is_file().then(|| File::open(&path)).transpose();
                let file = if_present(fs::metadata(&path).and_then(open));
                file.to(format_args!("read {path:?}"))?.flatten().map(|file| Box::new(file) as _)
            }
            Self::Archive(archive) => match archive.tree.file(name.as_bytes())? {
                Some(extent) => Some(Box::new(archive.read(extent).to("read the archive")?)),
                None => None,
            },
        })
    }
}

impl Source for Local {
    fn open(&mut self, blob: &Blob) -> Result<Box<dyn Read + '_>> {
        let name = match blob {
            Blob::Member { path, .. } => path.clone(),
            Blob::Manifest(digest) | Blob::Content { digest, .. } => {
                format!("blobs/sha256/{}", digest.hex())
            }
        };
        self.member(&name)?.ok_or_else(|| Error::Unusable(format!("it lacks the file {name:?}")))
    }
}

impl Saved {
    fn names(&self) -> Vec<&str> {
        self.repo_tags.iter().flatten().map(String::as_str).collect()
    }

    fn manifest(self) -> Result<Manifest> {
        let hex =
            self.config.trim_end_matches(".json").rsplit(['/', ':']).next().unwrap_or_default();
        let Some(id) = Digest::parse(&format!("sha256:{hex}")) else {
            return Err(Error::Unusable("its configuration is not named by its digest".into()));
        };
        Ok(Manifest {
            id,
            config: Blob::Member { path: self.config, digest: Some(id) },
            layers: self
                .layers
                .into_iter()
                .map(|path| Blob::Member { path, digest: None })
                .collect(),
        })
    }
}
