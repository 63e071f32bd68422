//! The end-to-end suite. Each module lists its cases with the runtimes and callers they run on.

mod credentials;
mod egress;
mod guest;
mod lifecycle;
mod preflight;
mod smoke;
mod vmm;
mod workspace;

fn main() -> std::process::ExitCode {
    let cases = [smoke::cases(), lifecycle::cases(), guest::cases(), vmm::cases(), preflight::cases(), egress::cases(), credentials::cases(), workspace::cases()];
    awf_testkit::main(env!("CARGO_BIN_EXE_awf"), cases.into_iter().flatten().collect())
}
