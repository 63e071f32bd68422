//! The places where a guest can run, and the keeper that sets them up.
//!
//! A [`Runtime`] turns a [`Sandbox`] into a [`Plan`]. The [`Keeper`] carries the plan out with
//! whatever privilege there is, and a [`Session`] talks to the supervisor that it started.
#![forbid(unsafe_code)]

pub mod artifact;
mod error;
mod exposure;
mod gvisor;
pub mod host;
mod host_view;
mod keeper;
mod namespace;
mod sandbox;
mod session;
mod sweep;
pub mod timings;
pub mod vm;

pub use error::{Error, Problems, Result};
pub use host_view::HostView;
pub use keeper::{Cleanup, Keeper, Plan};
pub use namespace::Namespace;
pub use sandbox::{GuestFile, Mount, Sandbox};
pub use session::{Connection, Ending, Interruptions, Session, terminal_size};
pub use sweep::sweep;

use awf_protocol::message::Troubles;
use awf_sys::caller::Caller;
use awf_sys::seccomp::Watch;
use awf_sys::signal::Signals;
use awf_workspace::Medium;
use std::io::Read;
use std::path::{Path, PathBuf};

/// The static supervisor that was built with this AWF.
pub static SUPERVISOR: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/awf-supervisor"));

/// A runtime that has passed its preflight.
pub trait Runtime {
    /// Its value of `--container-runtime`.
    fn name(&self) -> &'static str;

    /// What messages call it.
    fn title(&self) -> &'static str;

    /// Whether the guest has a kernel of its own.
    fn is_virtual_machine(&self) -> bool;

    /// Whether the guest sees the [`HostView`].
    fn shows_host_tools(&self) -> bool;

    /// The form in which the guest gets the workspace.
    fn medium(&self, caller: &Caller, workspace: &Path) -> Result<Medium>;

    fn plan(&mut self, sandbox: &Sandbox<'_>) -> Result<Plan>;

    /// Starts the guest. Gives up with [`Error::Interrupted`] when a signal arrives.
    fn start(
        &mut self,
        sandbox: &mut Sandbox<'_>,
        keeper: &Keeper,
        signals: &Signals,
    ) -> Result<Option<Connection>>;

    /// The system calls of the command that the supervisor has to see.
    fn watch(&self, _sandbox: &Sandbox<'_>) -> Watch {
        Watch::default()
    }

    /// The change stream, once the command has ended.
    fn changes(&mut self, keeper: &Keeper, session: Option<&Session>) -> Result<Box<dyn Read>>;

    /// The upper layer of each tree, if the host can read it.
    fn upper_layers(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    /// Waits until no process of the guest can write to those layers.
    fn await_end(&mut self, _keeper: &Keeper) -> Result<()> {
        Ok(())
    }

    /// Ends the guest, also one that only half started.
    fn stop(&mut self, keeper: &Keeper, inquiry: Inquiry) -> Result<Remains>;
}

/// How much the run wants to know of a guest's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Inquiry {
    /// All went well, so it need not wait for the end.
    None,
    LastWords,
    Diagnostics,
}

/// What is known about a guest after it has ended.
#[derive(Debug, Default)]
pub struct Remains {
    /// The end of its console or error output.
    pub last_words: String,
    pub troubles: Troubles,
    /// Names and contents of diagnostic files, each at most 1 MiB.
    pub diagnostics: Vec<(&'static str, Vec<u8>)>,
    /// What `--keep-containers` preserves, and where.
    pub keepable: Vec<(&'static str, String)>,
}
