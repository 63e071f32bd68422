//! `awf doctor`: tries what each runtime needs, and says how to fix what fails.

use crate::host::Host;
use crate::options::Options;
use crate::options::container::RuntimeName;
use anyhow::Result;
use awf_runtime::host::{self, Check};
use awf_runtime::vm::{self, VirtualMachine};
use clap::ValueEnum;
use serde::Serialize;
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

#[derive(Debug, clap::Args)]
pub struct Doctor {
    /// Check this runtime alone. The exit code is for it, or else for the configured one
    runtime: Option<RuntimeName>,

    /// Print the findings as JSON
    #[arg(long)]
    json: bool,

    /// Print the AppArmor profile that lets this program use user namespaces
    #[arg(long, exclusive = true)]
    apparmor_profile: bool,
}

#[derive(Serialize)]
struct Report {
    runtime: RuntimeName,
    ready: bool,
    checks: Vec<Finding>,
}

#[derive(Serialize)]
struct Finding {
    name: &'static str,
    ok: bool,
    /// Whether a run depends on it.
    required: bool,
    /// What is wrong and how to fix it.
    #[serde(skip_serializing_if = "Option::is_none")]
    problem: Option<String>,
}

impl Finding {
    fn new(name: &'static str, required: bool, check: Check) -> Self {
        Self { name, ok: check.is_ok(), required, problem: check.err() }
    }
}

impl Doctor {
    pub fn run(self, host: &Host, options: &Options) -> Result<u8> {
        let mut out = std::io::stdout();
        if self.apparmor_profile {
            let program = std::env::current_exe()?.display().to_string();
            let profile = include_str!("../../../../packaging/apparmor/awf");
            write!(out, "{}", profile.replace("/usr/bin/awf", &format!("{program:?}")))?;
            return Ok(0);
        }
        let runtimes = RuntimeName::value_variants()
            .iter()
            .filter(|name| **name != RuntimeName::Sbx)
            .filter(|name| self.runtime.is_none_or(|only| only == **name));
        let reports: Vec<_> = runtimes.map(|name| examine(host, options, *name)).collect();
        if self.json {
            writeln!(out, "{:#}", serde_json::json!({ "runtimes": reports }))?;
        } else {
            reports.iter().try_for_each(|report| print(&mut out, report))?;
        }
        let judged = self.runtime.or(options.container.container_runtime).unwrap_or_default();
        Ok(reports.iter().any(|report| report.runtime == judged && !report.ready).into())
    }
}

fn print(out: &mut impl Write, report: &Report) -> std::io::Result<()> {
    writeln!(out, "{}: {}", report.runtime, if report.ready { "ready" } else { "not ready" })?;
    for Finding { name, ok, required, problem } in &report.checks {
        writeln!(
            out,
            "  {:4}  {name}",
            if *ok {
                "ok"
            } else if *required {
                "FAIL"
            } else {
                "note"
            }
        )?;
        for line in problem.iter().flat_map(|problem| problem.lines()) {
            writeln!(out, "        {}", crate::log::printable(line))?;
        }
    }
    Ok(())
}

fn examine(host: &Host, options: &Options, runtime: RuntimeName) -> Report {
    let mut checks = Vec::new();
    match options.machine(runtime) {
        None => checks.extend([
            Finding::new("seccomp", true, host::seccomp()),
            Finding::new("Landlock, which confines AWF itself", false, host::landlock()),
        ]),
        Some(settings) => {
            let found = vm::host_checks(&settings.engine, &host.caller);
            checks.extend(found.into_iter().map(|(name, check)| Finding::new(name, true, check)));
            let installed = VirtualMachine::assemble(settings, &host.verifier(), &host.state_dir);
            checks.push(Finding::new(
                "tools and artifacts",
                true,
                installed.map(drop).map_err(|p| p.to_string()),
            ));
        }
    }
    checks.push(Finding::new("cgroup for limits", false, cgroup(host)));
    if runtime == RuntimeName::CloudHypervisor {
        checks.push(Finding::new("GitHub-hosted Ubuntu runner", false, hosted_runner(host)));
    }
    let passes = |checks: &[Finding]| checks.iter().all(|check| check.ok || !check.required);
    if passes(&checks) {
        checks.push(Finding::new(
            "trial run",
            true,
            trial(host, options, runtime).unwrap_or_else(|e| Err(format!("{e:#}"))),
        ));
    }
    Report { runtime, ready: passes(&checks), checks }
}

fn cgroup(host: &Host) -> Check {
    let found = host::cgroups(&host.caller).map_err(|error| awf_sys::chain(&error))?;
    found
        .map(drop)
        .ok_or("none is delegated to this user; use sudo or `systemd-run --user --scope`".into())
}

/// The original AWF runs Cloud Hypervisor only there. This one does not mind.
fn hosted_runner(host: &Host) -> Check {
    let is = |name, start: &str| {
        host.variable(name).is_some_and(|value| value.to_string_lossy().starts_with(start))
    };
    let hosted = is("GITHUB_ACTIONS", "true")
        && is("RUNNER_ENVIRONMENT", "github-hosted")
        && is("ImageOS", "ubuntu");
    hosted
        .then_some(())
        .ok_or("this is not one; any host that passes the other checks will do".into())
}

/// Runs `true` in an empty workspace, with the runtime's own settings and no others.
fn trial(host: &Host, options: &Options, runtime: RuntimeName) -> Result<Check> {
    host.store()?;
    let dir = tempfile::tempdir_in(host.state_dir.parent().unwrap_or(Path::new("/")))?;
    let Options { firecracker, cloud_hypervisor, qemu, .. } = options;
    let config = serde_json::json!({ "firecracker": firecracker, "cloudHypervisor": cloud_hypervisor, "qemu": qemu, "container": { "hostTools": options.container.uses_host_tools() } });
    std::fs::create_dir(dir.path().join("workspace"))?;
    std::fs::write(dir.path().join("trial.json"), config.to_string())?;
    let mut awf = Command::new(std::env::current_exe()?);
    awf.current_dir(dir.path())
        .env("XDG_STATE_HOME", dir.path())
        .env("XDG_CONFIG_HOME", dir.path())
        .env_remove("AWF_AUDIT_DIR");
    awf.args(["--config=trial.json", "--workspace=workspace", "--log-level=error"]);
    awf.arg(format!("--container-runtime={runtime}")).args(["--", "true"]).stdin(Stdio::null());
    let output = host.caller.privileged(|| awf.output())??;
    for record in std::fs::read_dir(dir.path().join("awf/runs")).into_iter().flatten().flatten() {
        awf_runtime::sweep(
            &host.caller,
            &record.file_name().to_string_lossy(),
            &record.path(),
            false,
        )?;
    }
    let errors = String::from_utf8_lossy(&output.stderr).replace("[ERROR] ", "");
    Ok(output.status.success().then_some(()).ok_or(errors))
}
