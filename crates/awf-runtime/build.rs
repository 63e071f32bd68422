//! Builds the static supervisor, which this crate embeds.
//!
//! The supervisor needs link options of its own, and Cargo has no stable way to depend on a
//! binary, so it is built by a second Cargo in a directory beside the first one's.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

fn main() {
    let variable = |name: &str| env::var(name).unwrap_or_else(|_| panic!("Cargo sets {name}"));
    let (out, target) = (PathBuf::from(variable("OUT_DIR")), variable("TARGET"));
    let manifest_dir = variable("CARGO_MANIFEST_DIR");
    let root = Path::new(&manifest_dir).ancestors().nth(2).expect("crates/ is in the workspace");
    let builds = out.ancestors().find(|dir| dir.join("CACHEDIR.TAG").exists()).unwrap_or(&out);
    let builds = builds.join("supervisor-build");

    // No path of this machine may end up in the binary, or its digest would not be reproducible.
    let mut flags = vec!["-Ctarget-feature=+crt-static".to_owned()];
    flags.push(format!("--remap-path-prefix={}=/awf", root.display()));
    let usual = || env::home_dir().map(|home| home.join(".cargo"));
    let cargo_home = env::var_os("CARGO_HOME").map(PathBuf::from).or_else(usual);
    flags.extend(cargo_home.map(|home| format!("--remap-path-prefix={}=/cargo", home.display())));

    let status = Command::new(variable("CARGO"))
        .args(["build", "--package=awf-supervisor", "--profile=supervisor", "--target", &target])
        .arg("--target-dir")
        .arg(&builds)
        .current_dir(root)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status();
    assert!(status.is_ok_and(|status| status.success()), "the supervisor did not build");
    let built = builds.join(target).join("supervisor/awf-supervisor");
    std::fs::copy(built, out.join("awf-supervisor")).expect("the supervisor was just built");

    for name in ["supervisor", "protocol", "changes", "files", "sys"] {
        println!("cargo::rerun-if-changed=../awf-{name}/src");
        println!("cargo::rerun-if-changed=../awf-{name}/Cargo.toml");
    }
}
