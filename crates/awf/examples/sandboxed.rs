//! Runs a command that may reach example.com and nothing else.

fn main() -> anyhow::Result<std::process::ExitCode> {
    let run = awf::Run::new(["echo This is $AWF_RUNTIME, behind $HTTPS_PROXY"]);
    Ok(run.allow_domain("example.com").execute()?.into())
}
