//! Finds the usage in a response body as it passes.

use std::mem;

use bytes::Bytes;

use super::{Event, Ticket};

/// The longest response or event that is read. Past this its usage is estimated from its size.
const MAX_READ: usize = 32 << 20;

pub(crate) struct Reader {
    ticket: Ticket,
    streaming: bool,
    /// The proxy asked for the stream's usage, so the guest does not expect that event.
    hide_usage: bool,
    /// The body so far, or a stream's unfinished line.
    pending: Vec<u8>,
    /// `pending` overflowed, and the rest of the body or line is passed unread.
    skipping: bool,
    /// The blank line after a hidden event is still to come.
    just_hid: bool,
}

impl Reader {
    pub(crate) fn new(ticket: Ticket, streaming: bool, hide_usage: bool) -> Self {
        Self {
            ticket,
            streaming,
            hide_usage: hide_usage && streaming,
            pending: Vec::new(),
            skipping: false,
            just_hid: false,
        }
    }

    /// Reads `chunk`, and returns what the guest is to get.
    pub(crate) fn read(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        if self.streaming {
            return self.read_lines(chunk, is_last);
        }
        self.ticket.saw(chunk.len(), 0);
        if is_last && self.pending.is_empty() && !self.skipping {
            self.read_whole(&chunk);
            return chunk;
        }
        self.keep(&chunk);
        if is_last {
            self.read_whole(&self.pending);
        }
        chunk
    }

    /// Adds to `pending`, and returns all that it held if that makes it overflow.
    fn keep(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.pending.extend_from_slice(bytes);
        self.skipping |= self.pending.len() > MAX_READ;
        if self.skipping {
            return mem::take(&mut self.pending);
        }
        Vec::new()
    }

    /// Without `alt=sse`, Google streams one JSON array.
    fn read_whole(&self, body: &[u8]) {
        if body.trim_ascii_start().starts_with(b"[") {
            let events: Vec<Event> = serde_json::from_slice(body).unwrap_or_default();
            events.into_iter().for_each(|event| self.ticket.take_in(event));
        } else if let Some(event) = Event::parse(body) {
            self.ticket.take_in(event);
        } else {
            // Some routers stream events without saying so in the content type.
            let lines = body.split(|byte| *byte == b'\n');
            lines.filter_map(usage_event).for_each(|event| self.ticket.take_in(event));
        }
    }

    fn read_lines(&mut self, chunk: Bytes, is_last: bool) -> Bytes {
        let mut shown = Vec::new();
        let mut events = 0;
        let mut rest = &chunk[..];
        while !rest.is_empty() || (is_last && !self.pending.is_empty()) {
            let end = memchr::memchr(b'\n', rest).map(|newline| newline + 1);
            let (part, after) = rest.split_at(end.unwrap_or(rest.len()));
            rest = after;
            let ends_line = end.is_some() || is_last;
            let joined;
            let line = if !ends_line {
                joined = self.keep(part);
                &joined[..]
            } else if self.pending.is_empty() {
                part
            } else {
                self.pending.extend_from_slice(part);
                joined = mem::take(&mut self.pending);
                &joined[..]
            };
            let readable = ends_line && !mem::take(&mut self.skipping);
            events += u64::from(readable && line.starts_with(b"data:"));
            let hidden = readable && self.read_line(line);
            if self.hide_usage && !hidden {
                shown.extend_from_slice(line);
            }
        }
        self.ticket.saw(chunk.len(), events);
        if self.hide_usage { shown.into() } else { chunk }
    }

    /// Returns whether the line is part of the event that `hide_usage` hides.
    fn read_line(&mut self, line: &[u8]) -> bool {
        if mem::take(&mut self.just_hid) && line.trim_ascii().is_empty() {
            return true;
        }
        if let Some(event) = usage_event(line) {
            self.just_hid = event.is_only_usage();
            self.ticket.take_in(event);
        }
        self.just_hid
    }
}

/// The event on a stream's `line`, if it may hold usage.
fn usage_event(line: &[u8]) -> Option<Event<'_>> {
    let data = line.strip_prefix(b"data:")?;
    memchr::memmem::find(data, b"\"usage")?;
    Event::parse(data)
}
