//! The host programs that a build uses.

use crate::{Error, Result};
use awf_sys::Context;
use std::path::PathBuf;
use std::process::{Command, Stdio};

pub fn find(tool: &str, package: &'static str) -> Result<PathBuf> {
    let search = std::env::var_os("PATH").unwrap_or_default();
    let system = ["/usr/bin", "/usr/sbin", "/bin", "/sbin"].map(PathBuf::from);
    let dirs =
        system.into_iter().chain(std::env::split_paths(&search).filter(|dir| dir.is_absolute()));
    let mut candidates = dirs.map(|dir| dir.join(tool));
    candidates
        .find(|path| path.is_file())
        .ok_or_else(|| Error::MissingTool { tool: tool.into(), package })
}

/// A command whose result does not depend on the caller's environment.
pub fn command(tool: &str, package: &'static str) -> Result<Command> {
    let mut command = Command::new(find(tool, package)?);
    command
        .env_clear()
        .env("PATH", "/usr/bin:/usr/sbin:/bin:/sbin:/usr/local/bin")
        .env("LC_ALL", "C");
    Ok(command)
}

/// Returns what the tool printed, or fails with the end of its errors.
pub fn run(command: &mut Command) -> Result<String> {
    let tool = command.get_program().display().to_string();
    let output = command.stdin(Stdio::null()).output().to(format_args!("run {tool}"))?;
    if output.status.success() {
        return Ok(String::from_utf8_lossy(&output.stdout).into_owned());
    }
    let errors = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = errors.lines().collect();
    Err(Error::Tool { tool, output: lines[lines.len().saturating_sub(20)..].join("\n") })
}
