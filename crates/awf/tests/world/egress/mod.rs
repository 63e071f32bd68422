//! The gateway's policy and logs.

use awf_testkit::Case;

pub fn cases() -> Vec<Case> {
    Vec::new()
}
