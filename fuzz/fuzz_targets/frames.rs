//! What a supervisor sends. A run never holds more of a stream than it was sent.
#![no_main]

use awf_protocol::message::ToGuest;
use awf_protocol::{Link, Stream};
use std::io::{self, Read};

libfuzzer_sys::fuzz_target!(|wire: &[u8]| {
    let (link, mut inbound) = Link::<ToGuest>::new(wire, io::sink());
    let mut streams = [Stream::Stdout, Stream::Stderr, Stream::Changes].map(|s| link.incoming(s));
    while inbound.receive().is_ok() {}
    drop(inbound);
    let mut received = Vec::new();
    streams.iter_mut().for_each(|stream| drop(stream.read_to_end(&mut received)));
    assert!(received.len() <= wire.len());
});
