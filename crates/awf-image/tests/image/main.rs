//! Pulls from layouts and archives. `fsck.erofs` reads each result back.

mod fixture;
mod layers;
mod sources;

use awf_image::{Access, Image};
use fixture::{Blobs, Tar};
use std::path::PathBuf;
use std::process::Command;

struct Place(tempfile::TempDir);

impl Place {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }

    fn data(&self) -> PathBuf {
        self.path("data").into()
    }

    fn pull(&self, reference: &str) -> Result<Image, String> {
        awf_image::pull(&self.data(), reference, &Access::default()).map_err(|e| e.to_string())?;
        Ok(awf_image::resolve(&self.data(), reference).unwrap())
    }

    fn pull_layout(&self, blobs: &Blobs, entries: &[serde_json::Value]) -> Result<Image, String> {
        blobs.write_layout(self.path("layout").as_ref(), entries);
        self.pull(&self.path("layout"))
    }

    fn pull_layers(&self, layers: &[Tar]) -> Result<Image, String> {
        let mut blobs = Blobs::default();
        let image = blobs.image(layers);
        self.pull_layout(&blobs, &[image])
    }
}

/// Runs a script in a copy of the image's files.
fn inspect(image: &Image, script: &str) -> String {
    let dir = tempfile::tempdir().unwrap();
    let script =
        format!("fsck.erofs --extract=root --preserve-perms \"$0\" >&2; cd root; {script}");
    let mut command = Command::new("sh");
    command.args(["-ec", &script]).arg(&image.path).current_dir(&dir).env("LC_ALL", "C");
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Every file as `path=contents`, link as `path>target` and empty directory as `path/`.
fn contents(image: &Image) -> String {
    let script = r"find * -type f -printf '%p=' -exec cat {} \; -printf '\n' \
        -o -type l -printf '%p>%l\n' -o -empty -printf '%p/\n' -o ! -type d -print | sort";
    inspect(image, script).trim_end().replace('\n', " ")
}

#[track_caller]
fn assert_refused(result: Result<Image, String>, reason: &str) {
    let error = result.expect_err(reason);
    assert!(error.contains(reason), "wanted {reason:?}, got {error:?}");
}
