//! From a reference to a root file system in the store.

use crate::digest::{Digest, Hashing};
use crate::error::{Context, Error, Result};
use crate::local::Local;
use crate::manifest::{Blob, Config, Manifest, Source};
use crate::reference::Reference;
use crate::registry::{Access, Registry};
use crate::store::{Listing, Store};
use crate::unpack::{Unpacked, decompress};
use std::io::Read;
use std::path::Path;

/// Makes `reference` ready for [`crate::resolve`]. If this fails, the store is as it was.
pub fn pull(data_dir: &Path, reference: &str, access: &Access) -> Result<Listing> {
    let (store, reference) = (Store::at(data_dir), Reference::parse(reference)?);
    match &reference {
        Reference::Remote(remote) => {
            let mut registry = Registry::new(remote, access)?;
            install(&store, &reference, &registry.manifest()?, &mut registry)
        }
        Reference::Local { path, name } => {
            let mut local = Local::open(path, &store)?;
            install(&store, &reference, &local.manifest(name.as_deref())?, &mut local)
        }
    }
}

fn install(
    store: &Store,
    reference: &Reference,
    manifest: &Manifest,
    source: &mut dyn Source,
) -> Result<Listing> {
    let config = Config::fetch(manifest, source)?;
    let lock = store.lock()?;
    if store.holds_intact(manifest.id) {
        return store.name(reference, manifest.id);
    }
    drop(lock);
    let mut unpacked = Unpacked::new(store.scratch_file()?);
    for (index, (blob, digest)) in manifest.layers.iter().zip(config.unpacked_digests()).enumerate()
    {
        let what = format!("layer {} of {}", index + 1, manifest.layers.len());
        tracing::info!("Reading {what}");
        apply_layer(&mut unpacked, source, blob, *digest, &what)?;
    }
    let _lock = store.lock()?;
    store.add(manifest.id, config.environment(), |file| crate::erofs::write(&unpacked, file))?;
    store.name(reference, manifest.id)
}

/// The store's key covers only the unpacked digest. Without that check, one image could plant its
/// files under another's ID.
fn apply_layer(
    unpacked: &mut Unpacked,
    source: &mut dyn Source,
    blob: &Blob,
    unpacked_digest: Digest,
    what: &str,
) -> Result<()> {
    let mut packed = Hashing::new(source.open(blob)?.take(blob.size()));
    let applied = decompress(&mut packed).to(format_args!("read {what}")).and_then(|stream| {
        let mut stream = Hashing::new(stream);
        unpacked.apply(&mut stream, what)?;
        stream.finish(unpacked_digest, &format!("{what}, unpacked,"))
    });
    let is_undecodable = |source: &std::io::Error| {
        use std::io::ErrorKind::{InvalidData, InvalidInput, Other};
        matches!(source.kind(), InvalidData | InvalidInput | Other)
    };
    match (blob.digest(), &applied) {
        (Some(wanted), Ok(())) => packed.finish(wanted, what),
        // Damage usually shows first as a decoding error, and the digest names the real cause.
        (Some(wanted), Err(Error::Io { source, .. })) if is_undecodable(source) => {
            packed.finish(wanted, what).and(applied)
        }
        _ => applied,
    }
}
