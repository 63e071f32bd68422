//! Where a run's time went.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

static MARKS: Mutex<Vec<(&str, Instant)>> = Mutex::new(Vec::new());

/// Notes that `phase` has just ended. The first mark only starts the clock.
pub fn mark(phase: &'static str) {
    MARKS.lock().unwrap_or_else(PoisonError::into_inner).push((phase, Instant::now()));
}

/// The phases since the last call, in order.
pub fn take() -> Vec<(&'static str, Duration)> {
    let marks = std::mem::take(&mut *MARKS.lock().unwrap_or_else(PoisonError::into_inner));
    marks.windows(2).map(|pair| (pair[1].0, pair[1].1 - pair[0].1)).collect()
}
