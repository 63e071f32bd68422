//! The caller, their environment, and where AWF keeps its files for them.

use anyhow::Context;
use awf_runtime::artifact::Verifier;
use awf_sys::caller::Caller;
use awf_workspace::Store;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

pub struct Host {
    pub caller: Caller,
    pub environment: BTreeMap<OsString, OsString>,
    pub config_dir: PathBuf,
    /// Run records.
    pub state_dir: PathBuf,
    /// Artifacts.
    pub data_dir: PathBuf,
    pub cache_dir: PathBuf,
}

impl Host {
    pub fn discover() -> anyhow::Result<Self> {
        let caller = Caller::assume()?;
        let dir = |variable: &str, usual: &str| {
            let given =
                std::env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
            given.unwrap_or_else(|| caller.home.join(usual)).join("awf")
        };
        Ok(Self {
            environment: std::env::vars_os().collect(),
            config_dir: dir("XDG_CONFIG_HOME", ".config"),
            state_dir: dir("XDG_STATE_HOME", ".local/state"),
            data_dir: dir("XDG_DATA_HOME", ".local/share"),
            cache_dir: dir("XDG_CACHE_HOME", ".cache"),
            caller,
        })
    }

    /// A variable of the caller's environment. One that is empty counts as unset.
    pub fn variable(&self, name: &str) -> Option<&OsStr> {
        self.environment.get(OsStr::new(name)).map(OsString::as_os_str).filter(|v| !v.is_empty())
    }

    /// Refuses to let a guest write to `/`, to the caller's home, or to AWF's own records.
    pub fn ensure_narrow(&self, dir: &Path, role: &str) -> anyhow::Result<()> {
        let home = self.caller.home.canonicalize().unwrap_or_else(|_| self.caller.home.clone());
        let shown = dir.display();
        anyhow::ensure!(
            !home.starts_with(dir),
            "{shown} cannot be {role}, because it holds your home directory; choose a narrower one"
        );
        let own = [&self.config_dir, &self.state_dir, &self.data_dir, &self.cache_dir];
        anyhow::ensure!(
            !own.into_iter().flat_map(|own| own.canonicalize()).any(|own| dir.starts_with(own)),
            "{shown} cannot be {role}, because AWF keeps its own files there"
        );
        Ok(())
    }

    pub fn store(&self) -> anyhow::Result<Store> {
        Store::open(&self.state_dir).context("cannot use the state directory; set XDG_STATE_HOME")
    }

    pub fn verifier(&self) -> Verifier<'_> {
        Verifier { caller: &self.caller, memory: self.state_dir.join("verified") }
    }
}
