//! The VMM's confinement and the guest's layout, as plain data.

use super::disks::{self, SCRATCH_MOUNT};
use super::vmm::{INITRAMFS, KERNEL, RUN_DIR, Shape, Start};
use super::{Planned, VirtualMachine, files, network_plan, snapshot};
use crate::keeper::{GUEST_ADDRESS, HOST_ADDRESS, LINK_PREFIX, Tap};
use crate::{Plan, Result, Sandbox, host};
use awf_protocol::message::Machine;
use awf_sys::caller::{Caller, Privilege};
use awf_sys::cgroup::{Cgroup, Limits};
use awf_sys::launch::{Identity, Launch};
use awf_sys::seccomp::Profile;
use awf_sys::userns::IdMap;
use awf_sys::view::{Bind, Overlay, Source, View};
use awf_sys::{Context, Ids};
use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::time::SystemTime;

/// What the VMM's own threads and buffers get on top of the guest's share.
const HEADROOM_MIB: u64 = 256;
const HEADROOM_CPUS: u32 = 1;
const VMM_THREADS: u32 = 256;

pub fn plan(vm: &VirtualMachine, sandbox: &Sandbox<'_>) -> Result<(Plan, Planned)> {
    let (caller, name) = (sandbox.caller, vm.vmm.name());
    let owner = vmm_user(caller);
    let (folder, noun) =
        if name == "firecracker" { ("jailer", "jail") } else { ("run", "run directory") };
    let run_dir = sandbox.work_dir.map_or_else(|| sandbox.throwaway(), Path::to_owned);
    let run_dir = run_dir.join(format!("{name}-{folder}")).join(sandbox.transaction.id());
    // A run that died may have left sockets here.
    caller.privileged(|| awf_sys::fs::remove_tree(&run_dir))??;
    for dir in [&sandbox.transaction.scratch(), &sandbox.throwaway(), &run_dir] {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(dir);
        created.to(format_args!("create {}", dir.display()))?;
    }
    disks::give(&run_dir, owner)?;

    let shares_files = !files::shared(sandbox).is_empty();
    let mut shape = Shape {
        has_file_server: shares_files || sandbox.host.is_some(),
        ..vm.shape(
            sandbox.transaction.id(),
            &sandbox.transaction.scratch(),
            sandbox.copied_trees().len(),
        )
    };
    if !sandbox.recovering {
        shape.start = vm.quickest_start(caller, &shape).unwrap_or_else(|error| {
            tracing::warn!("Booting cold, for want of a snapshot: {}", awf_sys::chain(&error));
            Start::Boot
        });
    }
    let launch = launch(vm, caller, &shape, &run_dir, &disks::initramfs(sandbox));

    let (cgroup, limits) = cgroup(vm, sandbox)?;
    let namespace_name = caller.has_root().then(|| format!("awffc-{}", sandbox.transaction.id()));
    let mut keepable = vec![
        (noun, run_dir.display().to_string()),
        ("images", sandbox.throwaway().join("images").display().to_string()),
    ];
    keepable.extend(namespace_name.clone().map(|name| ("network namespace", name)));
    let network = network_plan(sandbox, namespace_name.as_deref());
    let mut plan = Plan {
        tap: Some(Tap { owner, nft: vm.nft.clone() }),
        launches: vec![launch],
        cgroup: cgroup.clone(),
        namespace_name,
        ..Plan::new(sandbox)
    };
    if shape.has_file_server {
        plan.launches.push(files::launch(sandbox, guest_user(sandbox)?)?);
    }
    plan.run_dir = sandbox.work_dir.map(|_| run_dir.clone());
    let base = Planned::new(shape, run_dir, owner);
    Ok((plan, Planned { cgroup, limits, network, keepable, shares_files, ..base }))
}

pub fn vmm_user(caller: &Caller) -> Ids {
    if caller.privilege == Privilege::Root { IdMap::NOBODY } else { caller.ids }
}

pub fn launch(
    vm: &VirtualMachine,
    caller: &Caller,
    shape: &Shape,
    run_dir: &Path,
    initramfs: &Path,
) -> Launch {
    let owner = vmm_user(caller);
    let mut view = View { owner: caller.has_root().then_some(owner), ..View::default() };
    if let Start::Restore(files) = &shape.start {
        for (name, file) in snapshot::FILES.iter().zip(&**files) {
            view.add(Path::new("/").join(name), file.source());
        }
    } else {
        view.add(KERNEL, vm.kernel.source());
        view.add(INITRAMFS, Source::Bind(Bind::read_only(initramfs)));
    }
    view.add(RUN_DIR, Source::Bind(Bind::writable(run_dir)));
    for disk in &shape.disks {
        view.add(&disk.path, disk.source.clone());
    }
    let mut launch = Launch {
        program: vm.vmm.name().into(),
        args: Vec::new(),
        view,
        identity: if caller.has_root() { Identity::User(owner) } else { Identity::Same },
        filter: Some(Profile::default()),
    };
    vm.vmm.complete(shape, &mut launch);
    launch
}

