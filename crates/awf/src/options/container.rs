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
    schemars::JsonSchema,
)]
#[serde(rename_all = "kebab-case")]
pub enum RuntimeName {
    #[default]
    #[value(alias = "runc")]
    #[serde(alias = "runc")]
    Namespace,
    #[value(alias = "runsc")]
    #[serde(alias = "runsc")]
    Gvisor,
    Firecracker,
    CloudHypervisor,
    Qemu,
    /// Refused
    #[value(hide = true)]
    Sbx,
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

        /// Give a virtual machine this host's tools in place of its root image
        #[arg(long)]
        pub host_tools: bool,

        /// Use the root image even if the settings say otherwise
        #[arg(long, conflicts_with = "host_tools", hide_short_help = true)]
        pub no_host_tools: bool,

        /// Give a virtual machine an image from `awf image pull` in place of its root image
        #[arg(long, value_name = "REFERENCE", conflicts_with = "host_tools")]
        pub image: Option<String>,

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

section! {
    pub struct Filesystem {
        /// Make the workspace and the mounts read-only, but for these paths
        #[arg(long, value_name = "PATH", hide_short_help = true)]
        pub allow_write: Option<Vec<PathBuf>>,
    }
}

impl Filesystem {
    /// Each path must name something that exists and would be writable anyway.
    pub fn check(&self, workspace: &Path, mounts: &[Mount]) -> Result<()> {
        let own = Mount { host: workspace.into(), guest: workspace.into(), writable: true };
        for path in self.allow_write.iter().flatten() {
            let holders =
                mounts.iter().chain([&own]).filter(|mount| path.starts_with(&mount.guest));
            let holder = holders.max_by_key(|mount| mount.guest.components().count());
            let on_host = holder
                .filter(|mount| mount.writable)
                .map(|mount| mount.host.join(path.strip_prefix(&mount.guest).unwrap_or(path)));
            ensure!(
                on_host.is_some_and(|host| host.canonicalize().is_ok_and(|real| real == host)),
                "filesystem.allowWrite: {} must be an absolute path that exists in the workspace \
                 or a writable mount, without .. or symlinks",
                path.display()
            );
        }
        Ok(())
    }
}

impl Container {
    pub fn uses_host_tools(&self) -> bool {
        self.host_tools && !self.no_host_tools && self.image.is_none()
    }

    pub fn max_processes(&self) -> u32 {
        self.pids_limit.map_or(4096, NonZeroU32::get)
    }

    pub fn image(&self, host: &Host) -> Result<Option<awf_image::Image>> {
        Ok(self.image.as_ref().map(|name| awf_image::resolve(&host.data_dir, name)).transpose()?)
    }

    pub fn mounts(&self, host: &Host, workspace: &Path) -> Result<Vec<Mount>> {
        let parse = |text: &String| {
            mount(text, host, workspace).with_context(|| format!("cannot use --mount {text}"))
        };
        self.mounts.iter().map(parse).collect()
    }
}

fn mount(text: &str, host: &Host, workspace: &Path) -> Result<Mount> {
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
    let is_reserved = Path::new("/run/awf").starts_with(guest)
        || ["/proc", "/sys", "/dev"].iter().any(|own| guest == *own);
    ensure!(!is_reserved, "AWF provides {} itself", guest.display());
    let guest = match guest.strip_prefix("/workspace") {
        Ok(inside) if !workspace.starts_with("/workspace") => workspace.join(inside),
        _ => guest.to_owned(),
    };
    ensure!(guest != workspace, "that is the workspace; use --workspace-mode live to share it");
    let source = source.canonicalize().context("the host path must exist")?;
    if writable {
        host.ensure_narrow(&source, "a writable mount")?;
    }
    Ok(Mount { host: source, guest, writable })
}
