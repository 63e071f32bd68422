//! The settings of the virtual machine runtimes.

use super::container::RuntimeName;
use super::{Options, section};
use awf_runtime::artifact::Declared;
use awf_runtime::vm::{Accelerator, Engine, Settings};
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

/// Declares the section of one runtime: what is its own, then what all of them have.
macro_rules! machine {
    ($name:ident, $digests:ident, $flag:literal, { $($own:tt)* }, { $($own_digests:tt)* }) => {
        section! {
            #[command(next_help_heading = concat!("Runtime ", $flag, " (`awf setup` records these)"))]
            pub struct $name {
                $($own)*

                /// The guest's kernel
                #[arg(id = concat!($flag, "-kernel"), long, value_name = "FILE", hide_short_help = true)]
                pub kernel_path: Option<PathBuf>,

                /// The guest's root image
                #[arg(id = concat!($flag, "-rootfs"), long, value_name = "FILE", hide_short_help = true)]
                pub rootfs_path: Option<PathBuf>,

                /// The guest's supervisor
                #[arg(id = concat!($flag, "-supervisor"), long, value_name = "FILE", hide_short_help = true)]
                pub supervisor_path: Option<PathBuf>,

                /// The guest's processors [default: 2]
                #[arg(id = concat!($flag, "-vcpus"), long, value_name = "COUNT", hide_short_help = true)]
                pub vcpu_count: Option<std::num::NonZeroU8>,

                /// The guest's memory [default: 512, or 2048 with host tools or an image]
                #[arg(id = concat!($flag, "-memory-mib"), long, value_name = "MIB", hide_short_help = true)]
                pub memory_mib: Option<NonZeroU32>,

                #[command(flatten)]
                pub sha256: $digests,
            }
        }

        section! {
            pub struct $digests {
                $($own_digests)*

                /// The kernel's digest
                #[arg(id = concat!($flag, "-kernel-sha256"), long, value_name = "HEX", hide_short_help = true)]
                pub kernel: Option<String>,

                /// The root image's digest
                #[arg(id = concat!($flag, "-rootfs-sha256"), long, value_name = "HEX", hide_short_help = true)]
                pub rootfs: Option<String>,

                /// The supervisor's digest
                #[arg(id = concat!($flag, "-supervisor-sha256"), long, value_name = "HEX", hide_short_help = true)]
                pub supervisor: Option<String>,
            }
        }

        impl $name {
            fn settings(&self, engine: Engine, api_timeout_ms: Option<NonZeroU32>, options: &Options) -> Settings {
                let guest = |part: &str, path: &Option<PathBuf>, sha256: &Option<String>| Declared {
                    name: format!("{} guest {part}", engine.title()),
                    path: path.clone(),
                    path_flag: format!("--{}-{part}", $flag),
                    sha256: sha256.clone(),
                    sha256_flag: format!("--{}-{part}-sha256", $flag),
                };
                let container = &options.container;
                let limit_mib = container.memory_limit.map(|limit| u32::try_from(limit.0 >> 20).unwrap_or(u32::MAX));
                let sizes = self.memory_mib.map(NonZeroU32::get).into_iter().chain(limit_mib);
                let has_real_tools = container.uses_host_tools() || container.image.is_some();
                Settings {
                    kernel: guest("kernel", &self.kernel_path, &self.sha256.kernel),
                    rootfs: guest("rootfs", &self.rootfs_path, &self.sha256.rootfs),
                    root_filesystem: "ext4",
                    host_tools: container.uses_host_tools(),
                    supervisor: guest("supervisor", &self.supervisor_path, &self.sha256.supervisor),
                    vcpus: self.vcpu_count.map_or(2, |count| count.get().into()),
                    memory_mib: sizes.min().unwrap_or(if has_real_tools { 2048 } else { 512 }),
                    api_timeout: Duration::from_millis(api_timeout_ms.map_or(5000, |ms| ms.get().into())),
                    max_workspace_bytes: container.max_workspace_size.map_or(8 << 30, u64::from),
                    disk_bytes: container.disk_size.map_or(64 << 30, u64::from),
                    snapshots: None,
                    engine,
                }
            }
        }
    };
}

