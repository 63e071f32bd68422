//! The root image: this host's BusyBox, its bash and curl with their libraries, and its certificates.

use crate::manifest::Component;
use crate::{Error, Result, digest, tool};
use awf_sys::Context;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

const CERTIFICATES: &str = "/etc/ssl/certs/ca-certificates.crt";
const UUID: &str = "61776672-6f6f-4000-8000-000000000001";
/// Every time stamp in the image. To e2fsprogs, zero means "now".
const EPOCH: &str = "1";

pub fn build(image: &Path) -> Result<Vec<Component>> {
    let (busybox, curl) = (tool::find("busybox", "busybox-static")?, tool::find("curl", "curl")?);
    let bash = tool::find("bash", "bash")?;
    // Paths in the image, each with the host file that goes there.
    let mut files = BTreeMap::from([
        (PathBuf::from("/bin/busybox"), busybox.clone()),
        ("/bin/bash".into(), bash.clone()),
        ("/usr/bin/curl".into(), curl.clone()),
        (CERTIFICATES.into(), CERTIFICATES.into()),
    ]);
    for program in [&busybox, &bash, &curl] {
        // For a static program ldd fails, and there is nothing to add.
        let listed = tool::run(tool::command("ldd", "libc-bin")?.arg(program)).unwrap_or_default();
        let libraries = listed.split_whitespace().filter(|word| word.starts_with('/'));
        files.extend(libraries.map(|library| (library.into(), library.into())));
    }
    let applets = tool::run(tool::command("busybox", "busybox-static")?.arg("--list"))?;

    let mut script = String::new();
    let usual = ["/dev", "/home", "/proc", "/run", "/sys", "/tmp", "/var/tmp"].map(Path::new);
    let dirs = files.keys().filter_map(|file| file.parent()).chain(usual).flat_map(Path::ancestors);
    for dir in dirs.filter(|dir| dir.parent().is_some()).collect::<BTreeSet<_>>() {
        let _ = writeln!(script, "mkdir {dir:?}");
    }
    let mut size = 0;
    for (path, source) in &files {
        size += source.metadata().to(format_args!("read {}", source.display()))?.len();
        let (dir, name) = (path.parent().unwrap_or(path), path.file_name().unwrap_or_default());
        let mode = if path == CERTIFICATES { "0100644" } else { "0100755" };
        let _ = writeln!(script, "cd {dir:?}\nwrite {source:?} {name:?}\nsif {name:?} mode {mode}");
    }
    script += "sif /var/tmp mode 041777\nsymlink /usr/bin/env /bin/busybox\ncd /bin\n";
    for applet in applets.lines().filter(|applet| *applet != "busybox") {
        let _ = writeln!(script, "symlink {applet:?} busybox");
    }

    // Filled by debugfs, since `mke2fs -d` would copy the host's owners and times.
    let mut mke2fs = tool::command("mke2fs", "e2fsprogs")?;
    mke2fs.args([
        "-q",
        "-F",
        "-m0",
        "-b4096",
        "-I256",
        "-N1024",
        "-U",
        UUID,
        "-O",
        "none,extent,filetype,sparse_super",
    ]);
    mke2fs
        .args(["-E", &format!("hash_seed={UUID},root_owner=0:0")])
        .env("E2FSPROGS_FAKE_TIME", EPOCH);
    tool::run(mke2fs.arg(image).arg(format!("{}k", (size >> 10) + 2048)))?;
    let commands = tempfile::NamedTempFile::new().to("write the image's contents")?;
    fs::write(&commands, script).to("write the image's contents")?;
    let mut debugfs = tool::command("debugfs", "e2fsprogs")?;
    debugfs.env("E2FSPROGS_FAKE_TIME", EPOCH).args(["-w", "-f"]).arg(commands.path()).arg(image);
    let output = debugfs.output().to("run debugfs")?;
    // It exits with 0 whatever fails. On success its only message is its version.
    let errors = String::from_utf8_lossy(&output.stderr);
    if errors.lines().count() > 1 || !output.status.success() {
        return Err(Error::Tool { tool: "debugfs".into(), output: errors.into_owned() });
    }
    files.iter().map(|(path, source)| describe(path, source)).collect()
}

fn describe(path: &Path, source: &Path) -> Result<Component> {
    Ok(Component {
        name: format!("{}:{}", crate::ROOTFS, path.display()),
        version: package_of(source).unwrap_or_else(|| "unknown".into()),
        licence: "NOASSERTION".into(),
        sha256: digest(source)?,
        built_with: None,
    })
}

/// The name and version of the Debian package that installed a file, on a host that has dpkg.
fn package_of(file: &Path) -> Option<String> {
    let query =
        |args: &[&str]| tool::run(tool::command("dpkg-query", "dpkg").ok()?.args(args)).ok();
    let real = file.canonicalize().ok()?.display().to_string();
    // Packages list some files by their paths from before /lib was merged into /usr.
    let owner = query(&["-S", &real]).or_else(|| query(&["-S", real.strip_prefix("/usr")?]))?;
    query(&["-W", "-f=${Package} ${Version}", owner.lines().last()?.split(": ").next()?])
}