/// Adds devices to a VMM's view. Root makes nodes of the VMM's own, so it needs no group.
pub fn add_devices(launch: &mut Launch, devices: &[&str]) {
    let source = if launch.view.owner.is_some() { Source::OwnDevice } else { Source::Device };
    for device in devices {
        launch.view.add(device, source.clone());
    }
}

fn cgroup(vm: &VirtualMachine, sandbox: &Sandbox<'_>) -> Result<(Option<Cgroup>, Limits)> {
    let (vcpus, memory_mib) = (vm.settings.vcpus, vm.settings.memory_mib);
    let wanted = Limits {
        memory_bytes: Some((u64::from(memory_mib) + HEADROOM_MIB) << 20),
        cpus: Some(vcpus + HEADROOM_CPUS),
        pids: Some(vcpus + VMM_THREADS),
    };
    let hierarchy = host::cgroups(sandbox.caller)?;
    let limits = hierarchy.as_ref().map(|found| found.enforceable(wanted)).unwrap_or_default();
    if limits != wanted {
        let kinds = [
            ("memory", limits.memory_bytes.is_none()),
            ("CPU", limits.cpus.is_none()),
            ("pid", limits.pids.is_none()),
        ];
        let missing: Vec<_> = kinds.iter().filter(|kind| kind.1).map(|kind| kind.0).collect();
        tracing::info!(
            "[{}] No cgroup is delegated for {} limits on the VMM; the guest is held to its \
             {vcpus} vCPUs and {memory_mib} MiB",
            vm.vmm.name(),
            missing.join(", "),
        );
    }
    let group = format!("awf-{}", vm.vmm.name());
    Ok((
        hierarchy.map(|found| Cgroup::plan(&found, &group, sandbox.transaction.id(), wanted)),
        limits,
    ))
}

pub fn guest_user(sandbox: &Sandbox<'_>) -> Result<Ids> {
    Ok(ordinary(sandbox.user()?))
}

/// Inside a virtual machine root is the supervisor's alone.
pub fn ordinary(Ids { uid, gid }: Ids) -> Ids {
    let ordinary = |id| if id == 0 { 1000 } else { id };
    Ids { uid: ordinary(uid), gid: ordinary(gid) }
}

pub fn machine(sandbox: &Sandbox<'_>, shape: &Shape) -> Result<Machine> {
    let user = guest_user(sandbox)?;
    let scratch = Path::new(SCRATCH_MOUNT);
    let lower = if sandbox.host.is_some() { files::MOUNT } else { disks::ROOT_MOUNT };
    let root =
        Overlay { layers: vec![lower.into()], store: scratch.join("root"), ..Overlay::default() };
    let mut view = View { root: Some(root), owner: Some(user), entries: Vec::new() };
    for (path, name) in sandbox.private_directories() {
        // The host's toolchains lie below these, and the root's own layer takes the writes.
        let is_served = sandbox.host.is_some();
        view.add(
            path,
            if is_served { Source::Directory } else { Source::Scratch(scratch.join(name)) },
        );
    }
    // Lists of certificates lie here, and would be written to the scratch disk before each exit.
    view.add("/run/awf", Source::Memory);
    files::add_shared(&mut view, sandbox);
    let mut trees = Vec::new();
    for (index, tree) in sandbox.copied_trees().iter().enumerate() {
        let overlay = Overlay {
            layers: vec![disks::tree_mount(index).into()],
            store: scratch.join(format!("tree-{index}")),
            patches: sandbox.patches(tree),
            ..Overlay::default()
        };
        view.add(&tree.path, Source::Overlay(overlay.clone()));
        trees.push(overlay);
    }
    sandbox.furnish(&mut view, user)?;
    let disks: Vec<_> =
        shape.disks.iter().enumerate().map(|(index, disk)| disk.in_guest(index)).collect();
    for disk in &disks {
        // Only root can open them. They are there for programs that look.
        view.add(&disk.device, Source::Device);
    }
    let mut seed = [0; 32];
    rustix::rand::getrandom(&mut seed, rustix::rand::GetRandomFlags::empty()).to("draw a seed")?;
    Ok(Machine {
        clock: SystemTime::now(),
        seed,
        address: GUEST_ADDRESS,
        prefix: LINK_PREFIX,
        gateway: HOST_ADDRESS,
        disks,
        host_files: shape.has_file_server.then(|| files::MOUNT.into()),
        view: (!sandbox.recovering).then_some(view),
        trees,
        user,
    })
}
