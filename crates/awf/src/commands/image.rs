//! `awf image`: prepares OCI images for `--image`.

use super::workspace::print;
use crate::host::Host;
use crate::log::printable;
use anyhow::{Context, Result, ensure};
use awf_image::{Access, Listing};
use awf_workspace::Size;
use std::path::PathBuf;
use tracing::info;

#[derive(Debug, clap::Subcommand)]
pub enum Image {
    /// Fetch an image and make a root file system of it
    Pull {
        /// [REGISTRY/]NAME[:TAG|@DIGEST], or the path of an OCI layout or an archive
        #[arg(value_name = "REF")]
        reference: String,
    },
    /// List the pulled images
    #[command(alias = "ls")]
    List,
    /// Delete a pulled image
    #[command(alias = "rm")]
    Remove {
        #[arg(value_name = "REF")]
        reference: String,
    },
}

impl Image {
    pub fn run(self, host: &Host) -> Result<u8> {
        host.caller.give_up_root()?;
        match self {
            Self::Pull { reference } => {
                let access = access(host)?;
                let pull = || awf_image::pull(&host.data_dir, &reference, &access);
                let pulled = crate::progress::show("Pulling", pull);
                let pulled = pulled.with_context(|| format!("cannot pull {reference:?}"))?;
                info!("{} is ready for --image ({})", pulled.reference, Size(pulled.bytes));
            }
            Self::List => print(|out| {
                writeln!(out, "{:12}  {:>10}  REFERENCE", "ID", "SIZE")?;
                for Listing { reference, id, bytes } in awf_image::list(&host.data_dir)? {
                    let size = Size(bytes).to_string();
                    writeln!(out, "{:.12}  {size:>10}  {}", id.hex(), printable(&reference))?;
                }
                Ok(())
            })?,
            Self::Remove { reference } => ensure!(
                awf_image::remove(&host.data_dir, &reference)?,
                "no pulled image is called {reference:?}; `awf image list` shows their names"
            ),
        }
        Ok(0)
    }
}

fn access(host: &Host) -> Result<Access> {
    let first = |names: &[&str]| {
        names.iter().find_map(|name| host.variable(name)).map(|text| text.to_string_lossy().into())
    };
    let docker = host.variable("DOCKER_CONFIG").map(PathBuf::from);
    Ok(Access {
        roots: awf_gateway::trusted_roots(host.variable("SSL_CERT_FILE").map(PathBuf::from))?,
        proxy: first(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
        no_proxy: first(&["no_proxy", "NO_PROXY"]).unwrap_or_default(),
        docker_config: docker
            .unwrap_or_else(|| host.caller.home.join(".docker"))
            .join("config.json"),
    })
}
