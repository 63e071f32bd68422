//! QEMU's `microvm` machine, on KVM or by emulation.

use super::api::Api;
use super::vmm::{
    Control, INITRAMFS, KERNEL, Outputs, RUN_DIR, Shape, VSOCK, Vmm, kernel_arguments,
};
use super::{Accelerator, plan};
use crate::Result;
use crate::host_view::{SYSTEM, mirror};
use crate::keeper::{GUEST_MAC, TAP};
use awf_sys::kvm::TimestampCounter;
use awf_sys::launch::Launch;
use awf_sys::view::Source;
use std::path::PathBuf;

pub struct Qemu {
    pub binary: PathBuf,
    pub accelerator: Accelerator,
    /// Started at the preflight, which is long enough ago for a good reading.
    pub counter: TimestampCounter,
}

impl Vmm for Qemu {
    fn name(&self) -> &'static str {
        "qemu"
    }

    fn control(&self) -> Control {
        Control::InheritedSocket
    }

    fn outputs(&self) -> Outputs {
        Outputs { stdout: "serial.log", stderr: "qemu.log", files: &[], console: "serial.log" }
    }

    fn complete(&self, shape: &Shape, launch: &mut Launch) {
        // A distribution's QEMU needs its libraries and firmware.
        let system = SYSTEM.iter().chain(&["/etc/ld.so.cache", "/etc/alternatives"]);
        for (path, source) in system.map(PathBuf::from).filter_map(mirror) {
            launch.view.add(path, source);
        }
        launch.view.add("/dev/null", Source::Device);
        plan::add_devices(launch, &["/dev/net/tun", "/dev/urandom"]);
        let (processor, timing) = match self.accelerator {
            Accelerator::Kvm => {
                plan::add_devices(launch, &["/dev/kvm"]);
                ("-accel kvm -cpu host,-vmx,-svm", String::new())
            }
            // An emulated kernel often hangs when it times the processor itself.
            Accelerator::Tcg => {
                let khz = self.counter.khz();
                ("-accel tcg,tb-size=128 -cpu max", format!("tsc_early_khz={khz} tsc=reliable"))
            }
        };
        let Shape { vcpus, memory_mib, .. } = shape;
        let port = awf_protocol::VSOCK_PORT;
        let mut words = format!(
            "-M microvm,rtc=on {processor} -smp {vcpus} -m {memory_mib} \
             -nodefaults -no-user-config -display none -no-reboot -serial stdio \
             -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny \
             -global virtio-mmio.force-legacy=false -kernel {KERNEL} -initrd {INITRAMFS} \
             -netdev tap,id=net,ifname={TAP},script=no,downscript=no \
             -device virtio-net-device,netdev=net,mac={GUEST_MAC} \
             -chardev socket,id=api,fd=3,server=on,wait=off -mon chardev=api,mode=control \
             -chardev socket,id=link,path={RUN_DIR}/{VSOCK}_{port} \
             -device virtio-serial-device,max_ports=4 -device virtserialport,chardev=link,nr=1"
        );
        if shape.has_file_server {
            let port = awf_protocol::FILES_PORT;
            words += &format!(
                " -chardev socket,id=files,path={RUN_DIR}/{VSOCK}_{port} \
                 -device virtserialport,chardev=files,nr=2"
            );
        }
        for disk in &shape.disks {
            let (id, path, read_only) =
                (&disk.id, &disk.path, if disk.writable { "off" } else { "on" });
            words += &format!(
                " -drive id={id},file={path},format=raw,if=none,cache=unsafe,readonly={read_only} \
                 -device virtio-blk-device,drive={id}"
            );
        }
        let kernel_arguments = kernel_arguments(&format!("reboot=t pci=off {timing}"), "serial");
        launch.program.clone_from(&self.binary);
        launch.args =
            words.split(' ').chain(["-append", &kernel_arguments]).map(Into::into).collect();
    }

    /// The arguments say everything. The greeting shows that QEMU has accepted them.
    fn boot(&self, _: &Shape, api: &Api<'_>) -> Result<()> {
        api.await_greeting()
    }
}
