//! From a freshly booted kernel to a connection with the run.

use awf_sys::net::Interface;
use awf_sys::{Context, Result};
use rustix::fs::inotify;
use rustix::mount::{MountFlags, mount, mount_move};
use std::fs::{self, File};
use std::os::fd::OwnedFd;

/// How a virtual machine reaches its host.
#[derive(Clone, Copy)]
pub enum Transport {
    Vsock,
    Serial,
}

impl Transport {
    pub fn connect(self, port: u32) -> Result<OwnedFd> {
        match self {
            Self::Vsock => awf_sys::net::connect_to_host(port),
            Self::Serial => open_serial_port(port - awf_protocol::VSOCK_PORT + 1),
        }
    }
}

/// The driver adds a port some time after boot, though usually before this process starts.
fn open_serial_port(number: u32) -> Result<OwnedFd> {
    let is_port = |name: &str| name.starts_with("vport") && name.ends_with(&format!("p{number}"));
    let mut watch = None;
    loop {
        let mut devices = fs::read_dir("/dev").to("list /dev")?.flatten();
        if let Some(port) = devices.find(|device| is_port(&device.file_name().to_string_lossy())) {
            let port = File::options().read(true).write(true).open(port.path());
            return port.map(OwnedFd::from).to("open a serial port");
        }
        if let Some(changes) = &watch {
            rustix::io::read(changes, &mut [0; 4096]).to("wait for a serial port")?;
        } else {
            let changes =
                watch.insert(inotify::init(inotify::CreateFlags::CLOEXEC).to("watch /dev")?);
            inotify::add_watch(changes, "/dev", inotify::WatchFlags::CREATE).to("watch /dev")?;
        }
    }
}

/// The kernel cannot pivot away from the initramfs, so a memory file system goes on top of it.
pub fn leave_initramfs() -> Result<()> {
    mount_new("tmpfs", "/base")?;
    std::env::set_current_dir("/base")
        .and_then(|()| Ok(mount_move(".", "/")?))
        .and_then(|()| std::os::unix::fs::chroot("."))
        .to("leave the initramfs")?;
    mount_new("devtmpfs", "/dev")?;
    mount_new("proc", "/proc")
}

/// This needs nothing from the run, so a snapshot has it done already.
pub fn bring_up_interfaces() -> Result<()> {
    ["lo", "eth0"].into_iter().try_for_each(|name| Interface::named(name)?.bring_up())
}

fn mount_new(kind: &str, path: &str) -> Result<()> {
    fs::create_dir(path)
        .and_then(|()| Ok(mount(kind, path, kind, MountFlags::NOSUID, None)?))
        .to(format_args!("mount {kind}, which the guest kernel must provide"))
}
