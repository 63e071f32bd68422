//! `awf setup`: installs what a virtual machine runtime needs, and records it in the user's config.

use super::bundle::{Sources, programs};
use crate::config::{self, USER_FILES};
use crate::host::Host;
use crate::options::Options;
use crate::options::container::RuntimeName;
use crate::progress;
use crate::run::guest;
use anyhow::{Context, Result, ensure};
use awf_bundle::{Inputs, KERNEL, ROOTFS, SUPERVISOR};
use awf_runtime::vm;
use serde_json::{Value, json};
use std::fs::DirBuilder;
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct Setup {
    /// [default: firecracker, or qemu on a host without KVM]
    runtime: Option<RuntimeName>,

    /// Import this bundle, and its VMM if it has one, instead of building one
    #[arg(long, value_name = "DIR", conflicts_with = "linux")]
    bundle: Option<PathBuf>,

    #[command(flatten)]
    sources: Sources,
}

impl Setup {
    pub fn run(self, host: &Host) -> Result<u8> {
        let has_kvm = vm::has_kvm(&host.caller);
        let runtime = self.runtime.unwrap_or(if has_kvm {
            RuntimeName::Firecracker
        } else {
            RuntimeName::Qemu
        });
        let Some(engine) = Options::default().machine(runtime).map(|settings| settings.engine)
        else {
            tracing::info!("The {runtime} runtime needs no set-up");
            return Ok(0);
        };
        let mut problems = awf_runtime::Problems::default();
        if runtime != RuntimeName::Qemu {
            vm::host_checks(&engine, &host.caller)
                .into_iter()
                .for_each(|(_, check)| _ = problems.check(check));
        }
        problems.finish()?;

        let dir = host.data_dir.join(runtime.to_string());
        for dir in [&dir, &host.config_dir, &host.cache_dir] {
            let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
            created.with_context(|| format!("cannot create {}", dir.display()))?;
        }
        let install = || progress::show("Setting up", || self.install(host, runtime, &dir));
        host.caller.unprivileged(install)??;
        let config = host.config_dir.join(USER_FILES[0]);
        record(&config, settings(runtime, &dir, has_kvm)?)?;
        tracing::info!("Recorded the paths and digests in {}", config.display());

        let options = config::load(host, None, &Options::default())?;
        let settings = options.machine(runtime).context("the runtime has no settings")?;
        guest::machine(host, &options, settings, &dir)
            .and_then(|machine| Ok(machine.warm_up(&host.caller)?))
            .context("the runtime is installed but cannot run yet")?;
        tracing::info!("Ready: awf --container-runtime {runtime} -- COMMAND");
        Ok(0)
    }

    fn install(&self, host: &Host, runtime: RuntimeName, dir: &Path) -> Result<()> {
        let imported = self.bundle.as_deref().map(awf_bundle::verify).transpose()?;
        for program in programs(runtime) {
            let bundled = self
                .bundle
                .as_deref()
                .filter(|_| imported.iter().any(|files| files.contains_key(program.name)));
            let source =
                program.obtain(self.sources.vmm_dir.as_deref().or(bundled), &host.cache_dir)?;
            tracing::info!("Installing {}", source.display());
            awf_bundle::install(&source, dir, program.name, 0o755)?;
        }
        let Some((bundle, digests)) = self.bundle.as_ref().zip(imported) else {
            let inputs = Inputs {
                linux: self.sources.linux.clone(),
                programs: Vec::new(),
                cache: host.cache_dir.clone(),
            };
            return Ok(awf_bundle::build(&inputs, dir).map(drop)?);
        };
        tracing::info!("Importing {}", bundle.display());
        for name in [KERNEL, ROOTFS, SUPERVISOR] {
            awf_bundle::install(&bundle.join(name), dir, name, 0o644)?;
            ensure!(
                awf_bundle::digest(&dir.join(name))? == digests[name],
                "{name} changed while it was copied"
            );
        }
        Ok(())
    }
}

/// The config file's section for a runtime that is installed in `dir`.
fn settings(runtime: RuntimeName, dir: &Path, has_kvm: bool) -> Result<Value> {
    let mut files = vec![
        ("kernelPath", "kernel", KERNEL),
        ("rootfsPath", "rootfs", ROOTFS),
        ("supervisorPath", "supervisor", SUPERVISOR),
    ];
    let (key, mut section) = match runtime {
        RuntimeName::Firecracker => {
            files.extend([
                ("firecrackerBinary", "firecracker", "firecracker"),
                ("jailerBinary", "jailer", "jailer"),
            ]);
            ("firecracker", json!({ "previewEnabled": true, "warmStart": true }))
        }
        RuntimeName::CloudHypervisor => {
            files.push(("cloudHypervisorBinary", "cloudHypervisor", "cloud-hypervisor"));
            ("cloudHypervisor", json!({ "previewEnabled": true }))
        }
        _ if has_kvm => ("qemu", json!({ "accel": "kvm" })),
        _ => {
            tracing::warn!(
                "This host has no usable KVM, so QEMU will emulate the processor, which is slow"
            );
            ("qemu", json!({ "accel": "tcg" }))
        }
    };
    for (path_key, digest_key, name) in files {
        section[path_key] = serde_json::to_value(dir.join(name))?;
        section["sha256"][digest_key] = awf_bundle::digest(&dir.join(name))?.into();
    }
    Ok(json!({ key: section, "container": { "hostTools": true } }))
}

fn record(path: &Path, settings: Value) -> Result<()> {
    let mut all = if path.exists() { config::read(path)? } else { json!({}) };
    config::merge(&mut all, settings);
    // A config that is a link into someone's dotfiles stays one.
    let path = path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let write = || {
        let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        writeln!(draft, "{all:#}")?;
        anyhow::Ok(draft.persist(&path).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}
