//! The test runner. It runs itself again for each case, and once more as the lab host's server.

use crate::lab::{self, Lab};
use crate::stage::Stage;
use crate::{Case, Runtime, World};
use libtest_mimic::{Arguments, Trial};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};
use std::sync::{Arc, OnceLock};

const CASE: &str = "AWF_TEST_CASE";
const STAGE: &str = "AWF_TEST_STAGE";
/// A test that takes this long has hung. A benchmark is built for release, and may take longer.
const CASE_SECONDS: &str = if cfg!(debug_assertions) { "600" } else { "3600" };

pub fn main(awf: &str, cases: Vec<Case>) -> ExitCode {
    let placed = cases.iter().flat_map(|case| case.places.iter().map(move |place| (case, *place)));
    if let Some(stage) = std::env::var_os(STAGE) {
        match std::env::var(CASE) {
            Ok(title) => {
                let (case, (runtime, caller)) =
                    placed.clone().find(|(c, p)| c.title(*p) == title).unwrap();
                let world = World::create(stage.as_ref(), runtime, caller);
                (case.body)(&world);
                world.assert_no_residue();
            }
            Err(_) => lab::serve(|title| run_case(stage.as_ref(), title)),
        }
        return ExitCode::SUCCESS;
    }

    let mut arguments = Arguments::from_args();
    // Under `cargo bench`, cases run one at a time and show what they print.
    let is_benchmark = std::mem::take(&mut arguments.bench);
    let shows_output = is_benchmark || arguments.nocapture;
    // Other cases spend much of their time waiting.
    arguments.test_threads.get_or_insert(if is_benchmark { 1 } else { 4 });
    let has_vmms = std::env::var_os("AWF_TEST_VMM_DIR").is_some();
    let require_all = std::env::var("AWF_TEST_REQUIRE_ALL").is_ok_and(|value| value == "1");
    let shared = Arc::new(([const { OnceLock::<Lab>::new() }; 2], Stage::new(awf.as_ref())));
    let trial = |(case, place): (&Case, _)| {
        let (title, (runtime, _), shared) = (case.title(place), place, Arc::clone(&shared));
        let is_possible = has_vmms || !runtime.needs_kvm();
        let run = move |title: &str| {
            let (labs, stage) = &*shared;
            assert!(
                rustix::process::geteuid().is_root(),
                "the test world needs root; use scripts/test"
            );
            assert!(
                is_possible,
                "AWF_TEST_VMM_DIR must hold firecracker, jailer and cloud-hypervisor"
            );
            if runtime.is_vm() {
                stage.add_bundle();
            }
            if runtime.needs_kvm() && !has_kvm() {
                // A lab host has one processor, so each VMM gets its own.
                let lab = &labs[usize::from(runtime == Runtime::Firecracker)];
                return lab.get_or_init(|| Lab::boot(stage.path(), runtime.name())).run(title);
            }
            run_case(stage.path(), title)
        };
        let trial = Trial::test(title.clone(), move || {
            let output = run(&title)?;
            if shows_output {
                print!("\n{output}");
            }
            Ok(())
        });
        trial.with_ignored_flag(!is_possible && !require_all)
    };
    let mut trials: Vec<_> = placed.map(trial).collect();
    // These take a minute of waiting each, so they go first.
    trials.sort_by_key(|trial| !trial.name().ends_with("timeout-124"));
    let conclusion = libtest_mimic::run(&arguments, trials);
    if conclusion.num_ignored > 0 {
        println!("{} cases were not run: they need AWF_TEST_VMM_DIR\n", conclusion.num_ignored);
    }
    conclusion.exit_code()
}

pub(crate) fn has_kvm() -> bool {
    let info = std::fs::read_to_string("/proc/cpuinfo").unwrap();
    Path::new("/dev/kvm").exists()
        && info.split_whitespace().any(|flag| flag == "vmx" || flag == "svm")
}

fn run_case(stage: &Path, title: &str) -> Result<String, String> {
    let dir = tempfile::Builder::new().prefix("world-").tempdir_in(stage).unwrap();
    let mut command = Command::new("timeout");
    command.args(["--signal=KILL", "--foreground", CASE_SECONDS]);
    command.args(["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]);
    // The shell is process 1 there, and reaps orphans while it waits.
    command.args(["bash", "-c", r#""$0"; exit"#]).arg(stage.join("bin/suite"));
    let output = command
        .env_remove("RUST_BACKTRACE")
        .env(STAGE, stage)
        .env(CASE, title)
        .current_dir(&dir)
        .stdin(Stdio::null())
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(format!("{}\n{text}", output.status)) }
}
