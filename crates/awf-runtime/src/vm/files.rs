//! The file server, which gives a virtual machine the host's tools, mounts and a live workspace.

use crate::host_view::is_in_system;
use crate::{Result, Sandbox, exposure};
use awf_sys::Ids;
use awf_sys::launch::Launch;
use awf_sys::view::{Bind, Source, View};
use std::path::{Path, PathBuf};

/// Where the guest mounts what the server serves.
pub const MOUNT: &str = "/mnt/host";

/// The guest paths that are the host's own files.
pub fn shared(sandbox: &Sandbox<'_>) -> Vec<PathBuf> {
    let live = sandbox.live.iter().flat_map(|_| sandbox.transaction.trees());
    let mounts = sandbox.mounts.iter().map(|mount| mount.guest.clone());
    live.map(|tree| tree.path.clone()).chain(mounts).collect()
}

pub fn launch(sandbox: &Sandbox<'_>, user: Ids) -> Result<Launch> {
    let args = ["files", &user.uid.to_string(), &user.gid.to_string()];
    let (mut launch, _) = exposure::launch(sandbox, &args, false)?;
    launch.args.extend(shared(sandbox).into_iter().map(Into::into));
    let copies = sandbox.copied_trees().iter().map(|tree| &tree.path);
    for path in copies.chain([&sandbox.caller.home]) {
        // The guest has its own of these, and must not get at the real ones below /opt or /usr.
        if sandbox.host.is_some()
            && is_in_system(path)
            && path.exists()
            && !sandbox.is_mount_point(path)
        {
            launch.view.add(path, Source::Memory);
        }
    }
    sandbox.restrict_writes(&mut launch.view)?;
    Ok(launch)
}

/// Puts the shared paths in the guest's view. The server's own view decides what is writable.
pub fn add_shared(view: &mut View, sandbox: &Sandbox<'_>) {
    for path in shared(sandbox) {
        let served = Path::new(MOUNT).join(path.strip_prefix("/").unwrap_or(&path));
        view.add(path, Source::Bind(Bind::writable(served)));
    }
}
