//! The workspace in and back.

use awf_testkit::Case;

pub fn cases() -> Vec<Case> {
    Vec::new()
}
