//! A directory that every caller can reach, with the programs and artifacts under test.

use crate::Run;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Once;
use tempfile::TempDir;

pub struct Stage {
    dir: TempDir,
    bundled: Once,
}

impl Stage {
    pub fn new(awf: &Path) -> Self {
        let dir = tempfile::Builder::new().prefix("awf-test-").tempdir_in("/var/tmp").unwrap();
        rustix::process::umask(0o022.into());
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        fs::create_dir(dir.path().join("bin")).unwrap();
        for (source, name) in [(awf, "bin/awf"), (&std::env::current_exe().unwrap(), "bin/suite")] {
            fs::copy(source, dir.path().join(name)).unwrap();
        }
        Self { dir, bundled: Once::new() }
    }

    pub fn path(&self) -> &Path {
        self.dir.path()
    }

    /// The first build on a machine compiles the kernel. Later ones find it in AWF's cache.
    pub fn add_bundle(&self) {
        self.bundled.call_once(|| {
            let (mut awf, bundle) =
                (Command::new(self.path().join("bin/awf")), self.path().join("bundle"));
            let vmms = std::env::var_os("AWF_TEST_VMM_DIR").map(PathBuf::from);
            awf.env_remove("SUDO_UID").arg("bundle");
            if let Some(dir) = vmms.as_ref().filter(|dir| dir.join("SHA256SUMS").exists()) {
                // It is a whole bundle, so these very files are the ones to test.
                Command::new("install")
                    .arg("-Dt")
                    .arg(&bundle)
                    .args(fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()))
                    .run()
                    .ok();
                awf.arg("verify").arg(bundle).run().ok();
                return;
            }
            awf.arg("build").arg(bundle);
            if let Some(dir) = vmms {
                awf.args(["--with=firecracker", "--with=cloud-hypervisor", "--vmm-dir"]).arg(dir);
            }
            awf.run().ok();
        });
    }
}

/// The root of this project's checkout. A cached build may have been made from another.
pub fn repository() -> PathBuf {
    let package = std::env::var_os("CARGO_MANIFEST_DIR").expect("Cargo runs the tests");
    Path::new(&package).ancestors().nth(2).unwrap().to_owned()
}
