//! What a run asks of its runtime.

use crate::HostView;
use awf_gateway::Endpoint;
use awf_sys::caller::Caller;
use awf_sys::view::{Patch, Source, View};
use awf_sys::{Context, Ids};
use awf_workspace::{Transaction, Tree};
use std::fmt::Write;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

pub struct Sandbox<'a> {
    pub caller: &'a Caller,
    pub transaction: &'a mut Transaction,
    /// Only read the changes that this run left behind earlier.
    pub recovering: bool,
    /// If there are any, only the changes at and below these relative paths are read.
    pub only: &'a [PathBuf],
    /// Share the real workspace, with these paths in it read-only.
    pub live: Option<&'a [PathBuf]>,
    pub host: Option<&'a HostView>,
    pub mounts: &'a [Mount],
    /// If given, the only paths of the workspace and the mounts that the guest may write.
    pub allow_write: Option<&'a [PathBuf]>,
    /// Host paths that the guest must not see, wherever they lie.
    pub masked: &'a [PathBuf],
    pub files: &'a [GuestFile],
    pub hosts: &'a [(Ipv4Addr, String)],
    pub nameserver: Option<Ipv4Addr>,
    pub endpoints: &'a [Endpoint],
    pub local_ranges: &'a [(Ipv4Addr, u8)],
    pub work_dir: Option<&'a Path>,
    pub memory_limit: Option<u64>,
    pub max_processes: u32,
    pub allow_user_namespaces: bool,
}

#[derive(Clone, Debug)]
pub struct GuestFile {
    pub path: PathBuf,
    pub mode: u32,
    pub contents: Vec<u8>,
}

/// A host path that the guest sees directly.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub host: PathBuf,
    pub guest: PathBuf,
    pub writable: bool,
}

/// The part of a run's record that is of no use after the run.
pub(crate) fn throwaway(record: &Path) -> PathBuf {
    record.join("work")
}

/// Who the agent acts for: the caller or, if that is root, the workspace's owner.
pub(crate) fn user(caller: &Caller, workspace: &Path) -> awf_sys::Result<Ids> {
    if caller.ids.uid != 0 {
        return Ok(caller.ids);
    }
    Ok(Ids::owner_of(&workspace.metadata().to("read the workspace's owner")?))
}

impl<'a> Sandbox<'a> {
    /// A sandbox that runs no command and reaches nothing.
    pub fn for_recovery(caller: &'a Caller, transaction: &'a mut Transaction) -> Self {
        Self {
            caller,
            transaction,
            recovering: true,
            only: &[],
            live: None,
            host: None,
            mounts: &[],
            allow_write: None,
            masked: &[],
            files: &[],
            hosts: &[],
            nameserver: None,
            endpoints: &[],
            local_ranges: &[],
            work_dir: None,
            memory_limit: None,
            max_processes: 0,
            allow_user_namespaces: false,
        }
    }

    pub(crate) fn workspace(&self) -> &Path {
        &self.transaction.trees()[0].path
    }

    /// The trees whose changes come back as a change set.
    pub(crate) fn copied_trees(&self) -> &[Tree] {
        if self.live.is_some() { &[] } else { self.transaction.trees() }
    }

    /// The directories that start empty and are thrown away, each with a name for its store.
    pub(crate) fn private_directories(&self) -> impl Iterator<Item = (&Path, &str)> {
        let all = [
            ("/tmp".as_ref(), "tmp"),
            ("/var/tmp".as_ref(), "var-tmp"),
            (&*self.caller.home, "home"),
        ];
        all.into_iter().filter(|(path, _)| !self.is_mount_point(path))
    }

    pub(crate) fn is_mount_point(&self, path: &Path) -> bool {
        self.mounts.iter().any(|mount| mount.guest == path)
    }

    /// The paths of a tree that the guest sees with other contents. Mount points are among them,
    /// so that making those is no change.
    pub(crate) fn patches(&self, tree: &Tree) -> Vec<Patch> {
        let mut patches: Vec<_> = (tree.overrides.iter().cloned())
            .map(|(path, contents)| Patch { path, contents: Some(contents) })
            .collect();
        for mount in self.mounts.iter().filter(|mount| mount.guest.symlink_metadata().is_err()) {
            patches.extend(mount.guest.strip_prefix(&tree.path).map(
                |path| match mount.host.is_dir() {
                    true => Patch { path: path.join("absent"), contents: None },
                    false => Patch { path: path.to_owned(), contents: Some(Vec::new()) },
                },
            ));
        }
        patches
    }

