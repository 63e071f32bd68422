//! How much an image may ask of this host.

use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub most: u64,
    name: &'static str,
}

pub(crate) const BYTES: Limit = Limit { most: 32 << 30, name: "32 GiB, packed or unpacked" };
pub(crate) const ENTRIES: Limit = Limit { most: 1_000_000, name: "1,000,000 entries" };
pub(crate) const NAMES: Limit = Limit { most: 128 << 20, name: "128 MiB of names and links" };
pub(crate) const HEADER: Limit = Limit { most: 1 << 20, name: "1 MiB of headers for one entry" };
pub(crate) const DEPTH: Limit = Limit { most: 128, name: "128 nested directories" };
pub(crate) const STEPS: Limit = Limit { most: 512, name: "512 steps to follow one path's links" };
pub(crate) const LAYERS: Limit = Limit { most: 256, name: "256 layers" };
pub(crate) const INDEXES: Limit = Limit { most: 4, name: "4 nested indexes" };
pub(crate) const DOCUMENT: Limit =
    Limit { most: 4 << 20, name: "4 MiB for a manifest or configuration" };

impl Limit {
    pub fn check(self, amount: impl TryInto<u64>) -> Result<()> {
        if amount.try_into().is_ok_and(|n| n <= self.most) { Ok(()) } else { Err(self.passed()) }
    }

    /// Adds to a running total.
    pub fn charge(self, total: &mut u64, amount: impl TryInto<u64>) -> Result<()> {
        *total = total.saturating_add(amount.try_into().unwrap_or(u64::MAX));
        self.check(*total)
    }

    pub fn passed(self) -> Error {
        Error::Limit(self.name)
    }
}
