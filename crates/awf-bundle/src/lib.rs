//! Builds and verifies the guest bundle: kernel, root image and supervisor.
//!
//! The same inputs and the same compilers give the same bytes.
#![forbid(unsafe_code)]

mod download;
mod kernel;
mod manifest;
mod rootfs;
mod tool;
pub mod vmm;

pub use manifest::{Digests, verify};

use awf_sys::Context;
use manifest::Component;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

pub const KERNEL: &str = "vmlinux.bin";
pub const ROOTFS: &str = "rootfs.ext4";
pub const SUPERVISOR: &str = "awf-supervisor";
/// The same file, under the name that Firecracker command lines use.
const FIRECRACKER_SUPERVISOR: &str = "awf-firecracker-supervisor";

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    System(#[from] awf_sys::Error),
    #[error(transparent)]
    Problems(#[from] awf_runtime::Problems),
    #[error("{tool} is needed and is not installed; install {package}")]
    MissingTool { tool: String, package: &'static str },
    #[error("{tool} failed:\n{output}")]
    Tool { tool: String, output: String },
    #[error("{name} SHA-256 mismatch: expected {expected}, got {actual}")]
    Mismatch { name: String, expected: String, actual: String },
    #[error("{0}")]
    Unusable(String),
}

#[derive(Clone, Debug, Default)]
pub struct Inputs {
    /// A Linux 6.1 source archive. The default is Debian's if installed, else the pinned release.
    pub linux: Option<PathBuf>,
    /// VMM programs to include.
    pub programs: Vec<PathBuf>,
    /// Keeps downloads and built kernels.
    pub cache: PathBuf,
}

/// Builds a bundle in `output`, in place of any bundle that is there.
pub fn build(inputs: &Inputs, output: &Path) -> Result<Digests> {
    if !cfg!(target_arch = "x86_64") {
        return Err(Error::Unusable(
            "the bundle is for x86_64 only; supply your own guest kernel".into(),
        ));
    }
    for dir in [output, &inputs.cache] {
        fs::create_dir_all(dir).to(format_args!("create {}", dir.display()))?;
    }
    // The quick step comes first, so that a missing tool is reported before the long one.
    tracing::info!("Building the root image");
    let mut components = place(output, ROOTFS, 0o644, rootfs::build)?;
    let (kernel, linux) = kernel::build(inputs)?;
    components.push(linux);
    install(&kernel, output, KERNEL, 0o644)?;
    for name in [SUPERVISOR, FIRECRACKER_SUPERVISOR] {
        let write =
            |path: &Path| Ok(fs::write(path, awf_runtime::SUPERVISOR).to("write the supervisor")?);
        place(output, name, 0o755, write)?;
    }
    components.push(Component::of_file(
        "awf-supervisor",
        env!("CARGO_PKG_VERSION"),
        env!("CARGO_PKG_LICENSE"),
        &output.join(SUPERVISOR),
    )?);
    let mut files = vec![KERNEL, ROOTFS, SUPERVISOR, FIRECRACKER_SUPERVISOR];
    for program in &inputs.programs {
        let known = vmm::identify(program)?;
        install(program, output, known.name, 0o755)?;
        components.push(Component::of_file(known.name, known.version, known.licence, program)?);
        files.push(known.name);
    }
    manifest::write(output, &files, &components)
}

/// Copies `source` to `name` in `dir`.
pub fn install(source: &Path, dir: &Path, name: &str, mode: u32) -> Result<()> {
    let copy = |path: &Path| {
        Ok(fs::copy(source, path).map(drop).to(format_args!("copy {}", source.display()))?)
    };
    place(dir, name, mode, copy)
}

/// Has `write` make a file that gets its name only when it is whole. Runs that have the old file
/// open keep it.
fn place<T>(
    dir: &Path,
    name: &str,
    mode: u32,
    write: impl FnOnce(&Path) -> Result<T>,
) -> Result<T> {
    let action = format!("write {}", dir.join(name).display());
    let draft = tempfile::NamedTempFile::new_in(dir).to(&action)?.into_temp_path();
    let value = write(&draft)?;
    fs::set_permissions(&draft, Permissions::from_mode(mode)).to(&action)?;
    draft.persist(dir.join(name)).to(&action)?;
    Ok(value)
}

pub fn digest(path: &Path) -> Result<String> {
    let digest = fs::File::open(path).and_then(awf_runtime::artifact::sha256);
    Ok(digest.to(format_args!("read {}", path.display()))?)
}
