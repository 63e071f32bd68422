//! What the virtual machine runtimes share. Each VMM's module holds only its own differences.

mod api;
mod cloud_hypervisor;
mod disks;
mod files;
mod firecracker;
mod plan;
mod preflight;
mod qemu;
mod recorder;
mod scratch;
mod snapshot;
mod vmm;

pub use cloud_hypervisor::VERSION as CLOUD_HYPERVISOR_VERSION;
pub use firecracker::VERSION as FIRECRACKER_VERSION;
pub use preflight::{Accelerator, Engine, Settings, has_kvm, host_checks};
pub use snapshot::Snapshots;

use crate::artifact::Verified;
use crate::keeper::{GUEST_ADDRESS, GUEST_MAC, HOST_ADDRESS, LINK_PREFIX, TAP};
use crate::timings;
use crate::{Connection, Inquiry, Keeper, Plan, Remains, Result, Runtime, Sandbox, Session};
use api::Api;
use awf_protocol::message::Troubles;
use awf_sys::Context;
use awf_sys::caller::Caller;
use awf_sys::cgroup::{Cgroup, Limits};
use awf_sys::fs::{fd_path, locate};
use awf_sys::process::first_ready;
use awf_sys::signal::Signals;
use awf_workspace::Medium;
use recorder::Recorder;
use serde_json::{Value, json};
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::Duration;
use vmm::{API_SOCKET, Control, Shape, Start, VSOCK, Vmm};

pub struct VirtualMachine {
    vmm: Box<dyn Vmm>,
    settings: Settings,
    kernel: Verified,
    rootfs: Verified,
    supervisor: Verified,
    formatter: scratch::Formatter,
    nft: PathBuf,
    planned: Option<Planned>,
    running: Option<Running>,
    /// The paths whose changes a recovery is for.
    only: Vec<PathBuf>,
}

struct Planned {
    shape: Shape,
    run_dir: PathBuf,
    /// Who the VMM runs as.
    owner: awf_sys::Ids,
    cgroup: Option<Cgroup>,
    limits: Limits,
    network: Value,
    keepable: Vec<(&'static str, String)>,
    /// The file server writes to the host for as long as it lives.
    shares_files: bool,
}

impl Planned {
    fn new(shape: Shape, run_dir: PathBuf, owner: awf_sys::Ids) -> Self {
        let (limits, network) = (Limits::default(), Value::Null);
        let (cgroup, keepable) = (None, Vec::new());
        Self { shape, run_dir, owner, cgroup, limits, network, keepable, shares_files: false }
    }
}

struct Running {
    run_dir: OwnedFd,
    process: OwnedFd,
    recorder: Recorder,
}

impl VirtualMachine {
    /// Takes the snapshot that an ordinary run will look for, if it is to start warm.
    pub fn warm_up(&self, caller: &Caller) -> Result<()> {
        let id = format!("setup-{}", std::process::id());
        self.quickest_start(caller, &self.shape(&id, Path::new(""), 1)).map(drop)
    }

    fn shape(&self, id: &str, images: &Path, trees: usize) -> Shape {
        Shape {
            id: id.to_owned(),
            vcpus: self.settings.vcpus,
            memory_mib: self.settings.memory_mib,
            disks: disks::list(self, images, trees),
            has_file_server: false,
            start: Start::Boot,
        }
    }

    fn quickest_start(&self, caller: &Caller, shape: &Shape) -> Result<Start> {
        match self.settings.snapshots.as_ref().filter(|_| disks::fit_placeholders(&self.settings)) {
            Some(snapshots) => Ok(Start::Restore(Box::new(snapshots.obtain(self, caller, shape)?))),
            None => Ok(Start::Boot),
        }
    }

    /// Starts the VMM and any file server. The supervisor will connect to the listener.
    fn launch(&self, planned: &Planned, keeper: &Keeper) -> Result<(Running, UnixListener)> {
        // By descriptor, because a socket's path is limited to 107 bytes.
        let run_dir = locate(&planned.run_dir)?;
        let listen = |name: &str| {
            let socket = fd_path(&run_dir).join(name);
            let listener = UnixListener::bind(&socket).to(format_args!("listen on {name}"))?;
            disks::give(&socket, planned.owner).map(|()| listener)
        };
        let listener = listen(&format!("{VSOCK}_{}", awf_protocol::VSOCK_PORT))?;
        let (mut recorder, ends) =
            Recorder::new(&self.vmm.outputs(), &fd_path(&run_dir), planned.owner)?;
        if planned.shape.has_file_server {
            let listener = listen(&format!("{VSOCK}_{}", awf_protocol::FILES_PORT))?;
            keeper.launch(1, &[listener.as_fd(), ends[2].as_fd(), ends[2].as_fd()])?;
        }
        let mut fds = Vec::from(ends);
        if self.vmm.control() == Control::InheritedSocket {
            fds.push(listen(API_SOCKET)?.into());
        }
        let process = keeper.launch(0, &fds.iter().map(AsFd::as_fd).collect::<Vec<_>>())?;
        recorder.start(process.try_clone().to("watch the VMM")?);
        Ok((Running { run_dir, process, recorder }, listener))
    }