machine!(Firecracker, FirecrackerDigests, "firecracker", {
    /// Opt in to the Firecracker runtime
    #[arg(id = "firecracker-preview", long, hide_short_help = true)]
    pub preview_enabled: bool,

    /// Restore a snapshot of an idle guest in place of booting one
    #[arg(long = "firecracker-warm-start", hide_short_help = true)]
    pub warm_start: bool,

    /// Firecracker v1.16.1 [default: /usr/local/bin/firecracker]
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    pub firecracker_binary: Option<PathBuf>,

    /// Its jailer [default: /usr/local/bin/jailer]
    #[arg(long = "firecracker-jailer-binary", value_name = "FILE", hide_short_help = true)]
    pub jailer_binary: Option<PathBuf>,

    /// How long to wait for the VMM's API [default: 5000]
    #[arg(id = "firecracker-api-timeout-ms", long, value_name = "MS", hide_short_help = true)]
    pub api_timeout_ms: Option<NonZeroU32>,
}, {
    /// Firecracker's digest
    #[arg(long = "firecracker-binary-sha256", value_name = "HEX", hide_short_help = true)]
    pub firecracker: Option<String>,

    /// The jailer's digest
    #[arg(long = "firecracker-jailer-sha256", value_name = "HEX", hide_short_help = true)]
    pub jailer: Option<String>,
});

machine!(CloudHypervisor, CloudHypervisorDigests, "cloud-hypervisor", {
    /// Opt in to the Cloud Hypervisor runtime
    #[arg(id = "cloud-hypervisor-preview", long, hide_short_help = true)]
    pub preview_enabled: bool,

    /// Cloud Hypervisor v53.0 [default: /usr/local/bin/cloud-hypervisor]
    #[arg(long, value_name = "FILE", hide_short_help = true)]
    pub cloud_hypervisor_binary: Option<PathBuf>,

    /// How long to wait for the VMM's API [default: 5000]
    #[arg(id = "cloud-hypervisor-api-timeout-ms", long, value_name = "MS", hide_short_help = true)]
    pub api_timeout_ms: Option<NonZeroU32>,
}, {
    /// Cloud Hypervisor's digest
    #[arg(long = "cloud-hypervisor-binary-sha256", value_name = "HEX", hide_short_help = true)]
    pub cloud_hypervisor: Option<String>,

    /// Unused: AWF runs no virtiofsd
    #[arg(long = "cloud-hypervisor-virtiofsd-sha256", hide = true)]
    pub virtiofsd: Option<String>,
});

machine!(Qemu, QemuDigests, "qemu", {
    /// tcg emulates the processor, for hosts without KVM [default: kvm]
    #[arg(long = "qemu-accel", value_name = "ACCEL", hide_short_help = true)]
    pub accel: Option<Accel>,
}, {});

#[derive(
    Clone, Copy, Debug, clap::ValueEnum, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Accel {
    Kvm,
    Tcg,
}

impl Options {
    /// The settings of a runtime, if it is a virtual machine.
    pub fn machine(&self, runtime: RuntimeName) -> Option<Settings> {
        let program = |name: &str,
                       file: &str,
                       path: &Option<PathBuf>,
                       sha256: &Option<String>,
                       flags: [&str; 2]| Declared {
            name: name.to_owned(),
            path: Some(path.clone().unwrap_or_else(|| PathBuf::from("/usr/local/bin").join(file))),
            path_flag: format!("--{runtime}-{}", flags[0]),
            sha256: sha256.clone(),
            sha256_flag: format!("--{runtime}-{}-sha256", flags[1]),
        };
        match runtime {
            RuntimeName::Namespace | RuntimeName::Gvisor | RuntimeName::Sbx => None,
            RuntimeName::Firecracker => {
                let Firecracker {
                    firecracker_binary, jailer_binary, sha256, api_timeout_ms, ..
                } = &self.firecracker;
                let engine = Engine::Firecracker {
                    binary: program(
                        "Firecracker binary",
                        "firecracker",
                        firecracker_binary,
                        &sha256.firecracker,
                        ["binary"; 2],
                    ),
                    jailer: program(
                        "Firecracker jailer",
                        "jailer",
                        jailer_binary,
                        &sha256.jailer,
                        ["jailer-binary", "jailer"],
                    ),
                };
                Some(self.firecracker.settings(engine, *api_timeout_ms, self))
            }
            RuntimeName::CloudHypervisor => {
                let CloudHypervisor {
                    cloud_hypervisor_binary: path, sha256, api_timeout_ms, ..
                } = &self.cloud_hypervisor;
                let binary = program(
                    "Cloud Hypervisor binary",
                    "cloud-hypervisor",
                    path,
                    &sha256.cloud_hypervisor,
                    ["binary"; 2],
                );
                Some(self.cloud_hypervisor.settings(
                    Engine::CloudHypervisor { binary },
                    *api_timeout_ms,
                    self,
                ))
            }
            RuntimeName::Qemu => {
                let accelerator = match self.qemu.accel {
                    Some(Accel::Tcg) => Accelerator::Tcg,
                    Some(Accel::Kvm) | None => Accelerator::Kvm,
                };
                Some(self.qemu.settings(Engine::Qemu(accelerator), None, self))
            }
        }
    }
}
