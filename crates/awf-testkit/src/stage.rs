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
            let mut build = Command::new(self.path().join("bin/awf"));
            build.args(["bundle", "build"]).arg(self.path().join("bundle")).env_remove("SUDO_UID");
            if let Some(dir) = std::env::var_os("AWF_TEST_VMM_DIR") {
                build.args(["--with=firecracker", "--with=cloud-hypervisor", "--vmm-dir"]).arg(dir);
            }
            build.run().ok();
        });
    }
}

/// The root of this project's checkout.
pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap().to_owned()
}
