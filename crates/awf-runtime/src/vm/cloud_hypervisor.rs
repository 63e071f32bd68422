//! Cloud Hypervisor, with its own Landlock rules and seccomp filter inside the launcher's.

use super::api::Api;
use super::plan;
use super::vmm::{
    Control, GUEST_CID, INITRAMFS, KERNEL, Outputs, RUN_DIR, Shape, VSOCK, Vmm, kernel_arguments,
};
use crate::Result;
use crate::artifact::Verified;
use crate::keeper::{GUEST_MAC, TAP};
use awf_sys::launch::Launch;
use serde_json::{Value, json};
use std::time::Duration;

pub const VERSION: &str = "53.0";
const LOG: &str = "cloud-hypervisor.log";
const SERIAL: &str = "serial.log";

pub struct CloudHypervisor {
    pub binary: Verified,
}

impl Vmm for CloudHypervisor {
    fn name(&self) -> &'static str {
        "cloud-hypervisor"
    }

    fn control(&self) -> Control {
        Control::InheritedSocket
    }

    fn outputs(&self) -> Outputs {
        Outputs {
            stdout: "launcher-stdout.log",
            stderr: "launcher-stderr.log",
            files: &[LOG, SERIAL],
            console: SERIAL,
        }
    }

    fn complete(&self, _: &Shape, launch: &mut Launch) {
        launch.program = "/cloud-hypervisor".into();
        launch.view.add(&launch.program, self.binary.source());
        plan::add_devices(launch, &["/dev/kvm", "/dev/net/tun", "/dev/urandom"]);
        let log = format!("{RUN_DIR}/{LOG}");
        let args = ["--api-socket", "fd=3", "--log-file", &log, "-v", "--seccomp", "true"];
        launch.args = args.map(Into::into).into();
    }

    fn boot(&self, shape: &Shape, api: &Api<'_>) -> Result<()> {
        api.ping("/api/v1/vmm.ping")?;
        api.put("/api/v1/vm.create", Some(&config(shape)))?;
        api.put("/api/v1/vm.boot", None)
    }

    fn inspect(&self, api: &Api<'_>) -> Vec<(&'static str, Vec<u8>)> {
        let files = [("vm-info.json", "/api/v1/vm.info"), ("counters.json", "/api/v1/vm.counters")];
        files.into_iter().filter_map(|(name, path)| Some((name, api.get(path).ok()?))).collect()
    }

    fn shut_down(&self, api: &Api<'_>) -> Duration {
        // A VMM that does not obey gets signals next.
        let _ = api.put("/api/v1/vm.shutdown", None);
        let _ = api.put("/api/v1/vmm.shutdown", None);
        Duration::from_secs(2)
    }
}

/// Cloud Hypervisor derives a Landlock rule from each path in here, and needs no further ones.
fn config(shape: &Shape) -> Value {
    let disk = |disk: &super::disks::Disk| {
        json!({
            "id": disk.id,
            "path": disk.path,
            "readonly": !disk.writable,
            "image_type": "Raw",
            "backing_files": false,
            "disable_io_uring": true,
        })
    };
    json!({
        "cpus": { "boot_vcpus": shape.vcpus, "max_vcpus": shape.vcpus, "nested": false },
        "memory": { "size": u64::from(shape.memory_mib) << 20 },
        "payload": { "kernel": KERNEL, "initramfs": INITRAMFS, "cmdline": kernel_arguments("", "vsock") },
        "disks": shape.disks.iter().map(disk).collect::<Vec<_>>(),
        "net": [{ "tap": TAP, "mac": GUEST_MAC }],
        "vsock": { "cid": GUEST_CID, "socket": format!("{RUN_DIR}/{VSOCK}") },
        "serial": { "mode": "File", "file": format!("{RUN_DIR}/{SERIAL}") },
        "console": { "mode": "Off" },
        "landlock_enable": true,
    })
}
