//! Counts what each request used, and refuses requests once a limit is reached.

mod budget;
mod ledger;
mod log;
mod rate;
mod reader;
mod summary;
mod tariff;
mod usage;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub(crate) use self::{
    ledger::{Ledger, Order, Ticket, Work},
    rate::RateLimiter,
    reader::Reader,
    tariff::Tariff,
    usage::{Event, is_model_name},
};
pub use self::{
    summary::{ModelUsage, Summary},
    usage::Tokens,
};

/// Locks counters. They stay usable after a panic elsewhere, so that limits go on binding.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
