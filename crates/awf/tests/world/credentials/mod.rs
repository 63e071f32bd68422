//! Credentials and the API proxy.

mod canary;
mod providers;
mod secrets;

use awf_testkit::Case;

pub fn cases() -> Vec<Case> {
    providers::cases().into_iter().chain(secrets::cases()).collect()
}
