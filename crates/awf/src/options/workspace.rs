//! The workspace, and what happens to changes in it.

use super::section;
use crate::host::Host;
use anyhow::Context;
use awf_workspace::{Begin, CopyBack, Scope};
use std::path::PathBuf;

/// Together, those of these that are set tell one CI job from another on the same machine.
const JOB_VARIABLES: [&str; 11] = [
    "GITHUB_RUN_ID",
    "GITHUB_RUN_ATTEMPT",
    "GITHUB_JOB",
    "RUNNER_TRACKING_ID",
    "CI_JOB_ID",
    "BUILDKITE_JOB_ID",
    "CIRCLE_WORKFLOW_JOB_ID",
    "BUILD_TAG",
    "TRAVIS_JOB_ID",
    "SYSTEM_JOBID",
    "BITBUCKET_STEP_UUID",
];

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

        /// Copy matching dependencies, such as node_modules, back too; a line of .gitignore (repeatable)
        #[arg(long, value_name = "PATTERN")]
        pub bring_back: Vec<String>,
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
    pub fn begin(&self, host: &Host) -> anyhow::Result<Begin> {
        anyhow::ensure!(
            self.mode != Some(Mode::Live) || self.copy_back() == CopyBack::Apply,
            "--workspace-mode live writes straight to the workspace, so --copy-back cannot hold \
             its changes back; drop one of the two"
        );
        Ok(Begin {
            hide: self.hide.clone(),
            bring_back: self.bring_back.clone(),
            scope: scope(host),
            ..Begin::default()
        })
    }

    pub fn copy_back(&self) -> CopyBack {
        match self.copy_back {
            None | Some(Fate::Apply) => CopyBack::Apply,
            Some(Fate::Review) => CopyBack::Review,
            Some(Fate::Discard) => CopyBack::Discard,
        }
    }
}

/// One job's dependencies must not reach the next job on a shared runner.
fn scope(host: &Host) -> Scope {
    let named = JOB_VARIABLES
        .iter()
        .filter_map(|name| Some(format!("{name}={}\n", host.variable(name)?.display())));
    let job: String = named.collect();
    if !job.is_empty() {
        Scope::Job(job)
    } else if host.variable("CI").is_some_and(|value| value != "false" && value != "0") {
        Scope::Run
    } else {
        Scope::Workspace
    }
}
