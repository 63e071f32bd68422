//! Builds the guest kernel, once for each set of inputs.

use crate::download::Pinned;
use crate::manifest::Component;
use crate::{Error, Inputs, Result, digest, install, tool};
use awf_sys::Context;
use std::fs;
use std::path::{Path, PathBuf};

const OPTIONS: &str = include_str!("../../../guest/kernel.config");
const DEBIAN_SOURCE: &str = "/usr/src/linux-source-6.1.tar.xz";
const RELEASE: Pinned = Pinned {
    url: "https://cdn.kernel.org/pub/linux/kernel/v6.x/linux-6.1.141.tar.xz",
    sha256: "bc3c45faf6f5f0450666c75fa9dad9bc7c0cf7c7cba0dbd94e5cfdc58229c116",
};

pub fn build(inputs: &Inputs) -> Result<(PathBuf, Component)> {
    let compiler = tool::run(tool::command("gcc", "build-essential")?.arg("--version"))?;
    let source = match &inputs.linux {
        Some(source) => source.clone(),
        None if Path::new(DEBIAN_SOURCE).exists() => DEBIAN_SOURCE.into(),
        None => RELEASE.fetch(&inputs.cache)?,
    };
    let source_digest = digest(&source)?;
    let key = [&source_digest, OPTIONS, &compiler].concat();
    let key = awf_runtime::artifact::sha256(key.as_bytes()).to("hash the kernel's inputs")?;
    let dir = inputs.cache.join(format!("kernel-{}", &key[..16]));
    if !dir.join("vmlinux").exists() {
        compile(&source, &inputs.cache, &dir)?;
    }
    let version = fs::read_to_string(dir.join("version")).to("read the kernel's version")?;
    let component = Component {
        name: "linux".into(),
        version: version.trim().into(),
        licence: "GPL-2.0-only WITH Linux-syscall-note".into(),
        sha256: source_digest,
        built_with: compiler.lines().next().map(str::to_owned),
    };
    Ok((dir.join("vmlinux"), component))
}

fn compile(source: &Path, cache: &Path, dir: &Path) -> Result<()> {
    for (name, package) in [
        ("make", "build-essential"),
        ("bc", "bc"),
        ("bison", "bison"),
        ("flex", "flex"),
        ("xz", "xz-utils"),
    ] {
        tool::find(name, package)?;
    }
    let tree = tempfile::tempdir_in(cache).to("create a build directory")?;
    tracing::info!("Unpacking {}", source.display());
    let mut tar = tool::command("tar", "tar")?;
    tool::run(
        tar.args(["--strip-components=1", "--no-same-owner", "-xf"])
            .arg(source)
            .arg("-C")
            .arg(tree.path()),
    )?;
    let make = |args: &[&str]| {
        let mut make = tool::command("make", "build-essential")?;
        make.current_dir(tree.path()).arg("-s").args(args).envs([
            ("KBUILD_BUILD_TIMESTAMP", "Thu Jan  1 00:00:00 UTC 1970"),
            ("KBUILD_BUILD_USER", "awf"),
            ("KBUILD_BUILD_HOST", "awf"),
            ("KBUILD_BUILD_VERSION", "1"),
        ]);
        tool::run(&mut make)
    };

    make(&["tinyconfig"])?;
    let config = tree.path().join(".config");
    let read = || fs::read_to_string(&config).to("read the kernel's configuration");
    fs::write(&config, read()? + OPTIONS).to("configure the kernel")?;
    make(&["olddefconfig"])?;
    let resolved = read()?;
    let wanted = OPTIONS.lines().filter(|line| line.starts_with("CONFIG_"));
    let lost: Vec<_> = wanted.filter(|line| !resolved.lines().any(|got| got == *line)).collect();
    if !lost.is_empty() {
        return Err(Error::Unusable(format!(
            "this kernel source does not offer {}; use Linux 6.1",
            lost.join(", ")
        )));
    }

    let jobs = std::thread::available_parallelism().map_or(1, std::num::NonZero::get);
    tracing::info!("Compiling the guest kernel on {jobs} processors; this takes minutes, once");
    make(&[&format!("-j{jobs}"), "vmlinux"])?;
    tool::run(tool::command("strip", "binutils")?.arg(tree.path().join("vmlinux")))?;
    let version = make(&["kernelversion"])?;
    fs::create_dir_all(dir)
        .and_then(|()| fs::write(dir.join("version"), version))
        .to("keep the kernel")?;
    install(&tree.path().join("vmlinux"), dir, "vmlinux", 0o644)
}
