//! `awf bundle`: builds or verifies a guest bundle without installing it.

use crate::host::Host;
use crate::options::container::RuntimeName;
use anyhow::Result;
use awf_bundle::Inputs;
use awf_bundle::vmm::{CLOUD_HYPERVISOR, FIRECRACKER, JAILER, Program};
use std::path::PathBuf;

#[derive(Debug, clap::Subcommand)]
pub enum Bundle {
    /// Build the guest kernel, root image and supervisor, with their digests and bill of materials
    Build {
        output: PathBuf,
        /// Include this runtime's VMM
        #[arg(long, value_name = "RUNTIME")]
        with: Vec<RuntimeName>,
        #[command(flatten)]
        sources: Sources,
    },
    /// Check a bundle's files against its digests, manifest and bill of materials
    Verify { directory: PathBuf },
}

#[derive(Debug, clap::Args)]
pub struct Sources {
    /// A Linux 6.1 source archive [default: Debian's linux-source-6.1, or the pinned release]
    #[arg(long, value_name = "FILE")]
    pub linux: Option<PathBuf>,

    /// Take the VMM from here [default: its pinned official release]
    #[arg(long, value_name = "DIR")]
    pub vmm_dir: Option<PathBuf>,
}

pub fn programs(runtime: RuntimeName) -> &'static [Program] {
    match runtime {
        RuntimeName::Firecracker => &[FIRECRACKER, JAILER],
        RuntimeName::CloudHypervisor => &[CLOUD_HYPERVISOR],
        _ => &[],
    }
}

impl Bundle {
    pub fn run(self, host: &Host) -> Result<u8> {
        host.caller.give_up_root()?;
        match self {
            Self::Build { output, with, sources } => {
                let programs = with.into_iter().flat_map(programs);
                let obtain =
                    |program: &Program| program.obtain(sources.vmm_dir.as_deref(), &host.cache_dir);
                let programs = programs.map(obtain).collect::<Result<_, _>>()?;
                let inputs =
                    Inputs { linux: sources.linux, programs, cache: host.cache_dir.clone() };
                crate::progress::show("Building", || awf_bundle::build(&inputs, &output))?;
                tracing::info!("The bundle is in {}", output.display());
            }
            Self::Verify { directory } => {
                tracing::info!("All {} files are intact", awf_bundle::verify(&directory)?.len());
            }
        }
        Ok(0)
    }
}
