//! A line on the terminal that shows a long step's running time.

use std::io::{IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

static IS_DRAWN: AtomicBool = AtomicBool::new(false);

/// Runs `action`, which must not fork, and leaves no thread behind. A step that ends within a second shows nothing.
pub fn show<T>(step: &str, action: impl FnOnce() -> T) -> T {
    let is_capable =
        stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|t| t != "dumb");
    if !is_capable || !crate::log::is_chatty() {
        return action();
    }
    let (started, (running, ended)) = (Instant::now(), mpsc::channel::<()>());
    std::thread::scope(|scope| {
        let drawing = scope.spawn(move || {
            while ended.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                let (seconds, mut terminal) = (started.elapsed().as_secs(), stderr().lock());
                IS_DRAWN.store(true, Ordering::Relaxed);
                let _ = write!(terminal, "\r{step}... {}:{:02}", seconds / 60, seconds % 60);
            }
            erase(&mut stderr().lock());
        });
        let result = action();
        drop(running);
        let _ = drawing.join();
        result
    })
}

/// Makes room for a message.
pub fn erase(terminal: &mut impl Write) {
    if IS_DRAWN.swap(false, Ordering::Relaxed) {
        let _ = terminal.write_all(b"\r\x1b[K");
    }
}
