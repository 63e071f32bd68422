//! Turns settings into what the runtime, the gateway and the command need. Nothing starts here.

use crate::host::Host;
use crate::options::container::RuntimeName;
use crate::options::{Options, credentials, network, workspace};
use anyhow::{Context, Result, ensure};
use awf_credentials::{API_PROXY_ADDRESS, API_PROXY_PORTS, Credentials};
use awf_gateway::{Endpoint, Gateway, GuestSetup};
use awf_protocol::message::{Job, Strays};
use awf_runtime::{GuestFile, HostView, Mount, Runtime, Sandbox};
use awf_workspace::{Begin, Medium, STRAYS, Store, Transaction};
use std::ffi::OsString;
use std::fs;
use std::io::IsTerminal;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};

const STANDARD_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The host directories of a run, all canonical.
pub struct Places {
    pub workspace: PathBuf,
    mounts: Vec<Mount>,
    logs_dir: Option<PathBuf>,
    audit_dir: Option<PathBuf>,
    work_dir: Option<PathBuf>,
    /// AWF's own files.
    masked: Vec<PathBuf>,
    store: Store,
}

impl Places {
    pub fn resolve(host: &Host, options: &Options) -> Result<Self> {
        let workspace = options.workspace.locate(host)?;
        host.ensure_narrow(&workspace, "the workspace")?;
        let output = |dir: Option<&Path>| dir.map(create).transpose();
        let audit_dir =
            options.logging.audit_dir.as_deref().or(host.variable("AWF_AUDIT_DIR").map(Path::new));
        let (logs_dir, audit_dir) =
            (output(options.logging.proxy_logs_dir.as_deref())?, output(audit_dir)?);
        let work_dir = output(options.container.work_dir.as_deref())?;
        let store = host.store()?;
        let state_dir = host.state_dir.canonicalize()?;
        ensure!(
            !state_dir.starts_with(&workspace),
            "the workspace holds AWF's state directory {}; point XDG_STATE_HOME elsewhere",
            state_dir.display()
        );
        let own = [&host.config_dir, &host.state_dir, &host.data_dir, &host.cache_dir];
        let mounts = options.container.mounts(host, &workspace)?;
        let shared: Vec<_> = mounts.iter().map(|mount| &mount.host).chain([&workspace]).collect();
        for dir in own.into_iter().filter(|dir| !dir.exists()) {
            // Otherwise the guest could create it, with settings of its own choice.
            let parent = dir.ancestors().find_map(|part| part.canonicalize().ok());
            if parent.is_some_and(|parent| shared.iter().any(|root| parent.starts_with(root))) {
                create(dir)?;
            }
        }
        let mut masked: Vec<_> = own.into_iter().flat_map(|dir| dir.canonicalize()).collect();
        masked.extend([&logs_dir, &audit_dir, &work_dir].into_iter().flatten().cloned());
        ensure!(
            !masked.contains(&workspace),
            "logs and work files need a directory other than the workspace itself"
        );
        // Outputs that are put around the workspace, in /tmp say, are not in the guest's view.
        masked.retain(|dir| !workspace.starts_with(dir));
        options.filesystem.check(&workspace, &mounts)?;
        Ok(Self { workspace, mounts, logs_dir, audit_dir, work_dir, masked, store })
    }
}

fn create(dir: &Path) -> Result<PathBuf> {
    let created = fs::create_dir_all(dir).and_then(|()| dir.canonicalize());
    created.with_context(|| format!("cannot create {}", dir.display()))
}

pub struct Prepared {
    pub transaction: Transaction,
    /// In live mode, the paths that stay read-only.
    pub live: Option<Vec<PathBuf>>,
    pub audit_dir: PathBuf,
    places: Places,
    view: Option<HostView>,
    files: Vec<GuestFile>,
    network: GuestSetup,
    endpoints: Vec<Endpoint>,
    local_ranges: Vec<(Ipv4Addr, u8)>,
}

