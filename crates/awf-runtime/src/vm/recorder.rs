//! Keeps the end of each of a VMM's outputs in memory, so that none can fill a disk.

use super::disks;
use super::vmm::Outputs;
use awf_sys::{Context, Ids, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};
use rustix::fs::{CWD, Mode};
use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

const LIMIT: usize = 1 << 20;
/// The last thing that a kernel prints when it has given up.
const PANIC: &[u8] = b"---[ end Kernel panic";

struct Output {
    name: &'static str,
    source: File,
    kept: VecDeque<u8>,
}

pub struct Recorder {
    console: &'static str,
    outputs: Vec<Output>,
    /// Held so that no output ever reads as closed.
    _writers: [OwnedFd; 2],
    activity: Arc<OwnedFd>,
    thread: Option<JoinHandle<Vec<Output>>>,
}

impl Recorder {
    /// Also returns the VMM's standard input, output and error.
    pub fn new(names: &Outputs, run_dir: &Path, owner: Ids) -> Result<(Self, [OwnedFd; 3])> {
        let prepare = || -> io::Result<_> {
            let [stdout, stderr] = [io::pipe()?, io::pipe()?];
            let mut sources: Vec<(_, OwnedFd)> =
                vec![(names.stdout, stdout.0.into()), (names.stderr, stderr.0.into())];
            for name in names.files {
                let fifo = run_dir.join(name);
                rustix::fs::mkfifoat(CWD, &fifo, Mode::from(0o600))?;
                disks::give(&fifo, owner)?;
                sources.push((name, File::options().read(true).write(true).open(fifo)?.into()));
            }
            let mut outputs = Vec::new();
            for (name, source) in sources {
                rustix::io::ioctl_fionbio(&source, true)?;
                outputs.push(Output { name, source: source.into(), kept: VecDeque::new() });
            }
            let writers = [stdout.1.try_clone()?.into(), stderr.1.try_clone()?.into()];
            let activity = Arc::new(eventfd(0, EventfdFlags::CLOEXEC)?);
            let recorder =
                Self { console: names.console, outputs, _writers: writers, activity, thread: None };
            Ok((recorder, [File::open("/dev/null")?.into(), stdout.1.into(), stderr.1.into()]))
        };
        prepare().to("prepare the VMM's logs")
    }

    /// Records until `process` exits, and kills it if the guest's kernel panics.
    pub fn start(&mut self, process: OwnedFd) {
        let (mut outputs, console) = (std::mem::take(&mut self.outputs), self.console);
        let activity = Arc::clone(&self.activity);
        self.thread = Some(thread::spawn(move || {
            loop {
                let sources =
                    outputs.iter().map(|output| PollFd::new(&output.source, PollFlags::IN));
                let mut polled: Vec<_> =
                    sources.chain([PollFd::new(&process, PollFlags::IN)]).collect();
                let failed = rustix::io::retry_on_intr(|| poll(&mut polled, None)).is_err();
                let exited = failed || polled.last().is_some_and(|fd| !fd.revents().is_empty());
                for output in &mut outputs {
                    if output.drain(PANIC) && output.name == console {
                        let _ = rustix::process::pidfd_send_signal(
                            &process,
                            rustix::process::Signal::KILL,
                        );
                    }
                }
                if exited {
                    return outputs;
                }
                let _ = rustix::io::write(&activity, &1_u64.to_ne_bytes());
            }
        }));
    }

    /// An event counter that is raised after each output.
    pub fn activity(&self) -> BorrowedFd<'_> {
        self.activity.as_fd()
    }

    /// Call once the VMM has exited.
    pub fn finish(self) -> Vec<(&'static str, Vec<u8>)> {
        let outputs = self.thread.and_then(|thread| thread.join().ok()).unwrap_or_default();
        outputs.into_iter().map(|output| (output.name, output.kept.into())).collect()
    }
}

impl Output {
    /// Takes what is waiting, and says whether it completes `marker`.
    fn drain(&mut self, marker: &[u8]) -> bool {
        let mut fresh: Vec<u8> =
            self.kept.iter().rev().take(marker.len() - 1).rev().copied().collect();
        let seen = fresh.len();
        // This ends in "would block", with everything before that read.
        let _ = (&self.source).take(LIMIT as u64).read_to_end(&mut fresh);
        self.kept.extend(&fresh[seen..]);
        self.kept.drain(..self.kept.len().saturating_sub(LIMIT));
        fresh.windows(marker.len()).any(|window| window == marker)
    }
}

/// The last lines of the console and of the VMM's error output.
pub fn last_words(names: &Outputs, outputs: &[(&'static str, Vec<u8>)]) -> String {
    let mut words = String::new();
    for (_, bytes) in
        outputs.iter().filter(|(name, _)| [names.console, names.stderr].contains(name))
    {
        let text = String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(4096)..]);
        let lines: Vec<_> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        words.extend(lines[lines.len().saturating_sub(30)..].iter().flat_map(|line| [line, "\n"]));
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::{Seek, Write};

    #[test]
    fn only_the_last_mebibyte_is_kept_and_a_split_marker_is_seen() {
        let mut output =
            Output { name: "log", source: tempfile::tempfile().unwrap(), kept: VecDeque::new() };
        let mut feed = |bytes: &[u8]| {
            output.source.write_all(bytes).unwrap();
            output.source.seek_relative(-i64::try_from(bytes.len()).unwrap()).unwrap();
            output.drain(b"end")
        };
        assert!(!feed(&vec![b'x'; LIMIT]) && !feed(b"en") && feed(b"d") && !feed(b"."));
        assert_eq!(output.kept.len(), LIMIT);
        assert!(output.kept.make_contiguous().ends_with(b"xend."));
    }
}
