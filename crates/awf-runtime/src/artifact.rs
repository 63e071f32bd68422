//! Files that the operator supplies: checked for trust and digest, then used only as checked.

use crate::host::{Check, run_tool, tool_command};
use awf_sys::caller::Caller;
use awf_sys::fs::{Stamp, fd_path};
use awf_sys::view::{Bind, Source};
use awf_sys::{Context, chain};
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

/// The permissions that an artifact's user needs.
pub const READ: u32 = 4;
pub const EXECUTE: u32 = 5;

/// An artifact as the settings give it.
#[derive(Clone, Debug, Default)]
pub struct Declared {
    /// What messages call it, such as "Firecracker guest kernel".
    pub name: String,
    pub path: Option<PathBuf>,
    pub path_flag: String,
    pub sha256: Option<String>,
    pub sha256_flag: String,
}

#[derive(Debug)]
pub struct Verified {
    name: String,
    path: PathBuf,
    file: File,
    stamp: Stamp,
    sha256: String,
}

/// Checks artifacts, and remembers the digests of those that have not changed since.
pub struct Verifier<'a> {
    pub caller: &'a Caller,
    pub memory: PathBuf,
}

impl Verifier<'_> {
    pub fn verify(&self, declared: &Declared, mode: u32) -> Check<Verified> {
        self.verify_by(declared, mode, |file| sha256(file))
    }

    /// A program that must also report `pin` as its version. That is asked once for each digest.
    pub fn verify_program(&self, declared: &Declared, product: &str, pin: &str) -> Check<Verified> {
        let program = self.verify(declared, EXECUTE)?;
        let memo = self.memory.join(format!("{}-v{pin}", program.sha256));
        if !memo.exists() {
            program.check_version(product, pin)?;
            // Without the memo, the next run only takes longer.
            let _ = File::create(memo);
        }
        Ok(program)
    }

    pub(crate) fn verify_by(
        &self,
        declared: &Declared,
        mode: u32,
        sha256: fn(&File) -> io::Result<String>,
    ) -> Check<Verified> {
        let Declared { name, path_flag, sha256_flag, .. } = declared;
        let missing = |flag: &str| format!("{flag} is required; `awf setup` records it for you");
        let (path, expected) = match (&declared.path, &declared.sha256) {
            (Some(path), Some(sha256)) => (path, sha256.to_ascii_lowercase()),
            (Some(_), None) => return Err(missing(sha256_flag)),
            (None, Some(_)) => return Err(missing(path_flag)),
            (None, None) => return Err(missing(&format!("{path_flag} with {sha256_flag}"))),
        };
        if expected.len() != 64 || hex::decode(&expected).is_err() {
            return Err(format!("{sha256_flag} must be 64 hexadecimal digits"));
        }
        let (file, metadata) = open_trusted(name, path, self.caller)?;
        // The VMM is the file's owner only if the caller is and the caller is not root.
        let own = metadata.uid() == self.caller.ids.uid && self.caller.ids.uid != 0;
        if (metadata.mode() >> if own { 6 } else { 0 }) & mode != mode {
            let (needs, chmod) =
                if mode & 1 == 0 { ("readable", "a+r") } else { ("executable", "a+rx") };
            return Err(format!("{name} must be {needs}; run chmod {chmod} {}", path.display()));
        }
        let stamp = Stamp::of(&metadata);
        let memo = self.memory.join(&expected);
        let encoded = postcard::to_stdvec(&stamp).map_err(|error| error.to_string())?;
        if !fs::read(&memo).is_ok_and(|remembered| remembered == encoded) {
            let actual = sha256(&file).map_err(|error| format!("cannot read {name}: {error}"))?;
            if actual != expected {
                return Err(format!("{name} SHA-256 mismatch: expected {expected}, got {actual}"));
            }
            if is_settled(&metadata) {
                // Without the memo, the next run only takes longer.
                let _ = fs::create_dir_all(&self.memory).and_then(|()| fs::write(memo, encoded));
            }
        }
        Ok(Verified { name: name.clone(), path: path.clone(), file, stamp, sha256: expected })
    }
}

