//! The end-to-end suite. Each module lists its cases with the runtimes and callers they run on.

mod cli;
mod credentials;
mod egress;
mod faults;
mod git_server;
mod guest;
mod hostile;
mod image;
mod lifecycle;
mod preflight;
mod report;
mod smoke;
mod vmm;
mod workspace;

fn main() -> std::process::ExitCode {
    let cases = [
        smoke::cases(),
        hostile::cases(),
        faults::cases(),
        cli::cases(),
        lifecycle::cases(),
        guest::cases(),
        image::cases(),
        vmm::cases(),
        preflight::cases(),
        egress::cases(),
        credentials::cases(),
        workspace::cases(),
        report::cases(),
    ];
    awf_testkit::main(env!("CARGO_BIN_EXE_awf"), cases.into_iter().flatten().collect())
}
