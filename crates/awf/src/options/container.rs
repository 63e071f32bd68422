//! Where and how the command runs.

use super::{Bytes, section};
use crate::host::Host;
use anyhow::{Context, Result, bail, ensure};
use awf_runtime::Mount;
use std::num::NonZeroU32;
use std::path::{Component, Path, PathBuf};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    clap::ValueEnum,
    serde::Serialize,
    serde::Deserialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum RuntimeName {
    #[default]
    Namespace,
    Firecracker,
    CloudHypervisor,
    Qemu,
}

impl std::fmt::Display for RuntimeName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        serde::Serialize::serialize(self, f)
    }
}

section! {
    #[command(next_help_heading = "Sandbox")]
    pub struct Container {
        /// What isolates the command [default: namespace]
        #[arg(long, value_name = "RUNTIME")]
        pub container_runtime: Option<RuntimeName>,

        /// End the command after this many minutes, with exit code 124
        #[arg(long, value_name = "MINUTES")]
        pub agent_timeout: Option<NonZeroU32>,

        /// Show a host path in the guest, writable unless it ends in :ro
        #[arg(short = 'v', long = "mount", value_name = "HOST:GUEST[:ro|rw]")]
        pub mounts: Vec<String>,

        /// The command's working directory [default: the workspace]
        #[arg(long = "container-workdir", value_name = "DIR")]
        pub container_work_dir: Option<PathBuf>,

        /// Give the command a terminal [default: if standard input and output are terminals]
        #[arg(long)]
        pub tty: bool,

        /// The most memory that the guest may use, such as 4g
        #[arg(long, value_name = "SIZE")]
        pub memory_limit: Option<Bytes>,

        /// The most processes and threads that the guest may have [default: 4096]
        #[arg(long, value_name = "COUNT")]
        pub pids_limit: Option<NonZeroU32>,

        /// Let the namespace runtime's guest make user namespaces, for a sandbox of its own
        #[arg(long)]
        pub allow_user_namespaces: bool,

        /// The largest workspace that is copied into a virtual machine [default: 8g]
        #[arg(long, value_name = "SIZE")]
        pub max_workspace_size: Option<Bytes>,

        /// How much a virtual machine can write [default: 64g]
        #[arg(long, value_name = "SIZE")]
        pub disk_size: Option<Bytes>,

        /// Where the VMM's run directory goes [default: the run's record]
        #[arg(long, value_name = "DIR")]
        pub work_dir: Option<PathBuf>,

        /// Keep the run directory, images and network namespace, and save diagnostics
        #[arg(short, long)]
        pub keep_containers: bool,

        #[arg(long, hide = true)]
        pub enable_dind: bool,

        #[arg(long, hide = true)]
        pub docker_host_path_prefix: Option<String>,
    }
}

impl Container {
    pub fn mounts(&self, host: &Host) -> Result<Vec<Mount>> {
        let parse =
            |text: &String| mount(text, host).with_context(|| format!("cannot use --mount {text}"));
        self.mounts.iter().map(parse).collect()
    }
}

fn mount(text: &str, host: &Host) -> Result<Mount> {
    let lookup = |name: &str| {
        host.variable(name).map(|value| value.to_string_lossy()).ok_or("it is not set").map(Some)
    };
    let expanded =
        shellexpand::env_with_context(text, lookup).map_err(|error| anyhow::anyhow!("{error}"))?;
    let (source, guest, writable) = match expanded.split(':').collect::<Vec<_>>()[..] {
        [source, guest] | [source, guest, "rw"] => (Path::new(source), Path::new(guest), true),
        [source, guest, "ro"] => (Path::new(source), Path::new(guest), false),
        _ => bail!("the form is HOST:GUEST, HOST:GUEST:ro or HOST:GUEST:rw"),
    };
    ensure!(source.is_absolute() && guest.is_absolute(), "both paths must be absolute");
    let is_plain =
        guest.parent().is_some() && guest.components().all(|part| part != Component::ParentDir);
    ensure!(is_plain, "the guest path must be neither / nor hold ..");
    let source = source.canonicalize().context("the host path must exist")?;
    if writable {
        host.ensure_narrow(&source, "a writable mount")?;
    }
    Ok(Mount { host: source, guest: guest.to_owned(), writable })
}