impl Prepared {
    pub fn new(
        host: &Host,
        options: &Options,
        command: &[OsString],
        places: Places,
        runtime: &dyn Runtime,
    ) -> Result<(Self, Gateway, Job)> {
        let (home, is_vm) = (&host.caller.home, runtime.is_virtual_machine());
        let credentials = credentials::credentials(options, host)?;
        let mut config = network::gateway_config(options, host, &credentials)?;
        let survey = || HostView::survey(home, &places.workspace, &host.environment);
        let view = runtime.shows_host_tools().then(survey);
        let is_live = options.workspace.mode == Some(workspace::Mode::Live);
        let xdg = host.variable("XDG_CONFIG_HOME").map(Path::new);
        let protect = || awf_workspace::protected_paths(&places.workspace, Some(home), xdg);
        let live = is_live.then(protect).transpose()?;
        let begin = begin(host, options, command, &places, view.as_ref(), &credentials)?;
        let medium =
            if is_live { Medium::Live } else { runtime.medium(&host.caller, &places.workspace)? };
        let take_snapshot = || places.store.begin(Begin { medium, ..begin });
        let transaction =
            crate::progress::show("Taking a snapshot of the workspace", take_snapshot)?;

        let record_logs = transaction.dir().join("logs");
        config.logs_dir = places.logs_dir.clone().unwrap_or_else(|| record_logs.clone());
        let audit_dir = places.audit_dir.clone().unwrap_or(record_logs);
        config.audit_dir = Some(audit_dir.clone());
        let mut files: Vec<_> = (credentials.home_files().into_iter())
            .map(|file| GuestFile {
                path: home.join(file.path),
                mode: file.mode,
                contents: file.bytes,
            })
            .collect();
        let git = awf_workspace::guest_git_config(home, xdg);
        files.push(GuestFile { path: home.join(".gitconfig"), mode: 0o644, contents: git });

        let open = || {
            config.credentials = credentials.clone();
            if let Some(dir) = &places.logs_dir {
                std::os::unix::fs::symlink(dir, transaction.dir().join(network::LOGS_LINK))?;
            }
            let gateway = Gateway::open(config)?;
            let network = gateway.guest();
            let mut job = job(host, options, command, &places.workspace);
            if !is_live {
                job.strays = strays(home, &places);
            }
            let mut set = variables(host, options, &job, &places.workspace, is_vm);
            set.extend(view.iter().flat_map(HostView::environment).cloned());
            let image =
                options.container.image(host)?.into_iter().flat_map(|image| image.environment);
            set.extend(image.filter(|(name, _)| name != "HOME").map(|(k, v)| (k.into(), v.into())));
            set.extend(transaction.environment().into_iter().map(|(k, v)| (k.into(), v.into())));
            set.extend(network.env.iter().map(|(name, value)| (name.into(), value.into())));
            let requests = credentials::requests(options);
            let environment = credentials.guest_environment(
                runtime.title(),
                set,
                &requests,
                &host.environment,
            )?;
            job.environment = environment.into_iter().collect();
            anyhow::Ok((gateway, network, job))
        };
        let (gateway, mut network, job) = match open() {
            Ok(opened) => opened,
            Err(error) => {
                transaction.abandon();
                return Err(error);
            }
        };
        for warning in gateway.warnings() {
            tracing::warn!("{warning}");
        }
        let shared = std::mem::take(&mut network.files).into_iter();
        files.extend(shared.map(|(path, contents)| GuestFile { path, mode: 0o644, contents }));
        let (endpoints, local_ranges) = (gateway.endpoints(), gateway.local_ranges());
        let prepared = Self {
            transaction,
            live,
            audit_dir,
            places,
            view,
            files,
            network,
            endpoints,
            local_ranges,
        };
        Ok((prepared, gateway, job))
    }

    pub fn sandbox<'a>(&'a mut self, host: &'a Host, options: &'a Options) -> Sandbox<'a> {
        Sandbox {
            live: self.live.as_deref(),
            host: self.view.as_ref(),
            allow_write: options.filesystem.allow_write.as_deref(),
            mounts: &self.places.mounts,
            masked: &self.places.masked,
            files: &self.files,
            hosts: &self.network.hosts,
            nameserver: self.network.nameserver,
            endpoints: &self.endpoints,
            local_ranges: &self.local_ranges,
            work_dir: self.places.work_dir.as_deref(),
            memory_limit: options.container.memory_limit.map(u64::from),
            max_processes: options.container.max_processes(),
            allow_user_namespaces: options.container.allow_user_namespaces,
            recovering: false,
            ..Sandbox::for_recovery(&host.caller, &mut self.transaction)
        }
    }

    /// This process reads the guest's bytes from here on, so it may write only where a run must.
    pub fn confine_this_process(&self, host: &Host) -> Result<()> {
        let trees = self.transaction.trees().iter().map(|tree| tree.path.clone());
        let mut writable = vec![host.state_dir.clone(), self.audit_dir.clone(), "/dev/null".into()];
        writable.extend(trees.chain(self.places.work_dir.clone()));
        Ok(awf_sys::confine::restrict_files(&["/".into()], &writable)?)
    }
}

