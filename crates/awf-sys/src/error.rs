//! A failed system call, with what it was for.

use std::{fmt::Display, io};

#[derive(Debug, thiserror::Error)]
#[error("cannot {action}")]
pub struct Error {
    action: String,
    pub source: io::Error,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Names the action that a failure prevented, as in "cannot *mount /proc*".
pub trait Context<T> {
    fn to(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for std::result::Result<T, E> {
    fn to(self, action: impl Display) -> Result<T> {
        self.map_err(|source| Error { action: action.to_string(), source: source.into() })
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        io::Error::new(error.source.kind(), error)
    }
}

/// An error and its causes on one line.
pub fn chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