/// A file could change again within the clock tick of its last change, and keep its stamp.
fn is_settled(metadata: &Metadata) -> bool {
    let changed = SystemTime::UNIX_EPOCH + Duration::from_secs(metadata.ctime().unsigned_abs());
    changed.elapsed().is_ok_and(|age| age > Duration::from_secs(2))
}

pub fn sha256(mut reader: impl Read) -> io::Result<String> {
    let mut digest = aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256);
    let mut buffer = vec![0; 256 << 10];
    while let count @ 1.. = reader.read(&mut buffer)? {
        digest.update(&buffer[..count]);
    }
    Ok(hex::encode(digest.finish()))
}

/// A digest of a file's length and of its pages that are not all zero.
pub(crate) fn sparse_sha256(file: &File) -> io::Result<String> {
    let mut digest = aws_lc_rs::digest::Context::new(&aws_lc_rs::digest::SHA256);
    digest.update(&file.metadata()?.len().to_le_bytes());
    awf_sys::fs::for_each_filled_page(file, |offset, page| {
        digest.update(&offset.to_le_bytes());
        digest.update(page);
    })?;
    Ok(hex::encode(digest.finish()))
}

/// Opens a file that only root and the caller can change or replace.
pub(crate) fn open_trusted(name: &str, path: &Path, caller: &Caller) -> Check<(File, Metadata)> {
    let shown = path.display();
    if !path.is_absolute() {
        return Err(format!("{name} must be given by an absolute path, not {shown}"));
    }
    let unreadable = |error: io::Error| format!("cannot open {name} at {shown}: {error}");
    if !fs::symlink_metadata(path).map_err(unreadable)?.is_file() {
        return Err(format!("{name} must be a regular file and not a symbolic link: {shown}"));
    }
    let file = File::open(path).map_err(unreadable)?;
    let metadata = file.metadata().map_err(unreadable)?;
    for part in path.canonicalize().map_err(unreadable)?.ancestors() {
        let found = fs::metadata(part).map_err(unreadable)?;
        let (what, part) =
            (if found.is_dir() { "lie in directories" } else { "be" }, part.display());
        if ![0, caller.ids.uid].contains(&found.uid()) {
            let owner = found.uid();
            return Err(format!(
                "{name} must {what} owned by root or you; uid {owner} owns {part}"
            ));
        }
        let is_sticky = found.is_dir() && found.mode() & 0o1000 != 0;
        if found.mode() & 0o022 != 0 && !is_sticky {
            return Err(format!(
                "{name} must not {what} group- or world-writable; run chmod go-w {part}"
            ));
        }
    }
    Ok((file, metadata))
}

impl Verified {
    pub fn sha256(&self) -> &str {
        &self.sha256
    }

    /// The file as part of a view, which refuses it if it has changed since the check.
    pub(crate) fn source(&self) -> Source {
        Source::Bind(Bind { stamp: Some(self.stamp), ..Bind::read_only(&self.path) })
    }

    pub(crate) fn contents(&self) -> awf_sys::Result<Vec<u8>> {
        let read = || {
            let mut bytes =
                vec![0; self.file.metadata()?.len().try_into().map_err(io::Error::other)?];
            self.file.read_exact_at(&mut bytes, 0)?;
            let unchanged = Stamp::of(&self.file.metadata()?) == self.stamp;
            unchanged.then_some(bytes).ok_or(io::Error::other("it changed after it was verified"))
        };
        read().to(format_args!("read {}", self.name))
    }

    /// Runs the checked file with `--version`, and wants `pin` or `pin.0`.
    fn check_version(&self, product: &str, pin: &str) -> Check {
        let printed = run_tool(tool_command(&fd_path(&self.file)).arg("--version"))
            .map_err(|error| format!("{} gave no version: {}", self.name, chain(&error)))?;
        let is_version = |word: &&str| word.starts_with(|c: char| c.is_ascii_digit());
        let words = printed.lines().take(1).flat_map(str::split_whitespace);
        match words.filter_map(|word| word.strip_prefix('v')).find(is_version) {
            Some(found) if found == pin || found.strip_suffix(".0") == Some(pin) => Ok(()),
            Some(found) => Err(format!("{product} is pinned to v{pin}; found v{found}")),
            None => Err(format!("{product} is pinned to v{pin}; {} gave no version", self.name)),
        }
    }
}
