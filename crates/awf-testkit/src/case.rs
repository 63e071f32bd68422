//! A scenario, and where and by whom it is run.

use crate::World;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Runtime {
    Namespace,
    Gvisor,
    Qemu,
    Firecracker,
    CloudHypervisor,
}

impl Runtime {
    pub fn name(self) -> &'static str {
        match self {
            Self::Namespace => "namespace",
            Self::Gvisor => "gvisor",
            Self::Qemu => "qemu",
            Self::Firecracker => "firecracker",
            Self::CloudHypervisor => "cloud-hypervisor",
        }
    }

    pub fn is_vm(self) -> bool {
        !matches!(self, Self::Namespace | Self::Gvisor)
    }

    pub fn needs_kvm(self) -> bool {
        matches!(self, Self::Firecracker | Self::CloudHypervisor)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Caller {
    User,
    Sudo,
    Root,
}

pub struct Case {
    pub(crate) name: &'static str,
    pub(crate) body: fn(&World),
    pub(crate) places: Vec<(Runtime, Caller)>,
}

impl Case {
    /// A case that runs nowhere yet.
    pub fn new(name: &'static str, body: fn(&World)) -> Self {
        Self { name, body, places: Vec::new() }
    }

    #[must_use]
    pub fn on(mut self, runtime: Runtime, callers: &[Caller]) -> Self {
        self.places.extend(callers.iter().map(|caller| (runtime, *caller)));
        self
    }

    /// The default runtime, as an ordinary user.
    #[must_use]
    pub fn once(self) -> Self {
        self.on(Runtime::Namespace, &[Caller::User])
    }

    /// The default runtime, for all three callers.
    #[must_use]
    pub fn namespace(self) -> Self {
        self.on(Runtime::Namespace, &[Caller::User, Caller::Sudo, Caller::Root])
    }

    #[must_use]
    pub fn gvisor(self) -> Self {
        self.on(Runtime::Gvisor, &[Caller::User, Caller::Root])
    }

    /// One virtual machine. An emulated boot takes seconds.
    #[must_use]
    pub fn qemu(self) -> Self {
        self.on(Runtime::Qemu, &[Caller::Root])
    }

    /// Firecracker and Cloud Hypervisor, as an ordinary user and under sudo.
    #[must_use]
    pub fn real_vmms(self) -> Self {
        let callers = [Caller::User, Caller::Sudo];
        self.on(Runtime::Firecracker, &callers).on(Runtime::CloudHypervisor, &callers)
    }

    /// Firecracker under sudo, and Cloud Hypervisor as an ordinary user.
    #[must_use]
    pub fn each_vmm(self) -> Self {
        self.on(Runtime::Firecracker, &[Caller::Sudo]).on(Runtime::CloudHypervisor, &[Caller::User])
    }

    /// Each runtime but the default, with one caller.
    #[must_use]
    pub fn other_runtimes(self) -> Self {
        self.on(Runtime::Gvisor, &[Caller::User]).qemu().each_vmm()
    }

    #[must_use]
    pub fn everywhere(self) -> Self {
        self.namespace().gvisor().qemu().real_vmms()
    }

    pub(crate) fn title(&self, (runtime, caller): (Runtime, Caller)) -> String {
        format!("{}::{caller:?}::{}", runtime.name(), self.name).to_lowercase()
    }
}
