//! Downloads by digest.

use crate::{Error, Result, digest, place, tool};
use std::path::{Path, PathBuf};
use std::process::Command;

pub struct Pinned {
    pub url: &'static str,
    pub sha256: &'static str,
}

impl Pinned {
    /// The file in `cache`, fetched if need be. Nothing with another digest gets that name.
    pub fn fetch(&self, cache: &Path) -> Result<PathBuf> {
        let name = self.url.rsplit('/').next().unwrap_or(self.sha256);
        let path = cache.join(name);
        if digest(&path).is_ok_and(|actual| actual == self.sha256) {
            return Ok(path);
        }
        tracing::info!("Downloading {}", self.url);
        place(cache, name, 0o644, |draft| {
            // With the caller's environment, for its proxy and certificates.
            let mut curl = Command::new(tool::find("curl", "curl")?);
            curl.args(["--fail", "--location", "--proto", "=https", "--connect-timeout", "30"]);
            curl.args(["--silent", "--show-error", "--speed-time", "60"]);
            tool::run(curl.arg("--output").arg(draft).arg(self.url))?;
            match digest(draft)? {
                actual if actual == self.sha256 => Ok(()),
                actual => {
                    Err(Error::Mismatch { name: name.into(), expected: self.sha256.into(), actual })
                }
            }
        })?;
        Ok(path)
    }
}