    fn api<'a>(&self, running: &'a Running) -> Api<'a> {
        Api {
            vmm: self.title(),
            socket: fd_path(&running.run_dir).join(API_SOCKET),
            process: running.process.as_fd(),
            output: running.recorder.activity(),
            patience: self.settings.api_timeout,
            signals: None,
        }
    }

    fn summary(&self, planned: &Planned) -> Value {
        let limits = planned.limits;
        json!({
            "runtime": self.vmm.name(),
            "runId": planned.shape.id,
            "warmStart": matches!(planned.shape.start, Start::Restore(_)),
            "vcpuCount": planned.shape.vcpus,
            "memoryMib": planned.shape.memory_mib,
            "uid": planned.owner.uid,
            "gid": planned.owner.gid,
            "runDirectory": planned.run_dir.to_string_lossy(),
            "limits": { "memoryBytes": limits.memory_bytes, "cpus": limits.cpus, "pids": limits.pids },
            "sha256": {
                "kernel": self.kernel.sha256(),
                "rootfs": self.rootfs.sha256(),
                "supervisor": self.supervisor.sha256(),
            },
        })
    }
}

impl Runtime for VirtualMachine {
    fn name(&self) -> &'static str {
        self.vmm.name()
    }

    fn shows_host_tools(&self) -> bool {
        self.settings.host_tools
    }

    fn title(&self) -> &'static str {
        self.settings.engine.title()
    }

    fn is_virtual_machine(&self) -> bool {
        true
    }

    fn medium(&self, caller: &Caller, workspace: &Path) -> Result<Medium> {
        let guest = plan::ordinary(crate::sandbox::user(caller, workspace)?);
        Ok(Medium::Image { guest, limit_bytes: self.settings.max_workspace_bytes })
    }

    fn plan(&mut self, sandbox: &Sandbox<'_>) -> Result<Plan> {
        self.only = sandbox.only.to_vec();
        let (plan, planned) = plan::plan(self, sandbox)?;
        self.planned = Some(planned);
        Ok(plan)
    }

    fn start(
        &mut self,
        sandbox: &mut Sandbox<'_>,
        keeper: &Keeper,
        signals: &Signals,
    ) -> Result<Option<Connection>> {
        let planned = self.planned.as_ref().expect("a runtime is planned before it is started");
        let (owner, is_cold) = (planned.owner, matches!(planned.shape.start, Start::Boot));
        if is_cold {
            disks::write_initramfs(self, &disks::initramfs(sandbox), owner)?;
        }
        if !sandbox.recovering {
            disks::create_scratch(self, sandbox, owner)?;
            disks::link_trees(sandbox)?;
        }
        let (running, listener) = self.launch(planned, keeper)?;
        timings::mark("firewall and VMM launch");
        let api = Api { signals: Some(signals), ..self.api(&running) };
        let stream = self.vmm.boot(&planned.shape, &api).and_then(|()| {
            timings::mark("VMM configuration");
            api.await_guest(listener)
        });
        self.running = Some(running);
        Ok(Some(Connection {
            stream: stream?,
            machine: Some(plan::machine(sandbox, &planned.shape)?),
        }))
    }

    fn changes(&mut self, _: &Keeper, session: Option<&Session>) -> Result<Box<dyn Read>> {
        let session = session.filter(|session| session.has_exited() || !session.has_started());
        Ok(Box::new(session.ok_or(awf_protocol::Error::Closed)?.export(&self.only)))
    }

    fn stop(&mut self, keeper: &Keeper, inquiry: Inquiry) -> Result<Remains> {
        let Some(planned) = self.planned.take() else { return Ok(Remains::default()) };
        let (mut remains, collect_diagnostics) =
            (Remains::default(), inquiry == Inquiry::Diagnostics);
        if planned.shares_files {
            keeper.stop(1, Duration::ZERO)?;
        }
        // Otherwise the keeper kills the VMM, and the run does not wait for its memory to be freed.
        if let Some(running) = self.running.take().filter(|_| inquiry != Inquiry::None) {
            let api = self.api(&running);
            if collect_diagnostics {
                remains.diagnostics = self.vmm.inspect(&api);
            }
            let grace = self.vmm.shut_down(&api);
            first_ready(&[running.process.as_fd()], Some(grace))?;
            keeper.stop(0, grace)?;
            // A VMM may hold back console output until it exits.
            let outputs = running.recorder.finish();
            remains.last_words = recorder::last_words(&self.vmm.outputs(), &outputs);
            remains.diagnostics.extend(outputs.into_iter().filter(|_| collect_diagnostics));
        }
        if collect_diagnostics {
            let pretty = |value: &Value| format!("{value:#}\n").into_bytes();
            remains.diagnostics.extend([
                ("runtime.json", pretty(&self.summary(&planned))),
                ("network-plan.json", pretty(&planned.network)),
                ("network-diagnostics.txt", keeper.describe_network()?),
            ]);
        }
        let out_of_memory = planned.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory);
        let troubles = Troubles { out_of_memory, ..Troubles::default() };
        Ok(Remains { troubles, keepable: planned.keepable, ..remains })
    }
}

fn network_plan(sandbox: &Sandbox<'_>, namespace: Option<&str>) -> Value {
    let endpoint = |at: &awf_gateway::Endpoint| {
        let protocol = format!("{:?}", at.transport).to_lowercase();
        json!({ "ip": at.address.ip(), "port": at.address.port(), "protocol": protocol })
    };
    json!({
        "namespaceName": namespace,
        "tapName": TAP,
        "guestIp": GUEST_ADDRESS,
        "guestMac": GUEST_MAC,
        "guestGatewayIp": HOST_ADDRESS,
        "guestPrefixLength": LINK_PREFIX,
        "allowedEndpoints": sandbox.endpoints.iter().map(endpoint).collect::<Vec<_>>(),
    })
}
