//! The one view of the host's tools: system directories, part of `/etc`, and toolchains.

mod toolchains;

use awf_sys::Ids;
use awf_sys::fs::Mounted;
use awf_sys::userns::IdMap;
use awf_sys::view::{Bind, Overlay, Source, View};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::path::{Path, PathBuf};

pub(crate) const SYSTEM: [&str; 9] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32", "/opt", "/nix/store"];

/// What programs need from `/etc` to load and to verify certificates. A `*` ends a prefix.
const ETC: &[&str] = &[
    "alternatives",
    "ca-certificates",
    "crypto-policies",
    "fonts",
    "java*",
    "ld.so.cache",
    "localtime",
    "maven/logging",
    "maven/m2.conf",
    "mime.types",
    "os-release",
    "perl",
    "pki/ca-trust",
    "pki/java",
    "pki/tls/cert.pem",
    "pki/tls/certs",
    "pki/tls/openssl.cnf",
    "protocols",
    "python3*",
    "services",
    "ssl/cert.pem",
    "ssl/certs",
    "ssl/openssl.cnf",
    "terminfo",
];

/// Files under the system directories in which tools keep credentials.
const SYSTEM_CREDENTIALS: [&str; 4] = [
    "/usr/etc/npmrc",
    "/usr/local/etc/npmrc",
    "/usr/local/etc/gitconfig",
    "/usr/local/etc/pip.conf",
];

/// File systems that can be mounted with other owners.
const ID_MAPPABLE: [&str; 8] = ["ext4", "xfs", "btrfs", "tmpfs", "f2fs", "zfs", "bcachefs", "vfat"];

/// The part of the host that a guest may see. The default is nothing.
#[derive(Debug, Default)]
pub struct HostView {
    system: Vec<(PathBuf, Source)>,
    tools: toolchains::Toolchains,
}

/// Where a view's writable layers go, and who they are for.
pub(crate) struct Layering {
    pub store: PathBuf,
    pub mounts: Vec<Mounted>,
    pub rootless: bool,
    /// The host ids that stand in for root's, if root is the caller.
    pub stand_in: Option<Ids>,
}

impl HostView {
    pub fn survey(
        home: &Path,
        workspace: &Path,
        environment: &BTreeMap<OsString, OsString>,
    ) -> Self {
        let etc = fs::read_dir("/etc").into_iter().flatten().flatten().map(|entry| entry.path());
        let has_prefix = |path: &PathBuf| {
            let name = path.file_name().unwrap_or_default().as_encoded_bytes();
            ETC.iter()
                .filter_map(|item| item.strip_suffix('*'))
                .any(|p| name.starts_with(p.as_bytes()))
        };
        let named = ETC.iter().map(|item| Path::new("/etc").join(item));
        let paths = SYSTEM.iter().map(PathBuf::from).chain(named).chain(etc.filter(has_prefix));
        let mut system: Vec<_> = paths.filter_map(mirror).collect();
        let mask = |path: &Path| (path.to_owned(), Source::Mask);
        system.extend(SYSTEM_CREDENTIALS.iter().map(|path| mask(path.as_ref())));
        if is_in_system(home) {
            // The private home covers it under its usual name, but not under a symlink's target.
            system.extend(home.canonicalize().ok().filter(|real| real != home).map(|r| mask(&r)));
        }
        Self { system, tools: toolchains::find(home, workspace, environment) }
    }

    /// Variables that make the tools resolve as they do outside.
    pub fn environment(&self) -> &[(OsString, OsString)] {
        &self.tools.environment
    }

    /// The paths that are visible.
    pub fn roots(&self) -> Vec<PathBuf> {
        let system = self.system.iter().filter(|(_, source)| !matches!(source, Source::Mask));
        let tools = self.tools.roots.iter().map(|root| &root.path);
        system.map(|(path, _)| path).chain(tools).cloned().collect()
    }

    /// Where a canonical host path appears in the view.
    pub(crate) fn places_of(&self, real: &Path) -> Vec<PathBuf> {
        let tools = self.tools.roots.iter();
        let places =
            tools.filter_map(|root| Some(root.path.join(real.strip_prefix(&root.real).ok()?)));
        places.chain(is_in_system(real).then(|| real.to_owned())).collect()
    }

    /// Without `layers`, everything is read-only.
    pub(crate) fn add_to(&self, view: &mut View, layering: &Layering, layers: bool) {
        for (path, source) in &self.system {
            view.add(path, source.clone());
        }
        for (index, root) in self.tools.roots.iter().enumerate() {
            let ids = layering.ids_for_roots_own(&root.path).filter(|_| root.personal);
            let source = if layers && root.personal && layering.can_layer(&root.path) {
                Source::Overlay(Overlay {
                    layers: vec![root.path.clone().into()],
                    ids,
                    store: layering.store.join(index.to_string()),
                    rootless: layering.rootless,
                    volatile: true,
                    patches: Vec::new(),
                })
            } else {
                Source::Bind(Bind { ids, ..Bind::read_only(&root.path) })
            };
            view.add(&root.path, source);
        }
        for path in &self.tools.credentials {
            view.add(path, Source::Mask);
        }
    }
}

impl Layering {
    /// An overlay shows nothing that is mounted below its lower directory.
    pub fn can_layer(&self, dir: &Path) -> bool {
        dir.is_dir() && !self.mounts.iter().any(|m| m.path.starts_with(dir) && m.path != dir)
    }

    pub fn can_map(&self, path: &Path) -> bool {
        let holders = self.mounts.iter().filter(|mount| path.starts_with(&mount.path));
        let holder = holders.max_by_key(|mount| mount.path.components().count());
        holder.is_some_and(|mount| ID_MAPPABLE.contains(&mount.kind.as_str()))
    }

    /// The map under which the workspace's owner is the guest's user.
    pub fn workspace_ids(&self) -> Option<IdMap> {
        self.stand_in.map(|_| IdMap::Shifted)
    }

    /// The map under which root's own files at `path` belong to the guest's user.
    pub fn ids_for_roots_own(&self, path: &Path) -> Option<IdMap> {
        let host = self.stand_in.filter(|_| self.can_map(path))?;
        let is_shifted_root = IdMap::shift(Ids::ROOT) == Some(host);
        Some(if is_shifted_root {
            IdMap::Shifted
        } else {
            IdMap::Single { inside: Ids::ROOT, host }
        })
    }
}

pub(crate) fn is_in_system(path: &Path) -> bool {
    SYSTEM.iter().any(|dir| path.starts_with(dir))
}

/// A system path as it is: the same link if that leads into the view, else read-only contents.
pub(crate) fn mirror(path: PathBuf) -> Option<(PathBuf, Source)> {
    let source = match fs::read_link(&path) {
        Ok(link) if is_in_system(&path.canonicalize().ok()?) => Source::Symlink(link),
        Err(error) if error.kind() != std::io::ErrorKind::InvalidInput => return None,
        _ => Source::Bind(Bind::read_only(&path)),
    };
    Some((path, source))
}