fn begin(
    host: &Host,
    options: &Options,
    command: &[OsString],
    places: &Places,
    view: Option<&HostView>,
    credentials: &Credentials,
) -> Result<Begin> {
    let inside = places.masked.iter().filter_map(|dir| dir.strip_prefix(&places.workspace).ok());
    Ok(Begin {
        run_id: super::new_id()?,
        workspace: places.workspace.clone(),
        command: command
            .iter()
            .map(|word| credentials.redact(&word.to_string_lossy()).into())
            .collect(),
        runtime: options.container.container_runtime.unwrap_or_default().to_string(),
        hide_paths: inside.map(Path::to_owned).collect(),
        visible: view.map(HostView::roots).unwrap_or_default(),
        masked: places.masked.clone(),
        home: Some(host.caller.home.clone()),
        xdg_config_home: host.variable("XDG_CONFIG_HOME").map(Into::into),
        ..options.workspace.begin(host)?
    })
}

/// The guest's own directories above the workspace, where `..` leads. It ends at one that tools fill
/// with files of their own.
fn strays(home: &Path, places: &Places) -> Strays {
    let is_busy =
        |dir: &Path| [home, "/tmp".as_ref(), "/var/tmp".as_ref(), "/".as_ref()].contains(&dir);
    let parent = places.workspace.parent();
    let higher = places.workspace.ancestors().skip(1).take_while(|dir| !is_busy(dir)).skip(1);
    let is_mounted = |dir: &Path| places.mounts.iter().any(|mount| dir.starts_with(&mount.guest));
    let directories = parent.into_iter().chain(higher).filter(|dir| !is_mounted(dir));
    Strays {
        directories: directories.map(Into::into).collect(),
        destination: places.workspace.join(STRAYS).into(),
    }
}

/// The job, with its environment still empty.
fn job(host: &Host, options: &Options, command: &[OsString], workspace: &Path) -> Job {
    let container = &options.container;
    let is_interactive = std::io::stdin().is_terminal() && std::io::stdout().is_terminal();
    let umask = rustix::process::umask(rustix::fs::Mode::empty());
    rustix::process::umask(umask);
    let current = std::env::current_dir().ok().filter(|dir| dir.starts_with(workspace));
    let start = current.filter(|_| host.variable("GITHUB_WORKSPACE").is_none());
    Job {
        command: command.to_vec(),
        environment: Vec::new(),
        directory: container
            .container_work_dir
            .as_ref()
            .map(|dir| workspace.join(dir))
            .or(start)
            .unwrap_or_else(|| workspace.to_owned()),
        umask: umask.bits(),
        max_processes: container.max_processes(),
        terminal: (container.tty || is_interactive).then(awf_runtime::terminal_size),
        proxy: awf_gateway::PROXY_ADDRESS,
        api_proxy: SocketAddrV4::new(API_PROXY_ADDRESS, API_PROXY_PORTS[0]),
        watch: Default::default(),
        strays: Strays::default(),
    }
}

/// The variables that describe the guest to itself.
fn variables(
    host: &Host,
    options: &Options,
    job: &Job,
    workspace: &Path,
    is_vm: bool,
) -> Vec<(OsString, OsString)> {
    let runtime = options.container.container_runtime.unwrap_or_default().to_string();
    let mut set: Vec<(&str, OsString)> = vec![
        ("PATH", STANDARD_PATH.into()),
        ("HOME", host.caller.home.clone().into()),
        ("PWD", job.directory.clone().into()),
        ("GITHUB_WORKSPACE", workspace.into()),
        ("AWF_WORKDIR", job.directory.clone().into()),
        ("AWF_RUNTIME", runtime.into()),
    ];
    match job.terminal {
        None => set.push(("NO_COLOR", "1".into())),
        Some(_) => {
            set.push(("TERM", host.variable("TERM").unwrap_or("xterm-256color".as_ref()).into()))
        }
    }
    if !is_vm
        && (host.caller.ids.uid == 0
            || options.container.container_runtime == Some(RuntimeName::Gvisor))
    {
        // Claude Code refuses to work unattended as uid 0 unless told that this is a sandbox.
        set.push(("IS_SANDBOX", "1".into()));
    }
    set.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
