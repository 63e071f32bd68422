//! A workspace, a store, and a stand-in for the runtime: a shell on an overlay in a private mount
//! namespace.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};

use awf_changes::{Overlay, Xattrs, export};
use awf_workspace::{
    ApplyOptions, Begin, CopyBack, Outcome, Run, RunInfo, Side, Store, Transaction,
};
use tempfile::TempDir;

pub struct World {
    root: TempDir,
    pub workspace: PathBuf,
    pub store: Store,
    pub xattrs: Xattrs,
    /// Whether the host reads files from the upper layer, or from the stream as for a VM.
    pub is_local: bool,
    runs: AtomicU32,
}

/// A run whose command has ended.
pub struct Guest {
    pub transaction: Transaction,
    pub stream: Vec<u8>,
    pub output: String,
    pub layers: Vec<PathBuf>,
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

impl World {
    /// A world whose workspace `setup` has filled.
    pub fn new(setup: &str) -> Self {
        let root = TempDir::new().unwrap();
        let workspace = root.path().canonicalize().unwrap().join("workspace");
        fs::create_dir(&workspace).unwrap();
        fs::create_dir(root.path().join("home")).unwrap();
        let settings = "[user]\nname = Tester\nemail = tester@example.test\n[init]\ndefaultBranch = main\n\
                        [protocol \"file\"]\nallow = always\n[maintenance]\nauto = false\n";
        fs::write(root.path().join("home/.gitconfig"), settings).unwrap();
        let store = Store::open(&root.path().join("state")).unwrap();
        let xattrs = if is_root() { Xattrs::Trusted } else { Xattrs::User };
        let world =
            Self { root, workspace, store, xattrs, is_local: true, runs: AtomicU32::new(0) };
        world.host(setup);
        world
    }

    /// A world with a repository, in whose first commit is what `setup` made.
    pub fn repository(setup: &str) -> Self {
        Self::new(&format!("git init -q; echo one >a; {setup}\ngit add -A; git commit -qm first"))
    }

    /// A path beside the workspace.
    pub fn outside(&self, name: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(name)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.workspace.join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// Runs a script in the real workspace.
    pub fn host(&self, script: &str) -> String {
        self.shell(&self.workspace, &["sh", "-ec", script])
    }

    pub fn shell(&self, directory: &Path, words: &[&str]) -> String {
        let output = Command::new(words[0])
            .args(&words[1..])
            .current_dir(directory)
            .env_clear()
            .env("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin")
            .env("HOME", self.outside("home"))
            .env("GIT_CONFIG_NOSYSTEM", "1")
            .env("OUTSIDE", self.outside(""))
            .output()
            .unwrap();
        let stdout = String::from_utf8_lossy(&output.stdout);
        assert!(
            output.status.success(),
            "{words:?}\n{stdout}{}",
            String::from_utf8_lossy(&output.stderr)
        );
        stdout.trim_end().to_owned()
    }

    pub fn begin(&self) -> Begin {
        Begin {
            run_id: format!("run-{:03}", self.runs.fetch_add(1, Ordering::Relaxed)),
            workspace: self.workspace.clone(),
            visible: vec!["/usr".into()],
            home: Some(self.outside("home")),
            ..Begin::default()
        }
    }

    pub fn guest(&self, script: &str) -> Guest {
        self.guest_with(self.begin(), script)
    }

    /// Runs a script as a guest would, up to the export of its changes.
    pub fn guest_with(&self, begin: Begin, script: &str) -> Guest {
        let transaction = self.store.begin(begin).unwrap();
        let (mut mounts, mut overlays) = (String::new(), Vec::new());
        for (number, tree) in transaction.trees().iter().enumerate() {
            let layers = self.outside(&format!("layers/{}-{number}", transaction.id()));
            let [upper, work] = ["upper", "work"].map(|name| layers.join(name));
            for directory in [&upper, &work] {
                fs::create_dir_all(directory).unwrap();
            }
            let lowers: Vec<_> = tree.layers.iter().map(|layer| layer.to_str().unwrap()).collect();
            let lowers = lowers.join(":");
            let options = match self.xattrs {
                Xattrs::Trusted => "redirect_dir=on,metacopy=off,index=off",
                Xattrs::User => "userxattr",
            };
            let [u, w, t] = [&upper, &work, &tree.path].map(|path| path.display());
            mounts += &format!(
                "mount -t overlay -o {options},volatile,lowerdir={lowers},upperdir={u},workdir={w} overlay {t}\n"
            );
            overlays.push(Overlay {
                upper,
                lowers: tree.layers.clone(),
                xattrs: self.xattrs,
                is_local: self.is_local,
                only: Vec::new(),
            });
        }
        // Of the work tree above its workspace, a guest sees only the git directory.
        if let [workspace, git] = transaction.trees()
            && let Some(root) = git.path.parent().filter(|_| git.path.ends_with(".git"))
            && let Ok(inner) = workspace.path.strip_prefix(root)
        {
            let view = self.outside(&format!("layers/{}-view", transaction.id()));
            let [view, root, inner] = [&view, root, inner].map(Path::display);
            mounts += &format!(
                "for part in .git {inner}; do mkdir -p {view}/$part; mount --bind {root}/$part {view}/$part; done
                 mount --rbind {view} {root}\n"
            );
        }
        for (name, value) in transaction.environment() {
            mounts += &format!("export {name}={value}\n");
        }
        let flags = if is_root() { "-m" } else { "-Urm" };
        let script = format!("{mounts}cd {}\n{script}", self.workspace.display());
        let output = self.shell(Path::new("/"), &["unshare", flags, "sh", "-ec", &script]);
        let mut stream = Vec::new();
        export(&overlays, &mut stream).unwrap();
        let layers = overlays.into_iter().map(|overlay| overlay.upper).collect();
        Guest { transaction, stream, output, layers }
    }

    /// A whole run with the default copy-back.
    pub fn run(&self, script: &str) -> Outcome {
        self.guest(script).finish(CopyBack::Apply)
    }

    /// A run during which the host, too, changes the workspace.
    pub fn race(&self, guest: &str, host: &str) -> Outcome {
        let guest = self.guest(guest);
        self.host(host);
        guest.finish(CopyBack::Apply)
    }

    pub fn latest(&self) -> RunInfo {
        self.store.runs().unwrap().remove(0)
    }

    pub fn reopen(&self) -> Run {
        self.store.run(&self.latest().id).unwrap()
    }

    /// `awf apply` on the latest run.
    pub fn apply(&self, paths: &[&str], take: Option<Side>) -> Outcome {
        let paths = paths.iter().map(|path| self.path(path)).collect();
        self.reopen().apply(&ApplyOptions { paths, withheld: false, take }).unwrap()
    }
}

impl Drop for World {
    fn drop(&mut self) {
        // An overlay's work directory and some tests' directories are closed to their owner.
        let _ = Command::new("chmod").args(["-R", "u+rwX"]).arg(self.root.path()).output();
    }
}

impl Guest {
    pub fn receive(&mut self) {
        self.transaction.receive(&mut self.stream.as_slice(), &self.layers).unwrap();
    }

