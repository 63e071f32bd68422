//! A key that can be searched for, and the searches.

use awf_testkit::{Output, World};

pub const KEY: &str = "real-canary-0123456789abcdefghij";

/// `x-access-token:` and [`KEY`], in base64.
pub const BASIC: &str = "Basic eC1hY2Nlc3MtdG9rZW46cmVhbC1jYW5hcnktMDEyMzQ1Njc4OWFiY2RlZmdoaWo=";

/// Finds [`KEY`], and does not find itself on a command line.
const PATTERN: &str = "'real-canar[y]'";

/// A script for the guest that prints `leak:` and the name of each file or process with the key.
pub fn guest_sweep() -> String {
    format!(
        r#"find "$HOME" /tmp /var/tmp /run /etc /dev/shm "$PWD" /proc/[0-9]*/environ \
            /proc/[0-9]*/cmdline /proc/cmdline -type f -exec grep -l {PATTERN} {{}} + 2>/dev/null |
            sed 's/^/leak: /'; echo swept"#
    )
}

/// Checks a run that ended with [`guest_sweep`]: the key is not in the guest, in the output, or
/// in anything that was stored on the host.
#[track_caller]
pub fn assert_swept(world: &World, output: Output) -> Output {
    let text = output.to_string();
    assert!(!text.contains("leak:") && !text.contains(KEY), "{output}");
    world.assert_no_residue();
    let search = format!("grep -rlD skip {PATTERN} logs home workspace || [ $? = 1 ]");
    assert_eq!(world.admin(&search), "");
    output.prints("swept")
}
