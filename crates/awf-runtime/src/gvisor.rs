//! gVisor: a kernel in user space, started by `runsc` inside the built-in runtime's own view.

use crate::exposure::SUPERVISOR_PATH;
use crate::{Sandbox, host};
use awf_sys::caller::Caller;
use awf_sys::launch::{Identity, Launch};
use awf_sys::view::{Bind, Source};
use serde_json::json;
use std::path::{Path, PathBuf};

/// Holds the program, its bundle and its state. The guest sees an empty directory here.
const HOME: &str = "/run/awf/gvisor";
/// Room for gVisor's own threads.
const OWN_TASKS: u32 = 256;

pub fn find(caller: &Caller, untrusted: &Path) -> host::Check<PathBuf> {
    host::find_tool("runsc", "runsc", caller, untrusted)
}

/// Has `launch` start `runsc`, which starts the supervisor on its kernel.
pub fn wrap(launch: &mut Launch, runsc: &Path, sandbox: &Sandbox<'_>) {
    let kernel =
        |kind: &str, path: &str| json!({ "type": kind, "source": kind, "destination": path });
    let mut mounts = vec![
        kernel("proc", "/proc"),
        kernel("sysfs", "/sys"),
        kernel("tmpfs", "/dev"),
        kernel("tmpfs", HOME),
    ];
    // gVisor may hold back writes to its root, but not those to a mount.
    let trees = sandbox.transaction.trees().iter().map(|tree| tree.path.as_path());
    let shared = trees.chain(sandbox.mounts.iter().map(|mount| mount.guest.as_path()));
    let mut shared: Vec<_> = shared.chain(["/tmp", "/workspace"].map(Path::new)).collect();
    shared.sort();
    shared.dedup_by(|later, earlier| later.starts_with(earlier));
    mounts.extend(shared.iter().map(|path| path.to_string_lossy()).map(|path| {
        json!({ "type": "bind", "source": path, "destination": path, "options": ["rbind", "nosuid", "nodev"] })
    }));
    let config = json!({
        "ociVersion": "1.0.2",
        "hostname": "awf",
        "root": { "path": "/" },
        "mounts": mounts,
        "process": {
            "args": [SUPERVISOR_PATH, "socket", "signal-keys"],
            "cwd": "/",
            "user": { "uid": 0, "gid": 0 },
            "capabilities": {},
            "noNewPrivileges": true,
        },
    });
    let view = &mut launch.view;
    view.add(
        format!("{HOME}/config.json"),
        Source::File { mode: 0o444, contents: config.to_string().into_bytes().into() },
    );
    view.add(format!("{HOME}/runsc"), Source::Bind(Bind::read_only(runsc)));
    launch.identity = Identity::NamespaceRoot(view.owner);
    // On the host's kernel the supervisor stays around `runsc`, to see its renames.
    let watch = if sandbox.caller.has_root() { "plain" } else { "renames" };
    // A user namespace escapes gVisor's own limit. Each process takes about eight of the host's tasks.
    let tasks = sandbox.max_processes.saturating_mul(16).saturating_add(OWN_TASKS);
    let words = format!(
        "around {watch} {tasks} {HOME}/runsc --root={HOME}/state --network=host --ignore-cgroups run --bundle={HOME} {}",
        sandbox.transaction.id()
    );
    launch.args = words.split(' ').map(Into::into).collect();
}