    pub(crate) fn restrict_writes(&self, view: &mut View) -> awf_sys::Result<()> {
        let Some(allowed) = self.allow_write else { return Ok(()) };
        let trees = self.transaction.trees().iter().map(|tree| &tree.path);
        let roots: Vec<_> = trees.chain(self.mounts.iter().map(|mount| &mount.guest)).collect();
        let is_restricted = |path: &Path| {
            roots.iter().any(|root| path.starts_with(root))
                && !allowed.iter().any(|open| path.starts_with(open))
        };
        let (table, mut mounted) = (awf_sys::fs::mount_table()?, Vec::new());
        for entry in &view.entries {
            if let Source::Bind(bind) = &entry.source {
                let below = table.iter().filter_map(|m| m.path.strip_prefix(&bind.path).ok());
                mounted.extend(below.map(|path| entry.path.join(path)));
            }
            if matches!(entry.source, Source::Bind(_) | Source::Overlay(_)) {
                mounted.push(entry.path.clone());
            }
        }
        let frozen = mounted.iter().filter(|path| is_restricted(path));
        frozen.for_each(|path| view.add(path.components().as_path(), Source::Freeze));
        allowed.iter().for_each(|path| view.add(path, Source::Spare));
        Ok(())
    }

    pub(crate) fn throwaway(&self) -> PathBuf {
        throwaway(self.transaction.dir())
    }

    pub(crate) fn user(&self) -> awf_sys::Result<Ids> {
        user(self.caller, self.workspace())
    }

    /// Adds what every guest has, whatever its root holds.
    pub(crate) fn furnish(&self, view: &mut View, user: Ids) -> awf_sys::Result<()> {
        self.restrict_writes(view)?;
        view.add_kernel_interfaces();
        if !self.workspace().starts_with("/workspace") {
            view.add("/workspace", Source::Alias(self.workspace().to_owned()));
        }
        let own = self.system_files(user).map(|(path, text)| GuestFile {
            path: path.into(),
            mode: 0o644,
            contents: text.into_bytes(),
        });
        for GuestFile { path, mode, contents } in own.into_iter().chain(self.files.iter().cloned())
        {
            // A workspace or a mount at such a place keeps its own files.
            let mounts = self.mounts.iter().map(|mount| mount.guest.as_path());
            if !mounts.chain([self.workspace()]).any(|root| path.starts_with(root)) {
                view.add(path, Source::File { mode, contents: contents.into() });
            }
        }
        Ok(())
    }

    fn system_files(&self, Ids { uid, gid }: Ids) -> [(&'static str, String); 6] {
        let name = match self.caller.name.to_string_lossy() {
            name if (uid == 0) == (name == "root") => name,
            _ => "awf".into(),
        };
        let home = self.caller.home.display();
        let mut passwd = format!("{name}:x:{uid}:{gid}::{home}:/bin/sh\n");
        let mut group = format!("{name}:x:{gid}:\n");
        for (other, id) in [("root", 0), ("nobody", 65534)] {
            if id != uid {
                let _ = writeln!(passwd, "{other}:x:{id}:{id}::/nonexistent:/bin/false");
            }
            if id != gid {
                let _ = writeln!(group, "{other}:x:{id}:");
            }
        }
        let mut hosts = String::from("127.0.0.1 localhost awf\n");
        hosts.extend(self.hosts.iter().map(|(address, name)| format!("{address} {name}\n")));
        let resolver = self.nameserver.map_or_else(
            || "# The guest has no DNS. The proxy resolves allowed names.\n".to_owned(),
            |address| format!("nameserver {address}\n"),
        );
        [
            ("/etc/passwd", passwd),
            ("/etc/group", group),
            ("/etc/hosts", hosts),
            ("/etc/hostname", "awf\n".into()),
            ("/etc/resolv.conf", resolver),
            ("/etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n".into()),
        ]
    }
}
