//! The built-in runtime: the launcher's namespaces and filter, with or without gVisor inside.

use crate::host_view::Layering;
use crate::{Connection, Inquiry, Keeper, Plan, Remains, Result, Runtime, Sandbox, Session, host};
use crate::{exposure, gvisor};
use awf_changes::Xattrs;
use awf_protocol::message::Troubles;
use awf_sys::caller::Caller;
use awf_sys::cgroup::{Cgroup, Limits};
use awf_sys::seccomp::{Profile, Watch};
use awf_sys::signal::Signals;
use awf_sys::view::{Overlay, Patch, Source, View};
use awf_sys::{Context, Ids};
use awf_workspace::{Medium, Tree};
use std::fs;
use std::io::{self, PipeReader, Read};
use std::os::fd::AsFd;
use std::os::unix::{fs::MetadataExt, net::UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Default)]
pub struct Namespace {
    /// The path of `runsc`, if the guest runs on gVisor.
    runsc: Option<PathBuf>,
    cgroup: Option<Cgroup>,
    supervisor_errors: Option<PipeReader>,
    keepable: Vec<(&'static str, String)>,
    upper_layers: Vec<PathBuf>,
}

impl Namespace {
    /// No program under `untrusted` is taken for `runsc`.
    pub fn on_gvisor(caller: &Caller, untrusted: &Path) -> Result<Self> {
        Ok(Self { runsc: Some(gvisor::find(caller, untrusted)?), ..Self::default() })
    }
}

impl Runtime for Namespace {
    fn name(&self) -> &'static str {
        if self.runsc.is_some() { "gvisor" } else { "namespace" }
    }

    fn title(&self) -> &'static str {
        if self.runsc.is_some() { "gVisor" } else { "namespace" }
    }

    fn shows_host_tools(&self) -> bool {
        true
    }

    fn is_virtual_machine(&self) -> bool {
        false
    }

    fn medium(&self, caller: &Caller, workspace: &Path) -> Result<Medium> {
        let user = crate::sandbox::user(caller, workspace)?;
        Ok(Medium::Directory { guest: if self.runsc.is_some() { Ids::ROOT } else { user } })
    }

    fn plan(&mut self, sandbox: &Sandbox<'_>) -> Result<Plan> {
        let trees = sandbox.copied_trees().iter().enumerate();
        self.upper_layers =
            trees.map(|(index, tree)| overlay(sandbox, index, tree).upper()).collect();
        if sandbox.recovering {
            return plan_recovery(sandbox);
        }
        for dir in [sandbox.transaction.scratch(), sandbox.throwaway()] {
            fs::create_dir_all(&dir).to(format_args!("create {}", dir.display()))?;
        }
        let (mut supervisor, layering) = exposure::launch(sandbox, &["socket"], true)?;
        let view = &mut supervisor.view;
        for (path, name) in sandbox.private_directories() {
            view.add(path, Source::Scratch(sandbox.throwaway().join(name)));
        }
        let overlays = add_overlays(view, sandbox, &layering);
        sandbox.furnish(view, if self.runsc.is_some() { Ids::ROOT } else { sandbox.user()? })?;
        let writes_to_host = sandbox.live.is_some() || sandbox.mounts.iter().any(|m| m.writable);
        let forbid_setuid = writes_to_host && layering.stand_in.is_some();
        supervisor.filter = Some(Profile { forbid_setuid });
        if let Some(runsc) = &self.runsc {
            gvisor::wrap(&mut supervisor, runsc, sandbox);
        }

        self.cgroup = memory_cgroup(sandbox, self.name())?;
        self.keepable = vec![("layers", sandbox.throwaway().display().to_string())];
        Ok(Plan {
            launches: vec![supervisor],
            cgroup: self.cgroup.clone(),
            overlays: overlays.iter().map(|overlay| layers(overlay, sandbox)).collect(),
            ..Plan::new(sandbox)
        })
    }

    fn start(
        &mut self,
        sandbox: &mut Sandbox<'_>,
        keeper: &Keeper,
        _: &Signals,
    ) -> Result<Option<Connection>> {
        if sandbox.recovering {
            return Ok(None);
        }
        let (stream, theirs) = UnixStream::pair().to("create the supervisor's link")?;
        let (errors, report) = io::pipe().to("create a pipe")?;
        self.supervisor_errors = Some(errors);
        keeper.launch(0, &[theirs.as_fd(), report.as_fd(), report.as_fd()])?;
        Ok(Some(Connection { stream, machine: None }))
    }

    fn watch(&self, sandbox: &Sandbox<'_>) -> Watch {
        if self.runsc.is_some() {
            return Watch::default();
        }
        Watch {
            renames: !sandbox.caller.has_root(),
            user_namespaces: !sandbox.allow_user_namespaces,
        }
    }

    fn changes(&mut self, keeper: &Keeper, session: Option<&Session>) -> Result<Box<dyn Read>> {
        if session.is_some_and(Session::has_exited) && self.runsc.is_none() {
            // Only the supervisor is left, with nothing more to say. Its end can wait.
            self.supervisor_errors = None;
        } else {
            keeper.stop(0, Duration::ZERO)?;
        }
        let (stream, writer) = io::pipe().to("create a pipe")?;
        let (errors, report) = io::pipe().to("create a pipe")?;
        // A larger pipe only saves time.
        let _ = rustix::pipe::fcntl_setpipe_size(&stream, 1 << 20);
        keeper.export(writer.as_fd(), report.as_fd())?;
        Ok(Box::new(Exported { stream, errors }))
    }

    fn upper_layers(&self) -> Vec<PathBuf> {
        self.upper_layers.clone()
    }

    fn await_end(&mut self, keeper: &Keeper) -> Result<()> {
        keeper.stop(0, Duration::ZERO)
    }

    fn stop(&mut self, keeper: &Keeper, _: Inquiry) -> Result<Remains> {
        if self.supervisor_errors.is_some() {
            keeper.stop(0, Duration::ZERO)?;
        }
        let errors = self.supervisor_errors.take().map(io::read_to_string);
        let out_of_memory = self.cgroup.as_ref().is_some_and(Cgroup::ran_out_of_memory);
        Ok(Remains {
            last_words: errors.and_then(io::Result::ok).unwrap_or_default(),
            troubles: Troubles { out_of_memory, ..Troubles::default() },
            keepable: std::mem::take(&mut self.keepable),
            ..Remains::default()
        })
    }
}

