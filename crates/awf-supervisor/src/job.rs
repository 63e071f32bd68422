//! Starts the command, reaps its orphans, and ends what it leaves running.

use crate::{Failure, machine, rename, stdio, strays};
use awf_protocol::Link;
use awf_protocol::message::{Exit, FromGuest, Job, Troubles, WindowSize};
use awf_sys::notify::{Call, Listener};
use awf_sys::seccomp::Watch;
use awf_sys::{Context, Ids};
use rustix::fs::Access;
use rustix::io::Errno;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions};
use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

static USER_NAMESPACE_REFUSED: AtomicBool = AtomicBool::new(false);

pub struct Running {
    terminal: Option<File>,
}

impl Running {
    pub fn resize(&self, size: WindowSize) -> std::io::Result<()> {
        self.terminal.as_ref().map_or(Ok(()), |terminal| stdio::resize(terminal, size))
    }
}

/// `user` is given in a virtual machine, where the supervisor is root.
pub fn start(job: &Job, user: Option<Ids>, link: &Link<FromGuest>) -> Result<Running, Failure> {
    process::umask(job.umask.into());
    let stdio = stdio::connect(link, job.terminal, user).to("connect the standard streams")?;
    let command = command(job, user, stdio.ends);
    let (link, watch, max_processes) = (link.clone(), job.watch, job.max_processes);
    let directory = job.directory.clone();
    let strays = strays::Watch::start(&job.strays);
    thread::spawn(move || {
        let message = match spawn(command, watch, max_processes) {
            Ok(pid) if link.send(&FromGuest::Started).is_ok() => {
                let code = reap(pid);
                drop(stdio.while_running);
                strays.save();
                let troubles = Troubles {
                    user_namespace_refused: USER_NAMESPACE_REFUSED.load(Ordering::Relaxed),
                    ..user.map(|_| machine::settle()).unwrap_or_default()
                };
                FromGuest::Exited(Exit { code, troubles })
            }
            Ok(_) => return Ok(()),
            Err(error) => {
                FromGuest::Failed(format!("in {}: {}", directory.display(), awf_sys::chain(&error)))
            }
        };
        link.send(&message)
    });
    Ok(Running { terminal: stdio.terminal })
}

/// Runs a program with this process's standard streams, and returns its exit code.
pub fn around(words: &[std::ffi::OsString], renames: bool, max_tasks: u32) -> awf_sys::Result<u8> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    spawn(command, Watch { renames, ..Watch::default() }, max_tasks).map(reap)
}

fn command(job: &Job, user: Option<Ids>, [stdin, stdout, stderr]: [OwnedFd; 3]) -> Command {
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let mut command = Command::new(shell);
    match &job.command[..] {
        [source] if !is_plain_word(source) => _ = command.arg("-c").arg(source),
        [program, args @ ..] if is_installed(program.as_ref(), job) => {
            command = Command::new(program);
            command.args(args);
        }
        // The shell runs its built-ins, and reports anything else with the usual exit code.
        words => _ = command.args(["-c", r#""$@""#, "awf"]).args(words),
    }
    command.env_clear().envs(job.environment.iter().cloned()).current_dir(&job.directory);
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    if let Some(user) = user {
        command.uid(user.uid).gid(user.gid);
    }
    if job.terminal.is_none() || !stdio::SEND_SIGNAL_KEYS.load(Ordering::Relaxed) {
        awf_sys::process::in_new_session(&mut command, job.terminal.is_some());
    }
    command
}

/// Source of this kind only names a program, so no shell need start.
fn is_plain_word(source: &OsStr) -> bool {
    source
        .as_encoded_bytes()
        .iter()
        .all(|byte| byte.is_ascii_alphanumeric() || b"-_./".contains(byte))
        && !source.is_empty()
}

fn is_installed(program: &Path, job: &Job) -> bool {
    let runs = |path: &Path| {
        let path = job.directory.join(path);
        path.is_file() && rustix::fs::access(&path, Access::EXEC_OK).is_ok()
    };
    if program.as_os_str().as_encoded_bytes().contains(&b'/') {
        return runs(program);
    }
    let search = job.environment.iter().filter(|(name, _)| name == "PATH");
    search.flat_map(|(_, dirs)| std::env::split_paths(dirs)).any(|dir| runs(&dir.join(program)))
}

/// Filters belong to a thread, so what this one installs binds the command and spares the thread
/// that answers for it.
fn spawn(mut command: Command, watch: Watch, max_processes: u32) -> awf_sys::Result<Pid> {
    rustix::thread::set_no_new_privs(true).to("set no_new_privs")?;
    if watch != Watch::default() {
        let (give, take) = std::sync::mpsc::channel::<Listener>();
        thread::spawn(move || take.recv().map(|listener| listener.serve(answer)));
        give.send(Listener::install(watch)?).map_err(|_| Errno::PIPE).to("watch the command")?;
    }
    // Outside a virtual machine our own threads count against the limit, so they are added to it.
    let own = std::fs::read_dir("/proc/self/task").map_or(0, Iterator::count) as u64;
    let ceiling = process::getrlimit(Resource::Nproc).maximum.unwrap_or(u64::MAX);
    let limit = Some(ceiling.min(u64::from(max_processes) + own));
    process::setrlimit(Resource::Nproc, Rlimit { current: limit, maximum: limit })
        .to("limit the number of processes")?;
    command.spawn().map(|child| Pid::from_child(&child)).to("start the command")
}

fn answer(call: Call) -> rustix::io::Result<()> {
    match call {
        // Whatever cannot be prepared fails in the call itself, with the kernel's own error.
        Call::Rename(paths) => paths.iter().for_each(|path| drop(rename::prepare(path))),
        Call::NewUserNamespace => {
            USER_NAMESPACE_REFUSED.store(true, Ordering::Relaxed);
            return Err(Errno::PERM);
        }
    }
    Ok(())
}

/// Reaps every process, and kills the rest once `command` has ended. Returns its exit code.
fn reap(command: Pid) -> u8 {
    let mut code = None;
    while let Ok(Some((pid, status))) =
        rustix::io::retry_on_intr(|| process::wait(WaitOptions::empty()))
    {
        if pid == command && code.is_none() {
            code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
            signal_all(Signal::KILL.as_raw());
        }
    }
    code.and_then(|code| code.try_into().ok()).unwrap_or(1)
}

pub fn signal_all(number: i32) {
    if let Some(signal) = Signal::from_named_raw(number) {
        // This is kill(-1). It fails only when no process is left.
        let _ = process::kill_process_group(Pid::INIT, signal);
    }
}
