//! Both ends of the host's files: the server on the host, and the mount in a virtual machine.

use crate::Failure;
use awf_sys::{Context, Result, mount};
use rustix::mount::{MountAttrFlags, UnmountFlags};
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

pub static IS_LOST: AtomicBool = AtomicBool::new(false);

/// Serves the first connection to the listening socket that is standard input.
pub fn serve(uid: &str, gid: &str, shared: &[OsString]) -> std::result::Result<(), Failure> {
    let export = awf_files::Export {
        owner: (uid.parse()?, gid.parse()?),
        shared: shared.iter().map(Into::into).collect(),
    };
    awf_sys::process::raise_file_limit()?;
    // The guest's kernel has applied the guest's own mask.
    rustix::process::umask(rustix::fs::Mode::empty());
    let (guest, _) = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?).accept()?;
    rustix::stdio::dup2_stdin(&guest)?;
    Ok(awf_files::serve(Path::new("/"), export, &guest, &guest)?)
}

/// Mounts what the server at the other end of `connection` serves.
pub fn mount(connection: OwnedFd, at: &Path) -> Result<()> {
    let relay = || -> io::Result<()> {
        let (device, server) =
            (File::options().read(true).write(true).open("/dev/fuse")?, File::from(connection));
        let fd = device.as_raw_fd().to_string();
        let options = [
            ("fd", fd.as_str()),
            ("rootmode", "40000"),
            ("user_id", "0"),
            ("group_id", "0"),
            ("allow_other", ""),
            ("default_permissions", ""),
        ];
        let mounted = mount::new("fuse", &options, MountAttrFlags::MOUNT_ATTR_NOATIME)?;
        let (requests, upstream) = (device.try_clone()?, server.try_clone()?);
        thread::spawn(move || pass_requests(requests, upstream));
        let mount_point = at.to_owned();
        thread::spawn(move || {
            let _ = pass_replies(server, device);
            IS_LOST.store(true, Ordering::Relaxed);
            // This fails every request, where they would wait for ever.
            rustix::mount::unmount(mount_point, UnmountFlags::FORCE)
        });
        std::fs::create_dir_all(at)?;
        mount::attach(mounted, awf_sys::fs::locate(at)?)
    };
    relay().to("mount the host's files")
}

fn pass_requests(mut device: File, mut server: File) -> io::Result<()> {
    let mut request = vec![0; awf_files::MAX_MESSAGE];
    loop {
        let length = device.read(&mut request)?;
        server.write_all(&request[..length])?;
    }
}

fn pass_replies(server: File, mut device: File) -> io::Result<()> {
    let (mut server, mut reply) = (BufReader::with_capacity(16 << 10, server), Vec::new());
    while awf_files::read_message(&mut server, &mut reply)? {
        // The kernel refuses the reply to a request whose process has been killed.
        let _ = device.write(&reply);
    }
    Ok(())
}
