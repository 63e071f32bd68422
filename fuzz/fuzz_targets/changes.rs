//! A change stream, checked and applied. Nothing outside the workspace changes, and no hook arrives.
#![no_main]

use awf_workspace::{Begin, CopyBack, Limits, Store};
use std::fs;
use std::io::Read;

libfuzzer_sys::fuzz_target!(|records: &[u8]| {
    let dir = tempfile::tempdir().unwrap();
    let [workspace, outside] = ["w", "o"].map(|name| dir.path().join(name));
    for made in ["d", ".git/hooks", ".git/objects", ".git/refs", "../o"] {
        fs::create_dir_all(workspace.join(made)).unwrap();
    }
    for file in ["d/f", "f", ".git/HEAD", "../o/f"] {
        fs::write(workspace.join(file), "ref: refs/heads/main\n").unwrap();
    }
    std::os::unix::fs::symlink("../o", workspace.join("l")).unwrap();
    let limits = Limits { data_bytes: 1 << 20, ..Limits::default() };
    let begin = Begin { run_id: "1".into(), workspace: workspace.clone(), limits, ..Begin::default() };
    let mut transaction = Store::open(&dir.path().join("s")).unwrap().begin(begin).unwrap();
    if transaction.receive(&mut b"awf-changes 1\n".chain(records), &[]).is_ok() {
        let _ = transaction.finish(CopyBack::Apply, 0);
    }
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 3);
    assert_eq!(fs::read_dir(&outside).unwrap().count(), 1);
    assert_eq!(fs::read(outside.join("f")).unwrap(), b"ref: refs/heads/main\n");
    assert!(!workspace.join(".git/hooks/pre-commit").is_file());
});
