//! Firecracker: through its jailer when there is root, and through the launcher otherwise.

use super::api::Api;
use super::vmm::{
    API_SOCKET, Control, GUEST_CID, INITRAMFS, KERNEL, Outputs, RUN_DIR, Shape, Start, VSOCK, Vmm,
    kernel_arguments,
};
use super::{plan, snapshot};
use crate::Result;
use crate::artifact::Verified;
use crate::keeper::{GUEST_MAC, TAP};
use awf_sys::launch::{Identity, Launch};
use awf_sys::view::Source;
use serde_json::json;
use std::path::Path;

pub const VERSION: &str = "1.16.1";
const LOG: &str = "firecracker.log";
const METRICS: &str = "firecracker.metrics.jsonl";

pub struct Firecracker {
    pub binary: Verified,
    pub jailer: Verified,
}

impl Vmm for Firecracker {
    fn name(&self) -> &'static str {
        "firecracker"
    }

    fn control(&self) -> Control {
        Control::OwnSocket
    }

    fn outputs(&self) -> Outputs {
        let stdout = "jailer-stdout.log";
        Outputs { stdout, stderr: "jailer-stderr.log", files: &[LOG, METRICS], console: stdout }
    }

    fn complete(&self, shape: &Shape, launch: &mut Launch) {
        let mut args = Vec::new();
        if let Identity::User(ids) = launch.identity {
            // The jailer makes this directory the root, adds the devices and drops to `ids`.
            let jail = Path::new("/jail/firecracker").join(&shape.id).join("root");
            for entry in &mut launch.view.entries {
                entry.path = jail.join(entry.path.strip_prefix("/").unwrap_or(&entry.path));
            }
            launch.view.add("/jailer", self.jailer.source());
            (launch.program, launch.identity, launch.filter) =
                ("/jailer".into(), Identity::Root, None);
            args.extend(
                ["--id", &shape.id, "--exec-file", "/firecracker", "--chroot-base-dir", "/jail"]
                    .map(String::from),
            );
            args.extend([
                "--uid".into(),
                ids.uid.to_string(),
                "--gid".into(),
                ids.gid.to_string(),
                "--".into(),
            ]);
        } else {
            launch.program = "/firecracker".into();
            plan::add_devices(launch, &["/dev/kvm", "/dev/net/tun", "/dev/urandom"]);
            args.extend(["--id".into(), shape.id.clone()]);
        }
        launch.view.add("/firecracker", self.binary.source());
        launch.view.add("/dev/null", Source::Device);
        for (flag, name) in
            [("--api-sock", API_SOCKET), ("--log-path", LOG), ("--metrics-path", METRICS)]
        {
            args.extend([flag.into(), format!("{RUN_DIR}/{name}")]);
        }
        launch.args = args.into_iter().map(Into::into).collect();
    }

    fn boot(&self, shape: &Shape, api: &Api<'_>) -> Result<()> {
        let put = |path: &str, body| api.put(path, Some(&body));
        if let Start::Restore(_) = shape.start {
            // The disks, the TAP device and the socket are found under their old names.
            let [state, memory] = snapshot::FILES.map(|name| format!("/{name}"));
            let memory = json!({ "backend_type": "File", "backend_path": memory });
            let load = json!({ "snapshot_path": state, "mem_backend": memory, "resume_vm": true });
            return put("/snapshot/load", load);
        }
        let machine = json!({
            "vcpu_count": shape.vcpus,
            "mem_size_mib": shape.memory_mib,
            "track_dirty_pages": matches!(shape.start, Start::ForSnapshot),
        });
        put("/machine-config", machine)?;
        let boot_args = kernel_arguments("reboot=k pci=off", "vsock");
        put(
            "/boot-source",
            json!({ "kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": boot_args }),
        )?;
        for disk in &shape.disks {
            let drive = json!({
                "drive_id": disk.id,
                "path_on_host": disk.path,
                "is_root_device": false,
                "is_read_only": !disk.writable,
            });
            put(&format!("/drives/{}", disk.id), drive)?;
        }
        put(
            "/network-interfaces/eth0",
            json!({ "iface_id": "eth0", "host_dev_name": TAP, "guest_mac": GUEST_MAC }),
        )?;
        put("/vsock", json!({ "guest_cid": GUEST_CID, "uds_path": format!("{RUN_DIR}/{VSOCK}") }))?;
        put("/actions", json!({ "action_type": "InstanceStart" }))
    }

    fn snapshot_identity(&self) -> Option<&str> {
        Some(self.binary.sha256())
    }

    /// The first difference since boot is a whole snapshot, with holes for the untouched memory.
    fn save(&self, api: &Api<'_>) -> Result<()> {
        api.patch("/vm", &json!({ "state": "Paused" }))?;
        let [state, memory] = snapshot::FILES.map(|name| format!("{RUN_DIR}/{name}"));
        let create =
            json!({ "snapshot_type": "Diff", "snapshot_path": state, "mem_file_path": memory });
        api.put("/snapshot/create", Some(&create))
    }

    fn inspect(&self, api: &Api<'_>) -> Vec<(&'static str, Vec<u8>)> {
        // Metrics are written once a minute unless asked for. A VMM that has died has none.
        let _ = api.put("/actions", Some(&json!({ "action_type": "FlushMetrics" })));
        api.get("/vm/config").map(|config| ("vm-config.json", config)).into_iter().collect()
    }
}
