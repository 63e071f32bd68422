//! The change stream, and the code that reads one from an overlay's upper layer.
//!
//! The supervisor calls [`export`] once the agent is dead. The host decodes the result with
//! [`Reader`] and trusts none of it.

#![forbid(unsafe_code)]

mod export;
mod files;
mod stream;

use std::io;
use std::path::PathBuf;

pub use export::{Overlay, Xattrs, export};
pub use files::{data_ranges, names_in};
pub use stream::{Attributes, Item, MAX_DEPTH, Reader, Record, Time, Writer};

/// Why a change stream could not be written or read.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {path:?} from the workspace overlay")]
    Overlay { path: PathBuf, source: io::Error },
    #[error("{path:?} is nested more than {MAX_DEPTH} directories deep")]
    TooDeep { path: PathBuf },
    #[error("cannot transfer the change stream")]
    Transfer(#[source] io::Error),
    #[error("the change stream was cut short")]
    CutShort,
    #[error("the change stream is not in this version's format; run `awf setup` again")]
    Foreign,
    #[error("the change stream holds a malformed record")]
    Malformed,
}
