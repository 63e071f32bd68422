//! One case's private machine: a caller with a home and a workspace, and a network of mocks.

use crate::mock::Network;
use crate::{Caller, Output, Run, Runtime, eventually};
use std::cell::Cell;
use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

/// The ordinary user. No account needs to exist.
const USER: u32 = 4242;

pub struct World {
    pub runtime: Runtime,
    pub caller: Caller,
    /// The caller's user and group id.
    pub uid: u32,
    /// Holds the next three, and belongs to the caller.
    pub dir: PathBuf,
    pub home: PathBuf,
    pub workspace: PathBuf,
    /// Every run's `--proxy-logs-dir` and `--audit-dir`.
    pub logs: PathBuf,
    pub awf_path: PathBuf,
    /// The guest bundle with the VMMs. It exists for cases on a VM runtime.
    pub bundle: PathBuf,
    pub network: Network,
    uses_host_tools: Cell<bool>,
}

impl World {
    pub(crate) fn create(stage: &Path, runtime: Runtime, caller: Caller) -> Self {
        let dir = std::env::current_dir().unwrap();
        fs::set_permissions(&dir, Permissions::from_mode(0o755)).unwrap();
        let world = Self {
            runtime,
            caller,
            uid: if caller == Caller::Root { 0 } else { USER },
            home: dir.join("home"),
            workspace: dir.join("workspace"),
            logs: dir.join("logs"),
            awf_path: stage.join("bin/awf"),
            bundle: stage.join("bundle"),
            network: Network::create(&dir.join("network")),
            uses_host_tools: Cell::new(false),
            dir,
        };
        for dir in [&world.dir, &world.home, &world.workspace] {
            fs::create_dir_all(dir).unwrap();
            world.give(dir);
        }
        fs::set_permissions(&world.home, Permissions::from_mode(0o700)).unwrap();
        world.admin("mkdir -p /run/netns && mount -t tmpfs tmpfs /run/netns");
        if runtime.is_vm() {
            world.open_device("/dev/net/tun");
        }
        if runtime.needs_kvm() {
            // Hashing is slow under emulation, so worlds share what each run remembers of it.
            let shared = stage.join(format!("verified-{}", world.uid)).display().to_string();
            world.outside("mkdir -p ~/.local/state/awf/verified").ok();
            world.admin(&format!(
                "install -d -o {} {shared}; mount --bind {shared} home/.local/state/awf/verified",
                world.uid
            ));
        }
        if runtime.needs_kvm() && caller == Caller::User {
            world.open_device("/dev/kvm");
        }
        world
    }

    /// Covers a device with a node that everyone may use, in this world alone.
    fn open_device(&self, path: &str) {
        let number = fs::metadata(path).unwrap().rdev();
        let (major, minor) = (rustix::fs::major(number), rustix::fs::minor(number));
        let node = format!("/run/netns/.{major}-{minor}");
        self.admin(&format!("mknod -m 666 {node} c {major} {minor} && mount --bind {node} {path}"));
    }

    /// Runs a set-up script as root, in the world's directory. It must succeed.
    #[track_caller]
    pub fn admin(&self, script: &str) -> String {
        Command::new("bash").args(["-ec", script]).current_dir(&self.dir).run().ok().stdout
    }

    /// A program outside any sandbox, as the caller's own user, with a small clean environment.
    pub fn program(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = self.as_root(program);
        command.uid(self.uid).gid(self.uid);
        command
    }

    fn as_root(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().current_dir(&self.workspace).stdin(Stdio::null());
        command.env("PATH", "/usr/local/bin:/usr/bin:/bin:/usr/sbin").env("HOME", &self.home);
        for name in ["SSL_CERT_FILE", "GIT_SSL_CAINFO"] {
            command.env(name, &self.network.ca_file);
        }
        command
    }

    /// Runs a script outside any sandbox, as a control or to inspect the host.
    pub fn outside(&self, script: &str) -> Output {
        self.program("bash").args(["-ec", script]).run()
    }

    /// `awf` with no arguments yet, as the caller would start it.
    pub fn awf(&self) -> Command {
        if self.caller != Caller::Sudo {
            return self.program(&self.awf_path);
        }
        let mut command = self.as_root(&self.awf_path);
        command.env("SUDO_UID", USER.to_string()).env("SUDO_GID", USER.to_string());
        command
    }

