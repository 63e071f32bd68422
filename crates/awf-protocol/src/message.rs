//! Control messages. Everything particular to a run reaches the guest in these.

use crate::link::CHUNK;
use awf_sys::view::{Overlay, View};
use awf_sys::{Ids, fs::any_path, seccomp::Watch};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::time::SystemTime;

/// What one side sends.
pub trait Message: Serialize + DeserializeOwned + 'static {
    /// The longest frame that this side may send, in bytes.
    const LIMIT: usize;
    type Reply: Message;
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ToGuest {
    /// Sent first, and only to a virtual machine. No reply unless it fails.
    Prepare(Box<Machine>),
    /// Answered by [`FromGuest::Started`] and later [`FromGuest::Exited`].
    Execute(Box<Job>),
    /// Sends this signal to every process.
    Signal(i32),
    Resize(WindowSize),
    /// Asks a virtual machine for its change stream. If paths are given, relative to the
    /// trees, it is for theirs alone.
    Export(Vec<OsString>),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum FromGuest {
    Started,
    /// The command has ended, nothing that it started is left, and its writes are on disk.
    Exited(Exit),
    /// The supervisor could not do what it was asked.
    Failed(String),
}

impl Message for ToGuest {
    const LIMIT: usize = 64 << 20;
    type Reply = FromGuest;
}

impl Message for FromGuest {
    const LIMIT: usize = CHUNK + 16;
    type Reply = ToGuest;
}

/// How to turn a booted kernel into the place where the command runs.
#[derive(Debug, Serialize, Deserialize)]
pub struct Machine {
    pub clock: SystemTime,
    pub seed: [u8; 32],
    pub address: Ipv4Addr,
    pub prefix: u8,
    pub gateway: Ipv4Addr,
    /// Mounted before `view` is built from them.
    pub disks: Vec<Disk>,
    /// Where to mount the file server's tree, if there is one.
    pub host_files: Option<PathBuf>,
    /// Absent when the machine is only asked for the changes of an earlier run.
    pub view: Option<View>,
    /// The overlays whose changes go back to the host.
    pub trees: Vec<Overlay>,
    pub user: Ids,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Disk {
    pub device: String,
    pub filesystem: String,
    pub mount_point: PathBuf,
    pub writable: bool,
    /// What the user calls it.
    pub name: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Job {
    /// One item is shell source. Several are a program and its arguments.
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    #[serde(with = "any_path")]
    pub directory: PathBuf,
    pub umask: u32,
    /// Counts threads too.
    pub max_processes: u32,
    pub terminal: Option<WindowSize>,
    /// The forward proxy and the API proxy, which must answer before the command starts.
    pub proxy: SocketAddrV4,
    pub api_proxy: SocketAddrV4,
    pub watch: Watch,
    pub strays: Strays,
}

/// What the command makes beside the workspace would vanish with the guest, so it is copied.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Strays {
    /// The directories whose new entries count.
    pub directories: Vec<OsString>,
    /// Each copy has its whole path below this directory.
    pub destination: OsString,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    /// The command's exit code, or 128 plus the signal that ended it.
    pub code: u8,
    pub troubles: Troubles,
}

/// Things that happened during the run and may explain a failure.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Troubles {
    pub out_of_memory: bool,
    pub out_of_disk: bool,
    pub lost_host_files: bool,
    pub user_namespace_refused: bool,
}
