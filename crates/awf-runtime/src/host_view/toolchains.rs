//! Finds the toolchains and package caches that lie outside the system directories.

use super::is_in_system;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Component, Path, PathBuf};

/// Directories under home that hold only programs and downloaded packages.
const UNDER_HOME: &[&str] = &[
    ".asdf",
    ".bun/bin",
    ".bun/install",
    ".cache/go-build",
    ".cache/ms-playwright",
    ".cache/node",
    ".cache/pip",
    ".cache/uv",
    ".cache/yarn",
    ".deno/bin",
    ".gradle/caches/modules-2",
    ".gradle/wrapper",
    ".local/lib",
    ".local/pipx",
    ".local/share/claude/versions",
    ".local/share/fnm",
    ".local/share/mise/installs",
    ".local/share/pipx",
    ".local/share/pnpm",
    ".local/share/uv/python",
    ".local/share/uv/tools",
    ".m2/repository",
    ".npm/_cacache",
    ".npm/_npx",
    ".rbenv",
    ".sdkman/candidates",
    ".volta",
    "go/pkg/mod",
];

/// Toolchains that a variable can move, each with its usual place under home, if it has one.
const MOVABLE: &[(&str, Option<&str>)] = &[
    ("RUSTUP_HOME", Some(".rustup")),
    ("PYENV_ROOT", Some(".pyenv")),
    ("NVM_DIR", Some(".nvm")),
    ("GOROOT", None),
    ("JAVA_HOME", None),
    ("RUNNER_TOOL_CACHE", None),
    ("VIRTUAL_ENV", None),
];

/// Variables that choose among installed versions, or the language of messages.
const CHOICES: [&str; 6] =
    ["RUSTUP_TOOLCHAIN", "PYENV_VERSION", "RBENV_VERSION", "LANG", "LC_ALL", "TZ"];

/// What a `bin` directory's programs expect to find beside it.
const BESIDE_BIN: [&str; 6] = ["lib", "lib64", "libexec", "include", "share", "pyvenv.cfg"];

/// Files within a toolchain in which its package manager may keep credentials.
const CREDENTIALS: [&str; 4] = ["etc/npmrc", ".npmrc", "pip.conf", ".netrc"];

/// Where a version manager's root keeps its versions, whether or not they are on `PATH`.
const VERSIONS: [&str; 6] =
    ["versions", "versions/node", "installs/nodejs", "node", "node-versions", "tools/image/node"];

#[derive(Debug, Default)]
pub struct Toolchains {
    pub roots: Vec<Root>,
    pub credentials: Vec<PathBuf>,
    pub environment: Vec<(OsString, OsString)>,
}

#[derive(Debug)]
pub struct Root {
    pub path: PathBuf,
    /// The same without symlinks.
    pub real: PathBuf,
    /// The caller's own, as opposed to the machine's. The guest may write to a copy.
    pub personal: bool,
}