    pub fn finish(mut self, mode: CopyBack) -> Outcome {
        self.receive();
        self.transaction.finish(mode, 0).unwrap()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub mode: u32,
    /// A file's contents or a symlink's target.
    pub bytes: Vec<u8>,
    pub mtime: (i64, i64),
}

pub type Snapshot = BTreeMap<PathBuf, Entry>;

pub fn snapshot(root: &Path) -> Snapshot {
    let (mut entries, mut queue) = (Snapshot::new(), vec![root.to_owned()]);
    while let Some(directory) = queue.pop() {
        for entry in fs::read_dir(directory).unwrap() {
            let path = entry.unwrap().path();
            let metadata = path.symlink_metadata().unwrap();
            let bytes = if metadata.is_symlink() {
                fs::read_link(&path).unwrap().into_os_string().into_encoded_bytes()
            } else if metadata.is_dir() {
                queue.push(path.clone());
                Vec::new()
            } else {
                fs::read(&path).unwrap()
            };
            let entry = Entry {
                mode: metadata.mode(),
                bytes,
                mtime: (metadata.mtime(), metadata.mtime_nsec()),
            };
            entries.insert(path.strip_prefix(root).unwrap().to_owned(), entry);
        }
    }
    entries
}

/// The snapshot without the mtimes that `forget` picks.
pub fn without_times(mut snapshot: Snapshot, forget: impl Fn(&Entry) -> bool) -> Snapshot {
    for entry in snapshot.values_mut().filter(|entry| forget(entry)) {
        entry.mtime = (0, 0);
    }
    snapshot
}

#[track_caller]
pub fn assert_same(actual: &Snapshot, expected: &Snapshot, context: &str) {
    for path in actual.keys().chain(expected.keys()) {
        assert_eq!(actual.get(path), expected.get(path), "{path:?} differs; {context}");
    }
}

/// What an undo or a second apply must reproduce. Both date what they write anew.
pub fn contents(root: &Path) -> Snapshot {
    without_times(snapshot(root), |_| true)
}
