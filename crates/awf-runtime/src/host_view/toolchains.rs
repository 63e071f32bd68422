//! Finds the toolchains and package caches that lie outside the system directories.

use super::is_in_system;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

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

#[derive(Debug, Default)]
pub struct Toolchains {
    pub roots: Vec<Root>,
    pub credentials: Vec<PathBuf>,
    pub environment: Vec<(OsString, OsString)>,
}

#[derive(Debug)]
pub struct Root {
    pub path: PathBuf,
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

    let search: Vec<PathBuf> =
        variable("PATH").map(|dirs| std::env::split_paths(dirs).collect()).unwrap_or_default();
    let mut credentials = ["credentials", "credentials.toml"].map(|name| cargo.join(name)).to_vec();
    for dir in search.iter().filter(|dir| dir.is_absolute()) {
        let prefix = dir.parent().filter(|_| dir.ends_with("bin"));
        // Home and ~/.local are not one toolchain's prefix, and nor is the top of the file system.
        let prefix = prefix.filter(|prefix| !home.join(".local").starts_with(prefix));
        if prefix.is_some() || !holds_private_data(dir, home) {
            paths.push(dir.clone());
        }
        paths.extend(prefix.iter().flat_map(|prefix| BESIDE_BIN.map(|name| prefix.join(name))));
        credentials.extend(prefix.iter().flat_map(|prefix| CREDENTIALS.map(|f| prefix.join(f))));
    }
    credentials.retain(|file| file.exists());

    paths.retain(|path| {
        let own = path.starts_with(home);
        let is_narrow = |real: PathBuf| !home.starts_with(&real) && !workspace.starts_with(&real);
        (own || !is_in_system(path))
            && !path.starts_with(workspace)
            && path.canonicalize().is_ok_and(is_narrow)
    });
    paths.sort();
    paths.dedup_by(|later, earlier| later.starts_with(earlier));
    let root =
        |path: PathBuf| Root { personal: path.starts_with(home) || path.starts_with(&cargo), path };

    let names = MOVABLE.iter().map(|(name, _)| *name).chain(CHOICES).chain(["CARGO_HOME", "PATH"]);
    let environment = names.filter_map(|name| Some((name.into(), variable(name)?.clone())));
    Toolchains {
        roots: paths.into_iter().map(root).collect(),
        credentials,
        environment: environment.collect(),
    }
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
    }
}
