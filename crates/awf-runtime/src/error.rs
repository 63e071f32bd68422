//! Why a guest could not be started or kept running.

use std::fmt;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    System(#[from] awf_sys::Error),
    #[error(transparent)]
    Workspace(#[from] awf_workspace::Error),
    #[error(transparent)]
    Problems(#[from] Problems),
    /// The keeper's own account of a failure.
    #[error("{0}")]
    Keeper(String),
    #[error("{tool} failed: {output}")]
    Tool { tool: String, output: String },
    #[error("{vmm} API request {request} failed: {reason}")]
    Api { vmm: &'static str, request: String, reason: String },
    #[error("guest disconnected before readiness: {0} exited")]
    ExitedEarly(&'static str),
    #[error("{what} within {} ms", .limit.as_millis())]
    TimedOut { what: String, limit: std::time::Duration },
    #[error("lost the guest")]
    Link(#[from] awf_protocol::Error),
    #[error("the guest's supervisor reports: {0}")]
    Guest(String),
    #[error("interrupted by signal {0}")]
    Interrupted(i32),
}

/// Everything that one pass of checks found wrong.
#[derive(Debug, Default, thiserror::Error)]
pub struct Problems(Vec<String>);

impl Problems {
    pub fn add(&mut self, problem: impl Into<String>) {
        self.0.push(problem.into());
    }

    pub fn extend(&mut self, more: Self) {
        self.0.extend(more.0);
    }

    /// The value of a check that passed. One that failed is noted.
    pub fn check<T>(&mut self, result: std::result::Result<T, impl fmt::Display>) -> Option<T> {
        result.map_err(|problem| self.add(problem.to_string())).ok()
    }

    /// `value`, which the checks have filled in, unless one of them failed.
    pub fn or_value<T>(self, value: Option<T>) -> std::result::Result<T, Self> {
        value.filter(|_| self.0.is_empty()).ok_or(self)
    }

    pub fn finish(self) -> std::result::Result<(), Self> {
        self.or_value(Some(()))
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let [only] = &self.0[..] {
            return f.write_str(only);
        }
        write!(f, "{} problems:", self.0.len())?;
        self.0.iter().try_for_each(|problem| write!(f, "\n  - {problem}"))
    }
}

impl From<String> for Error {
    fn from(problem: String) -> Self {
        Self::Problems(Problems(vec![problem]))
    }
}