/// Adds the workspace's trees, unless they are live.
fn add_overlays(view: &mut View, sandbox: &Sandbox<'_>, layering: &Layering) -> Vec<Overlay> {
    let mut overlays = Vec::new();
    for (index, tree) in sandbox.copied_trees().iter().enumerate() {
        let (ids, rootless) = (layering.workspace_ids(), layering.rootless);
        let overlay = Overlay { ids, rootless, ..overlay(sandbox, index, tree) };
        view.add(&tree.path, Source::Overlay(overlay.clone()));
        overlays.push(overlay);
    }
    overlays
}

fn overlay(sandbox: &Sandbox<'_>, index: usize, tree: &Tree) -> Overlay {
    let hidden = tree.hidden.iter().map(|path| Patch { path: path.clone(), contents: None });
    Overlay {
        layers: tree.layers.iter().map(Into::into).collect(),
        store: sandbox.transaction.scratch().join(index.to_string()),
        patches: sandbox.patches(tree).into_iter().chain(hidden).collect(),
        volatile: true,
        ..Overlay::default()
    }
}

fn layers(overlay: &Overlay, sandbox: &Sandbox<'_>) -> awf_changes::Overlay {
    awf_changes::Overlay {
        upper: overlay.upper(),
        lowers: overlay.lowers(),
        xattrs: if overlay.rootless { Xattrs::User } else { Xattrs::Trusted },
        is_local: true,
        only: sandbox.only.to_vec(),
    }
}

fn plan_recovery(sandbox: &Sandbox<'_>) -> Result<Plan> {
    let mut overlays = Vec::new();
    for (index, tree) in sandbox.transaction.trees().iter().enumerate() {
        let mut overlay = overlay(sandbox, index, tree);
        let work = overlay.store.join("work").metadata().to("find the run's upper layer")?;
        overlay.rootless = work.uid() != 0;
        if !overlay.rootless && !sandbox.caller.has_root() {
            return Err("the run was started with sudo, so recover it with sudo".to_owned().into());
        }
        overlays.push(layers(&overlay, sandbox));
    }
    Ok(Plan { overlays, ..Plan::new(sandbox) })
}

fn memory_cgroup(sandbox: &Sandbox<'_>, runtime: &str) -> Result<Option<Cgroup>> {
    let Some(bytes) = sandbox.memory_limit else { return Ok(None) };
    let limits = Limits { memory_bytes: Some(bytes), ..Limits::default() };
    let hierarchy =
        host::cgroups(sandbox.caller)?.filter(|found| found.enforceable(limits) == limits);
    let hierarchy = hierarchy.ok_or_else(|| {
        "--memory-limit needs a cgroup with the memory controller, and this user has none; \
         run AWF with sudo, or under `systemd-run --user --scope`"
            .to_owned()
    })?;
    Ok(Some(Cgroup::plan(&hierarchy, &format!("awf-{runtime}"), sandbox.transaction.id(), limits)))
}

/// The exporter's stream. If that ends early, reading fails with the exporter's reason.
struct Exported {
    stream: PipeReader,
    errors: PipeReader,
}

impl Read for Exported {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        match self.stream.read(into)? {
            0 => match io::read_to_string(&mut self.errors)? {
                reason if reason.is_empty() => Ok(0),
                reason => Err(io::Error::other(reason)),
            },
            count => Ok(count),
        }
    }
}
