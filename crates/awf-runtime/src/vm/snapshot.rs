//! Warm start: a guest that has booted and been told nothing, saved once and restored for each run.
//!
//! It is taken from a machine of its own, whose disks are empty placeholders.

use super::{Planned, Shape, Start, VirtualMachine, disks, plan};
use crate::artifact::{self, Declared, READ, Verified, Verifier};
use crate::keeper::Tap;
use crate::{Cleanup, Keeper, Plan, Result};
use awf_sys::Context;
use awf_sys::caller::Caller;
use awf_sys::fs::remove_tree;
use awf_sys::view::{Bind, Source};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, BufRead, BufReader};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// The machine's state and its memory, as the VMM names them.
pub const FILES: [&str; 2] = ["state", "memory"];
const DIGESTS: &str = "digests";
const KEPT: usize = 4;

/// Where snapshots are kept, and where their verified digests are remembered.
#[derive(Clone, Debug)]
pub struct Snapshots {
    pub dir: PathBuf,
    pub verified: PathBuf,
}

impl Snapshots {
    /// The snapshot for a machine of this shape. One that is missing or damaged is taken anew.
    pub(super) fn obtain(
        &self,
        vm: &VirtualMachine,
        caller: &Caller,
        shape: &Shape,
    ) -> Result<[Verified; 2]> {
        let dir = self.dir.join(key(vm, shape).to("identify this host's processor")?);
        match self.open(&dir, caller) {
            Ok(files) => return Ok(files),
            Err(problem) if dir.exists() => {
                tracing::warn!("Replacing the warm-start snapshot: {problem}");
                remove_tree(&dir)?;
            }
            Err(_) => tracing::info!("Taking a snapshot of an idle guest, for warm starts"),
        }
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.dir);
        created.to(format_args!("create {}", self.dir.display()))?;
        self.remove_oldest()?;
        take(vm, caller, shape, &dir)?;
        self.open(&dir, caller)
    }

    fn open(&self, dir: &Path, caller: &Caller) -> Result<[Verified; 2]> {
        let digests = fs::read_to_string(dir.join(DIGESTS)).to("read its digests")?;
        let verifier = Verifier { caller, memory: self.verified.clone() };
        let mut digests = digests.lines().map(str::to_owned);
        let [state, memory] = FILES.map(|name| {
            let declared = Declared {
                name: format!("its {name} file"),
                path: Some(dir.join(name)),
                sha256: digests.next(),
                sha256_flag: "its digest".into(),
                ..Declared::default()
            };
            verifier.verify_by(&declared, READ, artifact::sparse_sha256)
        });
        Ok([state?, memory?])
    }

    fn remove_oldest(&self) -> awf_sys::Result<()> {
        let entries = fs::read_dir(&self.dir).to("list the snapshots")?.flatten();
        // Drafts belong to keepers that are still at work.
        let mut all: Vec<_> = (entries.filter(|entry| entry.path().extension().is_none()))
            .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
            .collect();
        all.sort();
        all.iter().rev().skip(KEPT - 1).try_for_each(|(_, dir)| remove_tree(dir))
    }
}

/// A digest of all that a snapshot depends on.
fn key(vm: &VirtualMachine, shape: &Shape) -> io::Result<String> {
    let lines = BufReader::new(File::open("/proc/cpuinfo")?).lines().map_while(io::Result::ok);
    let varies = |line: &String| line.starts_with("cpu MHz") || line.starts_with("bogomips");
    let processor: Vec<_> = lines.take_while(|l| !l.is_empty()).filter(|l| !varies(l)).collect();
    let disks: Vec<_> = shape.disks.iter().map(|disk| &disk.id).collect();
    let inputs = (
        env!("CARGO_PKG_VERSION"),
        [vm.vmm.snapshot_identity(), Some(vm.kernel.sha256()), Some(vm.supervisor.sha256())],
        (shape.vcpus, shape.memory_mib, disks),
        (processor, rustix::system::uname().release().to_owned()),
    );
    artifact::sha256(format!("{inputs:?}").as_bytes())
}

fn take(vm: &VirtualMachine, caller: &Caller, shape: &Shape, dir: &Path) -> Result<()> {
    let draft = dir.with_extension(&shape.id);
    let (run_dir, initramfs) = (draft.join("run"), draft.join("initramfs"));
    let (owner, placeholder) = (plan::vmm_user(caller), draft.join("placeholder"));
    let disks = shape.disks.iter().map(|disk| {
        disk.backed_by(Source::Bind(Bind {
            writable: disk.writable,
            ..Bind::read_only(&placeholder)
        }))
    });
    let shape = Shape {
        id: "snapshot".into(),
        disks: disks.collect(),
        has_file_server: false,
        start: Start::ForSnapshot,
        ..*shape
    };
    let plan = Plan {
        tap: Some(Tap { owner, nft: vm.nft.clone() }),
        launches: vec![plan::launch(vm, caller, &shape, &run_dir, &initramfs)],
        throwaway: draft.clone(),
        ..Plan::default()
    };
    // From here on the keeper removes the draft, however this process ends.
    let (keeper, _) = Keeper::start(caller, plan)?;
    let planned = Planned::new(shape, run_dir, owner);
    let taken = (|| {
        fs::create_dir_all(&planned.run_dir).to("create a run directory")?;
        disks::give(&planned.run_dir, owner)?;
        disks::create_placeholder(&placeholder, owner)?;
        disks::write_initramfs(vm, &initramfs, owner)?;
        boot_and_save(vm, &planned, &keeper)?;
        Ok(publish(&planned.run_dir, &draft.join("done"), dir, caller).to("store the snapshot")?)
    })();
    keeper.finish(Cleanup::default()).and(taken)
}

fn boot_and_save(vm: &VirtualMachine, planned: &Planned, keeper: &Keeper) -> Result<()> {
    let (running, listener) = vm.launch(planned, keeper)?;
    let api = vm.api(&running);
    let saved = vm.vmm.boot(&planned.shape, &api).and_then(|()| {
        let mut guest = api.await_guest(listener)?;
        awf_protocol::expect_greeting(&mut guest)?;
        vm.vmm.save(&api)
    });
    keeper.stop(0, Duration::ZERO)?;
    running.recorder.finish();
    saved
}

fn publish(from: &Path, staging: &Path, dir: &Path, caller: &Caller) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(staging)?;
    let mut digests = String::new();
    for name in FILES {
        let file = File::open(from.join(name))?;
        std::os::unix::fs::fchown(&file, Some(caller.ids.uid), Some(caller.ids.gid))?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        digests += &(artifact::sparse_sha256(&file)? + "\n");
        fs::rename(from.join(name), staging.join(name))?;
    }
    fs::write(staging.join(DIGESTS), digests)?;
    match fs::rename(staging, dir) {
        // Another run was quicker.
        Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => Ok(()),
        renamed => renamed,
    }
}
