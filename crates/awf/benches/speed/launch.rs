//! Launch time and memory.

use awf_testkit::Case;

pub fn cases() -> Vec<Case> {
    Vec::new()
}