    /// The flags that select this world's runtime and give it its artifacts.
    pub fn runtime_flags(&self) -> Vec<String> {
        let runtime = self.runtime.name();
        let mut files =
            vec![("kernel", "kernel", "vmlinux.bin"), ("rootfs", "rootfs", "rootfs.ext4")];
        files.push(("supervisor", "supervisor", "awf-supervisor"));
        let mut flags =
            vec![format!("--container-runtime={runtime}"), format!("--{runtime}-vcpus=1")];
        match self.runtime {
            Runtime::Namespace => return Vec::new(),
            Runtime::Gvisor => return flags[..1].to_vec(),
            Runtime::Qemu if crate::suite::has_kvm() && self.caller != Caller::User => {}
            Runtime::Qemu => flags.push("--qemu-accel=tcg".into()),
            Runtime::Firecracker => files.push(("jailer-binary", "jailer", "jailer")),
            Runtime::CloudHypervisor => {}
        }
        flags.extend(self.uses_host_tools.get().then(|| "--host-tools".to_owned()));
        if self.runtime.needs_kvm() {
            files.push(("binary", "binary", runtime));
            flags.extend([
                format!("--{runtime}-preview"),
                format!("--{runtime}-api-timeout-ms=60000"),
            ]);
        }
        for (path_flag, digest_flag, file) in files {
            flags.push(format!("--{runtime}-{path_flag}={}", self.bundle.join(file).display()));
            flags.push(format!("--{runtime}-{digest_flag}-sha256={}", self.digest(file)));
        }
        flags
    }

    /// From here on, a virtual machine has the same tools as the default runtime.
    pub fn use_host_tools(&self) {
        self.uses_host_tools.set(true);
    }

    /// The SHA-256 of a file of the bundle.
    pub fn digest(&self, file: &str) -> String {
        let sums = fs::read_to_string(self.bundle.join("SHA256SUMS")).unwrap();
        sums.lines().find_map(|line| line.strip_suffix(&format!("  {file}"))).unwrap().to_owned()
    }

    /// `awf FLAGS -- SCRIPT` on this world's runtime. A flag given here overrides the world's own.
    pub fn command(&self, flags: &[&str], script: &str) -> Command {
        let mut command = self.awf();
        command.args(self.runtime_flags());
        command.arg("--proxy-logs-dir").arg(&self.logs).arg("--audit-dir").arg(&self.logs);
        command.args(flags).args(["--", script]);
        command
    }

    /// Has another program, given by its first words, start `awf` as the caller would.
    pub fn through(&self, words: &[&str], awf: &Command) -> Command {
        let start = if self.caller == Caller::Sudo { Self::as_root } else { Self::program };
        let mut command = start(self, words[0]);
        command.envs(awf.get_envs().filter_map(|(name, value)| Some((name, value?))));
        command.args(&words[1..]).arg(awf.get_program()).args(awf.get_args());
        command
    }

    pub fn run(&self, flags: &[&str], script: &str) -> Output {
        self.command(flags, script).run()
    }

    /// Writes a file for the caller. A relative path is in the workspace.
    pub fn write(&self, path: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.workspace.join(path);
        let missing: Vec<_> = path.ancestors().take_while(|part| !part.exists()).collect();
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(&path, contents).unwrap();
        missing.iter().for_each(|part| self.give(part));
        path
    }

    /// Reads a file. A relative path is in the workspace.
    #[track_caller]
    pub fn read(&self, path: impl AsRef<Path>) -> String {
        let path = self.workspace.join(path);
        let bytes = fs::read(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()));
        String::from_utf8_lossy(&bytes).into_owned()
    }

    fn give(&self, path: &Path) {
        std::os::unix::fs::lchown(path, Some(self.uid), Some(self.uid)).unwrap();
    }

    /// The records of the runs so far.
    pub fn records(&self) -> Vec<PathBuf> {
        let runs = fs::read_dir(self.home.join(".local/state/awf/runs")).into_iter().flatten();
        runs.map(|entry| entry.unwrap().path()).collect()
    }

    /// The id and name of each process in this world, the case's own aside.
    pub fn processes(&self) -> Vec<(i32, String)> {
        let describe = |entry: fs::DirEntry| {
            let pid: i32 = entry.file_name().to_str()?.parse().ok()?;
            let name = fs::read_to_string(entry.path().join("comm")).ok()?;
            (pid != 1 && pid != rustix::process::getpid().as_raw_pid())
                .then(|| (pid, name.trim().to_owned()))
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(describe).collect()
    }

    /// What runs have left: processes, temporary files, named namespaces and cgroups.
    pub fn residue(&self) -> Vec<String> {
        let is_ours = |name: &str| {
            ["awf", "runsc", "exe", "qemu", "firecracker", "jailer", "cloud-hyp"]
                .iter()
                .any(|p| name.starts_with(p))
        };
        let processes = self.processes().into_iter().filter(|(_, name)| is_ours(name));
        let mut paths = Vec::new();
        for record in self.records() {
            let id = record.file_name().unwrap().to_str().unwrap();
            paths.extend([
                record.join("work"),
                record.join("scratch"),
                format!("/run/netns/awffc-{id}").into(),
            ]);
            let cgroup = |controller| {
                format!("/sys/fs/cgroup/{controller}/awf-{}/{id}", self.runtime.name()).into()
            };
            paths.extend(["", "memory", "cpu", "pids"].map(cgroup));
        }
        let paths =
            paths.into_iter().filter(|path| path.exists()).map(|path| path.display().to_string());
        paths.chain(processes.map(|process| format!("{process:?}"))).collect()
    }

    /// Every case ends with this check.
    #[track_caller]
    pub fn assert_no_residue(&self) {
        eventually(|| match self.residue() {
            left if left.is_empty() => Ok(()),
            left => Err(format!("left behind: {left:?}")),
        });
    }
}
