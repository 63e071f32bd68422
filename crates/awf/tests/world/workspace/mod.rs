//! The workspace as a transaction.

use awf_testkit::Case;

pub fn cases() -> Vec<Case> {
    Vec::new()
}
