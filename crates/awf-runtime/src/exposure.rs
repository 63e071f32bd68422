//! A confined process that holds what a guest may see of the host. It is the guest itself on the
//! host's kernel, and the file server for a virtual machine.

use crate::host_view::Layering;
use crate::{Result, SUPERVISOR, Sandbox};
use awf_sys::Ids;
use awf_sys::caller::Privilege;
use awf_sys::launch::{Identity, Launch};
use awf_sys::seccomp::Profile;
use awf_sys::userns::IdMap;
use awf_sys::view::{Bind, Source, View};
use awf_workspace::Tree;
use std::path::PathBuf;

pub const SUPERVISOR_PATH: &str = "/run/awf/awf-supervisor";

/// The supervisor with `args`, in a view of the host's tools, the mounts and any live workspace.
/// With `layers`, toolchains under home are writable.
pub fn launch(sandbox: &Sandbox<'_>, args: &[&str], layers: bool) -> Result<(Launch, Layering)> {
    let user = sandbox.user()?;
    let (identity, owner) = match sandbox.caller.privilege {
        Privilege::User => (Identity::Same, None),
        Privilege::Sudo => {
            (Identity::Mapped(IdMap::Single { inside: user, host: user }, user), Some(user))
        }
        Privilege::Root => (Identity::Mapped(IdMap::Shifted, user), Some(stand_in(user)?)),
    };
    let layering = Layering {
        store: sandbox.throwaway().join("layers"),
        mounts: awf_sys::fs::mount_table()?,
        rootless: !sandbox.caller.has_root(),
        stand_in: owner.filter(|_| sandbox.caller.privilege == Privilege::Root),
    };
    let mut view = View { owner, ..View::default() };
    if let Some(host) = sandbox.host {
        host.add_to(&mut view, &layering, layers);
        let places = sandbox.masked.iter().flat_map(|path| host.places_of(path));
        places.for_each(|path| view.add(path, Source::Mask));
    }
    for tree in sandbox.live.iter().flat_map(|_| sandbox.transaction.trees()) {
        add_live(&mut view, tree, sandbox.live.unwrap_or_default(), layering.workspace_ids());
    }
    for mount in sandbox.mounts {
        let ids = layering.ids_for_roots_own(&mount.host);
        let bind = Bind { writable: mount.writable, ids, ..Bind::read_only(&mount.host) };
        view.add(&mount.guest, Source::Bind(bind));
        let inside = sandbox.masked.iter().filter_map(|path| path.strip_prefix(&mount.host).ok());
        inside.for_each(|path| view.add(mount.guest.join(path), Source::Mask));
    }
    view.add(SUPERVISOR_PATH, Source::File { mode: 0o555, contents: SUPERVISOR.into() });
    let args = args.iter().map(Into::into).collect();
    let filter = Some(Profile::default());
    Ok((Launch { program: SUPERVISOR_PATH.into(), args, view, identity, filter }, layering))
}

fn stand_in(user: Ids) -> Result<Ids> {
    let too_large = || format!("the workspace's owner {} is too large an id to map", user.uid);
    Ok(IdMap::shift(user).ok_or_else(too_large)?)
}

fn add_live(view: &mut View, tree: &Tree, protected: &[PathBuf], ids: Option<IdMap>) {
    view.add(&tree.path, Source::Bind(Bind { ids, ..Bind::writable(&tree.path) }));
    for path in protected.iter().filter(|path| path.starts_with(&tree.path)) {
        // A mount point cannot be renamed, so nothing can be put in the protected path's place.
        for parent in path.ancestors().skip(1).take_while(|parent| *parent != tree.path) {
            view.add(parent, Source::Bind(Bind { ids, ..Bind::writable(parent) }));
        }
        view.add(path, Source::Bind(Bind { ids, ..Bind::read_only(path) }));
    }
    for (path, contents) in &tree.overrides {
        view.add(tree.path.join(path), Source::Cover(contents.clone()));
    }
    for path in &tree.hidden {
        view.add(tree.path.join(path), Source::Mask);
    }
}
