//! A virtual machine's clock, randomness, network and disks.

use crate::boot::Transport;
use crate::{Failure, files};
use awf_protocol::message::{Disk, FromGuest, Machine, Troubles};
use awf_protocol::{Link, Stream};
use awf_sys::net::Interface;
use awf_sys::view::Overlay;
use awf_sys::{Context, Ids, Result, chain, mount};
use rustix::mount::MountAttrFlags;
use rustix::time::{ClockId, Timespec};
use std::ffi::OsString;
use std::io::{BufWriter, Write};
use std::sync::mpsc;
use std::time::SystemTime;

pub struct Prepared {
    pub user: Ids,
    export: mpsc::Sender<Vec<OsString>>,
}

impl Prepared {
    pub fn new(machine: Machine, transport: Transport, link: Link<FromGuest>) -> Result<Self> {
        let now = machine.clock.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let now = Timespec::try_from(now).map_err(std::io::Error::other).to("read the time")?;
        rustix::time::clock_settime(ClockId::Realtime, now).to("set the clock")?;
        awf_sys::kvm::seed_randomness(&machine.seed)?;
        rustix::system::sethostname(b"awf").to("set the host name")?;

        let ethernet = Interface::named("eth0")?;
        ethernet.set_address(machine.address, machine.prefix)?;
        ethernet.route_everything_via(machine.gateway)?;

        for disk in &machine.disks {
            mount_disk(disk).to(format_args!("use the {}", disk.name))?;
        }
        if let Some(at) = &machine.host_files {
            files::mount(transport.connect(awf_protocol::FILES_PORT)?, at)?;
        }
        // This thread stays behind in the mount namespace where the layers can be seen.
        let (export, asked) = mpsc::channel();
        std::thread::spawn(move || {
            asked.recv().map(|only| send_changes(&machine.trees, only, &link))
        });
        machine.view.as_ref().map(mount::enter).transpose()?;
        Ok(Self { user: machine.user, export })
    }

    pub fn export(&self, only: Vec<OsString>) -> std::result::Result<(), Failure> {
        Ok(self.export.send(only)?)
    }
}

fn mount_disk(disk: &Disk) -> std::io::Result<()> {
    // Zeroing the inode tables of a sparse scratch disk would only fill the host's disk.
    let mode = if disk.writable { "noinit_itable" } else { "ro" };
    let options = [("source", disk.device.as_str()), (mode, "")];
    let mounted = mount::new(&disk.filesystem, &options, MountAttrFlags::empty())?;
    std::fs::create_dir_all(&disk.mount_point)?;
    mount::attach(mounted, awf_sys::fs::locate(&disk.mount_point)?)
}

fn send_changes(trees: &[Overlay], only: Vec<OsString>, link: &Link<FromGuest>) {
    let layers = |tree: &Overlay| awf_changes::Overlay {
        upper: tree.upper(),
        lowers: tree.lowers(),
        xattrs: awf_changes::Xattrs::Trusted,
        is_local: false,
        only: only.iter().map(Into::into).collect(),
    };
    for tree in trees.iter().filter(|tree| !tree.upper().exists()) {
        // The run died before this layer was made, so it has no changes. A failure shows below.
        let _ = create_empty_layers(tree);
    }
    let overlays: Vec<_> = trees.iter().map(layers).collect();
    let mut stream = BufWriter::with_capacity(128 << 10, link.outgoing(Stream::Changes));
    let exported = awf_changes::export(&overlays, &mut stream).map_err(Failure::from);
    if let Err(error) = exported.and_then(|()| Ok(stream.flush()?)) {
        // Without a connection there is nobody to tell.
        let _ = link.send(&FromGuest::Failed(chain(&*error)));
    }
}

fn create_empty_layers(tree: &Overlay) -> std::io::Result<()> {
    tree.lowers().iter().chain([&tree.upper()]).try_for_each(std::fs::create_dir_all)?;
    std::fs::set_permissions(tree.upper(), std::fs::metadata(&tree.layers[0])?.permissions())
}

/// Writes everything to disk, and says what the machine ran short of.
pub fn settle() -> Troubles {
    rustix::fs::sync();
    Troubles {
        out_of_memory: awf_sys::cgroup::memory_kills("/proc/vmstat") > 0,
        out_of_disk: rustix::fs::statvfs("/").is_ok_and(|disk| disk.f_bavail < disk.f_blocks / 200),
        lost_host_files: files::IS_LOST.load(std::sync::atomic::Ordering::Relaxed),
        ..Troubles::default()
    }
}
