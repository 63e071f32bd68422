//! A provider's answer. What is charged and shown does not depend on how it is split into chunks.
#![no_main]

use awf_credentials::fuzzing::meter;
use std::sync::LazyLock;
use tempfile::TempDir;

static LOGS: LazyLock<TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let [mode, step, body @ ..] = bytes else { return };
    let (streaming, hide_usage) = (mode & 1 != 0, mode & 2 != 0);
    let read = |step| meter(LOGS.path(), body.chunks(step), streaming, hide_usage);
    let whole = read(usize::MAX);
    assert_eq!(read(usize::from(*step) + 1), whole);
    assert!(hide_usage || whole.0 == body);
});
