//! Keeps other awf processes away from a record or a workspace.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::error::{During, Result};

/// An exclusive `flock`, which the kernel releases if its holder dies.
pub(crate) struct Lock(File);

impl Lock {
    /// `None` if another process still holds the lock after `patience`.
    pub fn try_take(path: &Path, patience: Duration) -> Result<Option<Self>> {
        let file = File::open(path).during("open", path)?;
        let deadline = Instant::now() + patience;
        loop {
            match file.try_lock() {
                Ok(()) => return Ok(Some(Self(file))),
                Err(fs::TryLockError::Error(error)) => return Err(error).during("lock", path),
                Err(_) if Instant::now() >= deadline => return Ok(None),
                Err(_) => std::thread::sleep(Duration::from_millis(5)),
            }
        }
    }

    /// Creates the lock file if need be, and waits for it.
    pub fn take(path: &Path) -> Result<Self> {
        let file = File::create(path).during("create", path)?;
        file.lock().during("lock", path)?;
        Ok(Self(file))
    }

    /// Creates the directory if need be, and waits for it. Whoever holds it may remove it.
    pub fn take_directory(path: &Path) -> Result<Self> {
        loop {
            fs::create_dir_all(path).during("create", path)?;
            let directory = match File::open(path) {
                Err(error) if error.kind() == std::io::ErrorKind::NotFound => continue,
                opened => opened.during("open", path)?,
            };
            directory.lock().during("lock", path)?;
            if directory.metadata().during("lock", path)?.nlink() > 0 {
                return Ok(Self(directory));
            }
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing would not be enough while a forked child shares the descriptor.
        let _ = self.0.unlock();
    }
}
