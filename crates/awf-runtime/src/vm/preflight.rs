//! Checks the host and the artifacts before anything starts, and reports every problem at once.

use super::cloud_hypervisor::{self, CloudHypervisor};
use super::firecracker::{self, Firecracker};
use super::qemu::Qemu;
use super::scratch::Formatter;
use super::{Snapshots, VirtualMachine, Vmm};
use crate::Problems;
use crate::artifact::{Declared, READ, Verifier};
use crate::host::{self, Check};
use awf_sys::caller::Caller;
use awf_sys::kvm::TimestampCounter;
use std::path::Path;
use std::thread;
use std::time::Duration;

#[derive(Clone, Debug)]
pub struct Settings {
    pub engine: Engine,
    pub kernel: Declared,
    pub rootfs: Declared,
    pub root_filesystem: &'static str,
    /// Use the host's own tools in place of the root image.
    pub host_tools: bool,
    pub supervisor: Declared,
    pub vcpus: u32,
    pub memory_mib: u32,
    pub api_timeout: Duration,
    pub max_workspace_bytes: u64,
    /// The size of the scratch disk, which takes everything that the guest writes.
    pub disk_bytes: u64,
    /// Given for a warm start.
    pub snapshots: Option<Snapshots>,
}

#[derive(Clone, Debug)]
pub enum Engine {
    Firecracker { binary: Declared, jailer: Declared },
    CloudHypervisor { binary: Declared },
    Qemu(Accelerator),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accelerator {
    Kvm,
    Tcg,
}

impl Engine {
    pub fn title(&self) -> &'static str {
        match self {
            Self::Firecracker { .. } => "Firecracker",
            Self::CloudHypervisor { .. } => "Cloud Hypervisor",
            Self::Qemu(_) => "QEMU",
        }
    }
}

/// What an engine needs of the kernel and the processor, each by name.
pub fn host_checks(engine: &Engine, caller: &Caller) -> Vec<(&'static str, Check)> {
    let title = engine.title();
    let mut checks = vec![("/dev/net/tun", host::tun_device(caller)), ("seccomp", host::seccomp())];
    if !matches!(engine, Engine::Qemu(Accelerator::Tcg)) {
        checks.push(("/dev/kvm", host::open_kvm(title, caller).map(drop)));
        checks.push(("hardware virtualisation", host::hardware_virtualisation(title)));
    }
    if matches!(engine, Engine::CloudHypervisor { .. }) {
        checks.extend([("cgroup v2", host::cgroup_v2(title)), ("Landlock", host::landlock())]);
    }
    if !matches!(engine, Engine::Firecracker { .. }) {
        let other = || format!("{title} is supported only on x86_64; use Firecracker on this host");
        checks.push(("architecture", cfg!(target_arch = "x86_64").then_some(()).ok_or_else(other)));
    }
    checks
}

pub fn has_kvm(caller: &Caller) -> bool {
    host::open_kvm("", caller).is_ok() && host::hardware_virtualisation("").is_ok()
}

impl VirtualMachine {
    /// No program under `untrusted` is taken for a host tool.
    pub fn preflight(
        settings: Settings,
        verifier: &Verifier<'_>,
        untrusted: &Path,
    ) -> Result<Self, Problems> {
        let mut problems = Problems::default();
        for (_, check) in host_checks(&settings.engine, verifier.caller) {
            problems.check(check);
        }
        let machine =
            Self::assemble(settings, verifier, untrusted).map_err(|more| problems.extend(more));
        problems.or_value(machine.ok())
    }

    /// The part of the preflight that finds the tools and checks the artifacts.
    pub fn assemble(
        settings: Settings,
        verifier: &Verifier<'_>,
        untrusted: &Path,
    ) -> Result<Self, Problems> {
        let (mut problems, counter) = (Problems::default(), TimestampCounter::read());
        let tool = |name, package| host::find_tool(name, package, verifier.caller, untrusted);
        let nft = problems.check(tool("nft", "nftables"));
        let mke2fs = problems.check(tool("mke2fs", "e2fsprogs"));

        // The root image is the largest artifact, so it is hashed beside the others.
        let (vmm, kernel, rootfs, supervisor) = thread::scope(|scope| {
            let verify = |declared| verifier.verify(declared, READ);
            let rootfs = scope.spawn(|| verifier.verify(&settings.rootfs, READ));
            let vmm = find_vmm(&settings.engine, verifier, untrusted, counter, &mut problems);
            let [kernel, supervisor] = [&settings.kernel, &settings.supervisor].map(verify);
            (vmm, kernel, rootfs.join().expect("verifying does not panic"), supervisor)
        });
        let [kernel, rootfs, supervisor] =
            [kernel, rootfs, supervisor].map(|it| problems.check(it));
        let assemble = || {
            Some(Self {
                vmm: vmm?,
                kernel: kernel?,
                rootfs: rootfs?,
                supervisor: supervisor?,
                formatter: Formatter { mke2fs: mke2fs?, memory: verifier.memory.clone() },
                nft: nft?,
                settings,
                planned: None,
                running: None,
                only: Vec::new(),
            })
        };
        problems.or_value(assemble())
    }
}

fn find_vmm(
    engine: &Engine,
    verifier: &Verifier<'_>,
    untrusted: &Path,
    counter: TimestampCounter,
    problems: &mut Problems,
) -> Option<Box<dyn Vmm>> {
    let mut program =
        |declared, product, pin| problems.check(verifier.verify_program(declared, product, pin));
    Some(match engine {
        Engine::Firecracker { binary, jailer } => {
            let binary = program(binary, "Firecracker", firecracker::VERSION);
            let jailer = program(jailer, "The Firecracker jailer", firecracker::VERSION);
            Box::new(Firecracker { binary: binary?, jailer: jailer? })
        }
        Engine::CloudHypervisor { binary } => {
            let binary = program(binary, "Cloud Hypervisor", cloud_hypervisor::VERSION)?;
            Box::new(CloudHypervisor { binary })
        }
        &Engine::Qemu(accelerator) => {
            let found = host::find_tool(
                "qemu-system-x86_64",
                "qemu-system-x86",
                verifier.caller,
                untrusted,
            );
            Box::new(Qemu { binary: problems.check(found)?, accelerator, counter })
        }
    })
}
