//! What the host must offer. Each check's error says how to fix it.

use crate::{Error, Result, artifact};
use awf_sys::caller::Caller;
use awf_sys::cgroup::Hierarchy;
use awf_sys::{Context, chain};
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

pub type Check<T = ()> = std::result::Result<T, String>;

/// Finds a program that AWF executes on the host. `untrusted` is where a guest's files land.
pub fn find_tool(name: &str, package: &str, caller: &Caller, untrusted: &Path) -> Check<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/sbin", "/usr/bin", "/sbin", "/bin"].map(PathBuf::from);
    let found = (system.into_iter().chain(std::env::split_paths(&search)))
        .filter(|dir| dir.is_absolute())
        .filter_map(|dir| dir.join(name).canonicalize().ok())
        .find(|path| path.is_file() && !path.starts_with(untrusted))
        .ok_or(format!("required host tool \"{name}\" was not found on PATH; install {package}"))?;
    artifact::open_trusted(name, &found, caller)?;
    Ok(found)
}

pub fn tool_command(tool: &Path) -> Command {
    let mut command = Command::new(tool);
    command.env_clear().stdin(Stdio::null());
    command
}

/// Runs a tool to its end and returns what it printed.
pub fn run_tool(command: &mut Command) -> Result<String> {
    let tool = command.get_program().display().to_string();
    let output = command.output().to(format_args!("run {tool}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let said = String::from_utf8_lossy(&output.stderr);
    Err(Error::Tool { tool, output: format!("{}\n{}", output.status, said.trim_end()) })
}

pub fn open_kvm(vmm: &str, caller: &Caller) -> Check<File> {
    open_device("/dev/kvm", caller).map_err(|cause| {
        format!(
            "{vmm} requires readable and writable /dev/kvm ({cause}); \
             if it exists, join its group with `sudo usermod -aG kvm $USER` and log in again"
        )
    })
}

/// Some hosts offer a /dev/kvm that cannot run an ordinary kernel.
pub fn hardware_virtualisation(vmm: &str) -> Check {
    let info = File::open("/proc/cpuinfo").map_err(|error| format!("/proc/cpuinfo: {error}"))?;
    let flags = BufReader::new(info).lines().map_while(std::io::Result::ok);
    let mut flags = flags.take_while(|line| !line.is_empty()).filter(|l| l.starts_with("flags"));
    if flags.all(|line| line.split(' ').any(|flag| matches!(flag, "vmx" | "svm"))) {
        return Ok(());
    }
    Err(format!(
        "{vmm} requires hardware virtualisation, and this CPU shows neither vmx nor svm; enable it \
         in the firmware or the outer hypervisor, or use --container-runtime qemu --qemu-accel tcg"
    ))
}

pub fn tun_device(caller: &Caller) -> Check {
    open_device("/dev/net/tun", caller).map(drop).map_err(|cause| {
        format!(
            "a virtual machine requires readable and writable /dev/net/tun ({cause}); \
             load the tun module and give the device its usual mode 0666, or use sudo"
        )
    })
}

fn open_device(path: &str, caller: &Caller) -> Check<File> {
    let opened = caller.privileged(|| File::options().read(true).write(true).open(path));
    opened.map_err(|error| chain(&error))?.map_err(|error| error.to_string())
}

pub fn seccomp() -> Check {
    fs::metadata("/proc/sys/kernel/seccomp/actions_avail").map(drop).map_err(|error| {
        format!("the kernel offers no seccomp filters ({error}); it needs CONFIG_SECCOMP_FILTER")
    })
}

pub fn landlock() -> Check {
    awf_sys::confine::landlock_version().filter(|version| *version >= 3).map(drop).ok_or_else(|| {
        "The running kernel does not report Landlock in /sys/kernel/security/lsm, or only one older \
         than version 3; boot Linux 6.2 or later with landlock in its lsm= list"
            .to_owned()
    })
}

pub fn cgroup_v2(vmm: &str) -> Check {
    match Hierarchy::host_version().map_err(|error| chain(&error))? {
        Some(2) => Ok(()),
        _ => Err(format!(
            "{vmm} requires the cgroup v2 unified hierarchy, and this host's controllers are not \
             on it; boot with systemd.unified_cgroup_hierarchy=1"
        )),
    }
}

/// Where the keeper will be able to create a cgroup.
pub fn cgroups(caller: &Caller) -> awf_sys::Result<Option<Hierarchy>> {
    caller.privileged(Hierarchy::find)?
}

/// Adds the likely cause and its remedy to a failure to create or use namespaces.
pub(crate) fn explain_namespaces(caller: &Caller, failure: &str) -> String {
    let is = |setting: &str, value: &str| {
        fs::read_to_string(Path::new("/proc/sys").join(setting)).is_ok_and(|v| v.trim() == value)
    };
    let remedy = if caller.has_root() {
        "root lacks CAP_SYS_ADMIN here, as in a container; run AWF in a privileged one"
    } else if is("kernel/apparmor_restrict_unprivileged_userns", "1") {
        "AppArmor restricts user namespaces here, as on Ubuntu 24.04; run `sudo -E awf`, or install \
         the profile that `awf doctor --apparmor-profile` prints"
    } else if is("user/max_user_namespaces", "0") || is("kernel/unprivileged_userns_clone", "0") {
        "user namespaces are turned off; run `sudo -E awf`, or raise the sysctls \
         user.max_user_namespaces and kernel.unprivileged_userns_clone"
    } else {
        "this user may not use namespaces here; run `sudo -E awf`"
    };
    format!("{failure}; {remedy}")
}