pub fn find(home: &Path, workspace: &Path, host: &BTreeMap<OsString, OsString>) -> Toolchains {
    let variable = |name: &str| host.get(OsStr::new(name));
    let directory = |name: &str| variable(name).map(PathBuf::from).filter(|dir| dir.is_absolute());
    let mut paths: Vec<PathBuf> = UNDER_HOME.iter().map(|dir| home.join(dir)).collect();
    for (name, usual) in MOVABLE {
        paths.extend(directory(name).or(usual.map(|dir| home.join(dir))));
    }
    let cargo = directory("CARGO_HOME").unwrap_or_else(|| home.join(".cargo"));
    paths.extend(["bin", "registry", "git/checkouts", "git/db"].map(|part| cargo.join(part)));
    paths.extend(Some(cargo.join("config.toml")).filter(|file| holds_no_credential(file)));

    // The guest lacks the directories that a `..` passes through.
    let direct = |dir: PathBuf| match dir.components().any(|part| part == Component::ParentDir) {
        true if dir.is_absolute() => dir.canonicalize().unwrap_or(dir),
        _ => dir,
    };
    let search = variable("PATH").into_iter().flat_map(std::env::split_paths);
    let search: Vec<PathBuf> = search.map(direct).collect();
    let real_home = home.canonicalize().unwrap_or_else(|_| home.to_owned());
    // A path is judged by where it leads.
    let passes = |path: &Path, test: &dyn Fn(&Path) -> bool| {
        path.canonicalize().is_ok_and(|real| test(&real))
    };
    let is_specific = |path: &PathBuf| passes(path, &|real| !holds_private_data(real, &real_home));
    // Home and ~/.local are not one toolchain's prefix, and nor is the top of the file system.
    let is_prefix = |real: &Path| !real_home.join(".local").starts_with(real);
    let mut prefixes = Vec::new();
    for dir in search.iter().filter(|dir| dir.is_absolute()) {
        let prefix =
            dir.parent().filter(|prefix| dir.ends_with("bin") && passes(prefix, &is_prefix));
        let beside = prefix.iter().flat_map(|prefix| BESIDE_BIN.map(|name| prefix.join(name)));
        let is_news = |path: &PathBuf| path.starts_with(home) || !is_in_system(path);
        paths.extend(beside.chain([dir.clone()]).filter(is_news).filter(is_specific));
        prefixes.extend(prefix.map(Path::to_owned));
    }

    let root = |path: PathBuf| {
        let (real, own) = (path.canonicalize().ok()?, path.starts_with(home));
        let is_narrow = !real_home.starts_with(&real) && !workspace.starts_with(&real);
        let is_wanted = is_narrow && (own || !is_in_system(&path)) && !path.starts_with(workspace);
        is_wanted.then(|| Root { personal: own || path.starts_with(&cargo), path, real })
    };
    let mut roots: Vec<_> = paths.into_iter().map(direct).filter_map(root).collect();
    roots.sort_by(|one, other| one.path.cmp(&other.path));
    roots.dedup_by(|later, earlier| later.path.starts_with(&earlier.path));

    let shelves = roots.iter().flat_map(|root| VERSIONS.map(|shelf| root.path.join(shelf)));
    let versions = shelves.flat_map(std::fs::read_dir).flatten().flatten();
    prefixes.extend(versions.flat_map(|entry| [entry.path(), entry.path().join("installation")]));
    let credentials = prefixes.iter().flat_map(|prefix| CREDENTIALS.map(|file| prefix.join(file)));
    let credentials = credentials.chain(["credentials", "credentials.toml"].map(|f| cargo.join(f)));

    let names = MOVABLE.iter().map(|(name, _)| *name).chain(CHOICES).chain(["CARGO_HOME"]);
    let mut environment: Vec<_> =
        names.filter_map(|name| Some((name.into(), variable(name)?.clone()))).collect();
    let search = std::env::join_paths(&search).ok().filter(|_| !search.is_empty());
    environment.extend(search.map(|dirs| ("PATH".into(), dirs)));
    let credentials = credentials.filter(|file| file.exists()).collect();
    Toolchains { roots, credentials, environment }
}

/// Whether a `PATH` entry is a general place for files, which a stray entry must not expose.
fn holds_private_data(dir: &Path, home: &Path) -> bool {
    let is_general =
        |place: &Path| place.parent().is_some_and(|parent| parent == home || parent == "/");
    let general =
        is_general(dir) || dir == home.join(".local/share") || dir == Path::new("/var/tmp");
    general && !dir.ends_with("bin")
}

fn holds_no_credential(config: &Path) -> bool {
    std::fs::read_to_string(config).is_ok_and(|text| {
        let text = text.to_lowercase();
        !["token", "password", "secret", "credential", "[env", "env.", "@"]
            .iter()
            .any(|w| text.contains(w))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn visible(search: &[&str]) -> Vec<String> {
        let base = tempfile::tempdir().unwrap();
        let home = base.path().join("home");
        for dir in [
            ".ssh",
            ".config",
            "bin",
            "share",
            ".local/bin",
            ".local/share",
            ".cargo/bin",
            "sdk/bin",
            "sdk/lib",
            "sdk/keys",
            "code/bin",
        ] {
            std::fs::create_dir_all(home.join(dir)).unwrap();
        }
        std::os::unix::fs::symlink(&home, home.join("sdk/loop")).unwrap();
        std::os::unix::fs::symlink("../.ssh", home.join("sdk/link")).unwrap();
        std::fs::write(home.join(".cargo/config.toml"), "[registry]\nTOKEN = 'x'").unwrap();
        let path = std::env::join_paths(search.iter().map(|dir| home.join(dir))).unwrap();
        let found = find(&home, &home.join("code"), &BTreeMap::from([("PATH".into(), path)]));
        let name = |root: &Root| root.path.strip_prefix(&home).unwrap().display().to_string();
        found.roots.iter().map(name).collect()
    }

    #[test]
    fn a_path_entry_brings_its_toolchain_and_no_more() {
        let expected = [".cargo/bin", ".local/bin", "bin", "sdk/bin", "sdk/lib"];
        assert_eq!(visible(&["bin", ".local/bin", "sdk/bin", "code/bin"]), expected);
    }

    #[test]
    fn a_stray_path_entry_does_not_widen_the_view() {
        let stray = ["", "..", "/", "/tmp", "/etc", ".ssh", ".config", ".local/share", "sdk/loop"];
        assert_eq!(visible(&stray), [".cargo/bin"]);
        assert_eq!(visible(&["sdk/link", "sdk/../.ssh"]), [".cargo/bin"]);
        assert_eq!(visible(&[".local/share/../bin"]), [".cargo/bin", ".local/bin"]);
        assert_eq!(visible(&["sdk/loop/.local/bin"]), [".cargo/bin", "sdk/loop/.local/bin"]);
    }
}
