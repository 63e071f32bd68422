//! A guest that stops sending or reading, and keeps its connection open.

use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{sleep, timeout},
};

use crate::rig::*;

const MOMENT: Duration = Duration::from_millis(300);
const PATIENCE: Duration = Duration::from_secs(20);

/// Lets the proxy catch up, and then moves the clock on.
async fn skip(seconds: u64) {
    sleep(MOMENT).await;
    tokio::time::pause();
    sleep(Duration::from_secs(seconds)).await;
    tokio::time::resume();
}

#[tokio::test]
async fn unfinished_requests_and_idle_connections_are_closed() {
    let rig = Rig::new(json!({}), completion).await;
    let mut idle = rig.connect(OPENAI).await;
    idle.write_all(b"GET /health HTTP/1.1\r\n\r\n").await.unwrap();
    let mut unfinished = Vec::new();
    for _ in 0..25 {
        let mut guest = rig.connect(OPENAI).await;
        let head = b"POST /responses HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n";
        guest.write_all(head).await.unwrap();
        unfinished.push(guest);
    }
    skip(60).await;
    assert!(timeout(MOMENT, idle.read_to_end(&mut Vec::new())).await.is_err());
    assert!(timeout(MOMENT, rig.chat("m")).await.is_err());
    skip(80).await;
    assert!(timeout(PATIENCE, idle.read_to_end(&mut Vec::new())).await.is_ok());
    assert_eq!(timeout(PATIENCE, rig.chat("m")).await.unwrap().status, 200);
}

#[tokio::test]
async fn a_provider_may_think_for_long() {
    let (feed, stream) = event_stream();
    let rig = Rig::answering_once(stream).await;
    let body = rig.start(OPENAI, Request::post(CHAT), "{}").await.into_body();
    skip(25 * 60).await;
    feed.send(Ok(event(&json!("late")))).unwrap();
    drop(feed);
    assert_eq!(body.collect().await.unwrap().to_bytes(), event(&json!("late")));
}

#[tokio::test]
async fn a_stream_that_is_left_unread_is_charged_in_full() {
    for run_ends in [false, true] {
        let (feed, stream) = event_stream();
        let rig = Rig::answering_once(stream).await;
        let _unread = rig.start(OPENAI, Request::post("/responses"), "{}").await;
        let filler = Bytes::from(format!(":{}\n", " ".repeat(1 << 16)));
        (0..256).for_each(|_| feed.send(Ok(filler.clone())).unwrap());
        let usage = json!({"response": {"usage": {"input_tokens": 5, "output_tokens": 9000}}});
        feed.send(Ok(event(&usage))).unwrap();
        drop(feed);
        skip(1).await;
        assert!(rig.records(0).await.is_empty());
        if run_ends {
            rig.proxy.drain().await;
        } else {
            // A busy machine may take a while to fill the buffers.
            for _ in 0..4 {
                skip(31).await;
            }
        }
        let records = timeout(PATIENCE, rig.records(1)).await.unwrap();
        assert_eq!(counts(&records[0])[..2], [5, 9000]);
    }
}
