//! The pulled images. `images/ID/` holds a root file system and its description, where ID is the
//! digest of the image's configuration. `images/names/` says which reference means which ID.

use crate::digest::Digest;
use crate::error::{Context, Error, Result, parse_json};
use crate::reference::Reference;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};

const ROOT: &str = "root.erofs";
const DESCRIPTION: &str = "image.json";

/// A root file system that is ready to boot.
#[derive(Clone, Debug)]
pub struct Image {
    pub path: PathBuf,
    /// The SHA-256 of that file, in hexadecimal.
    pub sha256: String,
    pub filesystem: &'static str,
    /// The image's `Env`.
    pub environment: Vec<(String, String)>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Listing {
    pub reference: String,
    /// The digest of the image's configuration, which Docker calls the image ID.
    pub id: Digest,
    /// The size of the root file system.
    pub bytes: u64,
}

#[derive(Serialize, Deserialize)]
struct Description {
    root: Digest,
    environment: Vec<(String, String)>,
}

/// Finds a pulled image. It reads two small files and never uses the network.
pub fn resolve(data_dir: &Path, reference: &str) -> Result<Image> {
    let store = Store::at(data_dir);
    let name = store.name_file(&Reference::parse(reference)?);
    let image = match read::<Listing>(&name)? {
        Some(listing) => store.image(listing.id)?,
        None => None,
    };
    image.ok_or_else(|| Error::NotPulled(reference.to_owned()))
}

/// The pulled images, in order of reference.
pub fn list(data_dir: &Path) -> Result<Vec<Listing>> {
    Store::at(data_dir).listings()
}

/// Forgets a reference, and deletes its root file system unless another reference shares it.
pub fn remove(data_dir: &Path, reference: &str) -> Result<bool> {
    let store = Store::at(data_dir);
    let name = store.name_file(&Reference::parse(reference)?);
    let _lock = store.lock()?;
    let removed = if_present(fs::remove_file(&name)).to(format_args!("remove {name:?}"))?;
    store.sweep()?;
    Ok(removed.is_some())
}

pub(crate) struct Store {
    dir: PathBuf,
}

impl Store {
    pub fn at(data_dir: &Path) -> Self {
        Self { dir: data_dir.join("images") }
    }

    fn name_file(&self, reference: &Reference) -> PathBuf {
        self.dir.join("names").join(Digest::of(reference.to_string().as_bytes()).hex())
    }

    fn image(&self, id: Digest) -> Result<Option<Image>> {
        let dir = self.dir.join(id.hex());
        let image = read::<Description>(&dir.join(DESCRIPTION))?.map(|description| Image {
            path: dir.join(ROOT),
            sha256: description.root.hex(),
            filesystem: "erofs",
            environment: description.environment,
        });
        Ok(image.filter(|image| image.path.exists()))
    }

    fn listings(&self) -> Result<Vec<Listing>> {
        let mut listings: Vec<Listing> = Vec::new();
        for path in entries(&self.dir.join("names"))? {
            listings.extend(read(&path)?);
        }
        listings.sort_by(|a, b| a.reference.cmp(&b.reference));
        Ok(listings)
    }

    /// Images may be private, so only their owner can enter the store.
    fn create(&self) -> Result<()> {
        let made = DirBuilder::new().recursive(true).mode(0o700).create(self.dir.join("names"));
        made.to(format_args!("create {:?}", self.dir))
    }

    /// Every change to the store is made under this lock.
    pub fn lock(&self) -> Result<File> {
        self.create()?;
        let locked = File::open(&self.dir).and_then(|dir| dir.lock().map(|()| dir));
        locked.to(format_args!("lock {:?}", self.dir))
    }

    /// A file with no name, which even a killed pull cannot leave behind.
    pub fn scratch_file(&self) -> Result<File> {
        self.create()?;
        tempfile::tempfile_in(&self.dir).to(format_args!("create a file in {:?}", self.dir))
    }

    pub fn holds_intact(&self, id: Digest) -> bool {
        self.image(id).ok().flatten().is_some_and(|image| {
            let digest = File::open(&image.path).and_then(Digest::of_reader);
            digest.is_ok_and(|digest| digest.hex() == image.sha256)
        })
    }

    pub fn add(
        &self,
        id: Digest,
        environment: Vec<(String, String)>,
        write_root: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> Result<()> {
        let dir = self.dir.join(id.hex());
        let made = DirBuilder::new().recursive(true).mode(0o755).create(&dir);
        made.to(format_args!("create {dir:?}"))?;
        let path = dir.join(ROOT);
        self.replace(&path, write_root)?;
        let root =
            File::open(&path).and_then(Digest::of_reader).to(format_args!("read {path:?}"))?;
        self.replace_json(&dir.join(DESCRIPTION), &Description { root, environment })
    }

    pub fn name(&self, reference: &Reference, id: Digest) -> Result<Listing> {
        let root = self.dir.join(id.hex()).join(ROOT);
        let bytes = fs::metadata(&root).to(format_args!("read {root:?}"))?.len();
        let listing = Listing { reference: reference.to_string(), id, bytes };
        self.replace_json(&self.name_file(reference), &listing)?;
        self.sweep()?;
        Ok(listing)
    }

    fn replace_json(&self, path: &Path, value: &impl Serialize) -> Result<()> {
        self.replace(path, |file| file.write_all(&serde_json::to_vec(value)?))
    }

    fn replace(&self, path: &Path, write: impl FnOnce(&mut File) -> io::Result<()>) -> Result<()> {
        let replaced = tempfile::NamedTempFile::new_in(&self.dir).and_then(|mut temporary| {
            let file = temporary.as_file_mut();
            write(file)?;
            file.set_permissions(Permissions::from_mode(0o644))?;
            file.sync_all()?;
            Ok(temporary.persist(path).map(drop)?)
        });
        replaced.to(format_args!("write {path:?}"))
    }

    /// Deletes the images that have no name, and what a killed pull was writing.
    fn sweep(&self) -> Result<()> {
        let named: Vec<_> = self.listings()?.iter().map(|listing| listing.id).collect();
        for path in entries(&self.dir)? {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let removed = match Digest::parse(&format!("sha256:{name}")) {
                Some(id) if !named.contains(&id) => fs::remove_dir_all(&path),
                None if name.starts_with(".tmp") => fs::remove_file(&path),
                _ => continue,
            };
            if_present(removed).to(format_args!("remove {path:?}"))?;
        }
        Ok(())
    }
}

pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

fn entries(dir: &Path) -> Result<Vec<PathBuf>> {
    let paths = fs::read_dir(dir).and_then(|entries| entries.map(|e| Ok(e?.path())).collect());
    Ok(if_present(paths).to(format_args!("list {dir:?}"))?.unwrap_or_default())
}

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let bytes = if_present(fs::read(path)).to(format_args!("read {path:?}"))?;
    bytes.map(|bytes| parse_json(&bytes, format_args!("{path:?}"))).transpose()
}
