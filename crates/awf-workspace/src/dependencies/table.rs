//! The paths that hold installed dependencies or bytecode, if git ignores them.

use std::path::Path;

const DIRECTORIES: &[&str] = &[
    "node_modules",
    "bower_components",
    "jspm_packages",
    ".pnpm-store",
    ".yarn",
    ".yarn/cache",
    ".yarn/unplugged",
    ".venv",
    "venv",
    "site-packages",
    "__pypackages__",
    ".eggs",
    ".tox",
    ".nox",
    ".pixi",
    ".direnv",
    "vendor",
    "vendor/bundle",
    ".terraform",
];
const FILES: &[&str] =
    &[".pnp.cjs", ".pnp.js", ".pnp.loader.mjs", ".pnp.data.json", ".yarn/install-state.gz"];
/// A directory of any name is an environment if it has one of these.
const MARKERS: &[&str] = &["pyvenv.cfg", "conda-meta"];
const BYTECODE_DIRECTORY: &str = "__pycache__";
const BYTECODE_EXTENSIONS: &[&str] = &["pyc", "pyo", "elc"];

/// `exists` says whether either side has a path. A symlink may stand for a directory.
pub(crate) fn is_dependency(
    path: &Path,
    is_directory: bool,
    exists: impl Fn(&Path) -> bool,
) -> bool {
    DIRECTORIES.iter().chain(FILES).any(|name| path.ends_with(name))
        || is_bytecode(path)
        || is_directory && MARKERS.iter().any(|marker| exists(&path.join(marker)))
}

pub(crate) fn is_bytecode(path: &Path) -> bool {
    path.ends_with(BYTECODE_DIRECTORY)
        || path
            .extension()
            .is_some_and(|found| BYTECODE_EXTENSIONS.iter().any(|known| found == *known))
}

#[test]
fn the_manual_lists_every_name() {
    let manual = include_str!("../../../../docs/workspace.md");
    for name in [DIRECTORIES, FILES, MARKERS, &[BYTECODE_DIRECTORY]].concat() {
        assert!(manual.contains(&format!("`{name}`")), "{name}");
    }
    for extension in BYTECODE_EXTENSIONS {
        assert!(manual.contains(&format!("`*.{extension}`")), "{extension}");
    }
}
