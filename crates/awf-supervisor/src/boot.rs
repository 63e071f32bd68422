//! From a freshly booted kernel to a connection with the run.

use awf_sys::{Context, Result};
use rustix::fs::inotify;
use rustix::mount::{MountFlags, mount, mount_move};
use std::fs::{self, File};
use std::os::fd::OwnedFd;

pub fn over_vsock() -> Result<OwnedFd> {
    leave_initramfs()?;
    awf_sys::net::connect_to_host(awf_protocol::VSOCK_PORT)
}

/// The driver adds the port some time after boot.
pub fn over_serial_port() -> Result<OwnedFd> {
    leave_initramfs()?;
    let changes = inotify::init(inotify::CreateFlags::CLOEXEC).to("watch /dev")?;
    inotify::add_watch(&changes, "/dev", inotify::WatchFlags::CREATE).to("watch /dev")?;
    loop {
        let mut devices = fs::read_dir("/dev").to("list /dev")?.flatten();
        if let Some(port) = devices.find(|d| d.file_name().as_encoded_bytes().starts_with(b"vport"))
        {
            let port = File::options().read(true).write(true).open(port.path());
            return port.map(OwnedFd::from).to("open the serial port");
        }
        rustix::io::read(&changes, &mut [0; 4096]).to("wait for the serial port")?;
    }
}

/// The kernel cannot pivot away from the initramfs, so a memory file system goes on top of it.
fn leave_initramfs() -> Result<()> {
    mount_new("tmpfs", "/base")?;
    std::env::set_current_dir("/base")
        .and_then(|()| Ok(mount_move(".", "/")?))
        .and_then(|()| std::os::unix::fs::chroot("."))
        .to("leave the initramfs")?;
    mount_new("devtmpfs", "/dev")?;
    mount_new("proc", "/proc")
}

fn mount_new(kind: &str, path: &str) -> Result<()> {
    fs::create_dir(path)
        .and_then(|()| Ok(mount(kind, path, kind, MountFlags::NOSUID, None)?))
        .to(format_args!("mount {kind}, which the guest kernel must provide"))
}
