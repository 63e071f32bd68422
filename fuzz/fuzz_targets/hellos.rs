//! A TLS hello. The names that are found do not depend on how it is split into packets.
#![no_main]

#[path = "../../crates/awf-gateway/src/tunnel/hello.rs"]
mod hello;

use hello::{Assembler, Hello};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Some((step, wire)) = bytes.split_first() else { return };
    let mut assembler = Assembler::default();
    let ends = (0..wire.len()).step_by(usize::from(*step) + 1).chain([wire.len()]);
    let piecemeal = ends.map(|end| assembler.read(&wire[..end])).find(|h| *h != Hello::Incomplete);
    assert_eq!(piecemeal.unwrap_or(Hello::Incomplete), Assembler::default().read(wire));
});
