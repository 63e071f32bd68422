//! A way into the meter for its fuzz target.

use std::{path::Path, sync::Arc};

use bytes::Bytes;
use http::{HeaderValue, StatusCode};

use crate::{
    Settings,
    meter::{Ledger, Order, Reader, Tariff, Work},
    provider::Provider,
};

/// Meters one answer, and returns what the guest gets and what was charged.
pub fn meter<'a>(
    logs: &Path,
    chunks: impl Iterator<Item = &'a [u8]>,
    streaming: bool,
    hide_usage: bool,
) -> (Vec<u8>, String) {
    let ledger = Arc::new(Ledger::new(&Settings::default(), Tariff::default(), logs).unwrap());
    let ticket = ledger.acknowledge(Order {
        work: Work::Generation,
        request_id: HeaderValue::from_static("1"),
        provider: Provider::OpenAi,
        model: "gpt-4.1".into(),
        path: "/".into(),
        request_bytes: 100,
        initiator: None,
    });
    ticket.answered(StatusCode::OK, streaming, Default::default());
    let mut reader = Reader::new(ticket, streaming, hide_usage);
    let mut shown: Vec<u8> =
        chunks.flat_map(|chunk| reader.read(Bytes::copy_from_slice(chunk), false)).collect();
    shown.extend(reader.read(Bytes::new(), true));
    drop(reader);
    let charged = format!("{:?}", ledger.close());
    std::fs::remove_file(logs.join("token-usage.jsonl")).ok();
    (shown, charged)
}
