//! The VMMs' pinned official releases.

use crate::download::Pinned;
use crate::{Error, Result, place, tool};
use awf_runtime::vm::{CLOUD_HYPERVISOR_VERSION, FIRECRACKER_VERSION};
use awf_sys::Context;
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const FIRECRACKER_RELEASE: Pinned = Pinned {
    url: "https://github.com/firecracker-microvm/firecracker/releases/download/v1.16.1/firecracker-v1.16.1-x86_64.tgz",
    sha256: "382a02a869e4d6d5cb14c40577f9545e8458021ea8b0b2d3fc10ec14d9c242e6",
};

const CLOUD_HYPERVISOR_RELEASE: Pinned = Pinned {
    url: "https://github.com/cloud-hypervisor/cloud-hypervisor/releases/download/v53.0/cloud-hypervisor-static",
    sha256: "448af3d4e59b22c2987f7df94c213ad40fb53a10d437e42b5ee6c4fce7c29ecc",
};

pub struct Program {
    pub name: &'static str,
    pub(crate) version: &'static str,
    pub(crate) licence: &'static str,
}

pub const FIRECRACKER: Program =
    Program { name: "firecracker", version: FIRECRACKER_VERSION, licence: "Apache-2.0" };
pub const JAILER: Program = Program { name: "jailer", ..FIRECRACKER };
pub const CLOUD_HYPERVISOR: Program = Program {
    name: "cloud-hypervisor",
    version: CLOUD_HYPERVISOR_VERSION,
    licence: "Apache-2.0 AND BSD-3-Clause",
};

pub(crate) fn identify(path: &Path) -> Result<Program> {
    let mut known = [FIRECRACKER, JAILER, CLOUD_HYPERVISOR].into_iter();
    known.find(|program| path.ends_with(program.name)).ok_or_else(|| {
        Error::Unusable(format!(
            "{} is not named firecracker, jailer or cloud-hypervisor",
            path.display()
        ))
    })
}

impl Program {
    /// The program in `local` or, without that, from its official release.
    pub fn obtain(&self, local: Option<&Path>, cache: &Path) -> Result<PathBuf> {
        let name = self.name;
        if let Some(dir) = local {
            let missing = || Error::Unusable(format!("{} holds no {name}", dir.display()));
            return Some(dir.join(name)).filter(|path| path.is_file()).ok_or_else(missing);
        }
        if !cfg!(target_arch = "x86_64") {
            return Err(Error::Unusable(format!(
                "only x86_64 releases are pinned; give {name} by --vmm-dir"
            )));
        }
        fs::create_dir_all(cache).to(format_args!("create {}", cache.display()))?;
        if name == CLOUD_HYPERVISOR.name {
            crate::install(&CLOUD_HYPERVISOR_RELEASE.fetch(cache)?, cache, name, 0o755)?;
        } else {
            let archive = FIRECRACKER_RELEASE.fetch(cache)?;
            let member = format!("release-v{0}-x86_64/{name}-v{0}-x86_64", self.version);
            place(cache, name, 0o755, |draft| {
                let output = File::create(draft).to(format_args!("unpack {name}"))?;
                tool::run(
                    tool::command("tar", "tar")?
                        .arg("-xOzf")
                        .arg(archive)
                        .arg(member)
                        .stdout(output),
                )
            })?;
        }
        Ok(cache.join(name))
    }
}
