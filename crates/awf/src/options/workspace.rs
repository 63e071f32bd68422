//! The workspace, and what happens to changes in it.

use super::section;
use crate::host::Host;
use anyhow::Context;
use awf_workspace::{Begin, CopyBack};
use std::path::PathBuf;

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    clap::ValueEnum,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Copy,
    Live,
}

#[derive(
    Clone, Copy, Debug, clap::ValueEnum, serde::Serialize, serde::Deserialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Fate {
    Apply,
    Review,
    Discard,
}

section! {
    #[command(next_help_heading = "Workspace")]
    pub struct Workspace {
        /// The directory that the guest works in [default: $GITHUB_WORKSPACE, or the current one]
        #[arg(long = "workspace", value_name = "DIR", global = true)]
        pub path: Option<PathBuf>,

        /// live shares the real directory, so changes are neither checked nor reversible [default: copy]
        #[arg(long = "workspace-mode", value_name = "MODE")]
        pub mode: Option<Mode>,

        /// What happens to the guest's changes; review stores them for awf apply [default: apply]
        #[arg(long, value_name = "MODE")]
        pub copy_back: Option<Fate>,

        /// Keep matching paths from the guest; a line of .gitignore (repeatable)
        #[arg(long, value_name = "PATTERN")]
        pub hide: Vec<String>,
    }
}

impl Workspace {
    /// The workspace's canonical path.
    pub fn locate(&self, host: &Host) -> anyhow::Result<PathBuf> {
        let given = self.path.clone().or_else(|| host.variable("GITHUB_WORKSPACE").map(Into::into));
        let given = given.unwrap_or_else(|| ".".into());
        let path = given
            .canonicalize()
            .with_context(|| format!("cannot use the workspace {}", given.display()))?;
        anyhow::ensure!(path.is_dir(), "the workspace {} is not a directory", path.display());
        Ok(path)
    }

    /// The part of a transaction's start that these settings decide.
    pub fn begin(&self) -> anyhow::Result<Begin> {
        anyhow::ensure!(
            self.mode != Some(Mode::Live) || self.copy_back() == CopyBack::Apply,
            "--workspace-mode live writes straight to the workspace, so --copy-back cannot hold \
             its changes back; drop one of the two"
        );
        Ok(Begin { hide: self.hide.clone(), ..Begin::default() })
    }

    pub fn copy_back(&self) -> CopyBack {
        match self.copy_back {
            None | Some(Fate::Apply) => CopyBack::Apply,
            Some(Fate::Review) => CopyBack::Review,
            Some(Fate::Discard) => CopyBack::Discard,
        }
    }
}
