//! A guest that stops sending or reading, and keeps its connection open.

use std::time::Duration;

use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::JoinSet,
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

/// A request that promises `length` bytes of body, and has sent none.
async fn begin(rig: &Rig, length: usize) -> TcpStream {
    let mut guest = rig.connect(OPENAI).await;
    let head = format!("POST /responses HTTP/1.1\r\ncontent-length: {length}\r\n\r\n");
    guest.write_all(head.as_bytes()).await.unwrap();
    guest
}

async fn status(guest: &mut TcpStream) -> String {
    let mut line = [0; 12];
    guest.read_exact(&mut line).await.unwrap();
    String::from_utf8_lossy(&line[9..]).into_owned()
}

/// A body that takes several reads.
fn long_body(length: usize) -> Bytes {
    format!(r#"{{"a":"{}"}}"#, "x".repeat(length - 8)).into()
}

#[tokio::test]
async fn unfinished_requests_and_idle_connections_are_closed() {
    let rig = Rig::new(json!({}), completion).await;
    let mut idle = rig.connect(OPENAI).await;
    idle.write_all(b"GET /health HTTP/1.1\r\n\r\n").await.unwrap();
    let mut unfinished = begin(&rig, 2).await;
    unfinished.write_all(b"{").await.unwrap();
    let mut guests = [idle, unfinished];
    skip(60).await;
    for guest in &mut guests {
        assert!(timeout(MOMENT, guest.read_to_end(&mut Vec::new())).await.is_err());
    }
    skip(80).await;
    for guest in &mut guests {
        assert!(timeout(PATIENCE, guest.read_to_end(&mut Vec::new())).await.is_ok());
    }
}

#[tokio::test]
async fn bodies_that_are_only_promised_delay_nobody() {
    let rig = Rig::new(json!({}), completion).await;
    let mut unfinished = Vec::new();
    for _ in 0..40 {
        let mut chunked = rig.connect(OPENAI).await;
        let start = b"POST /responses HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n1\r\n{\r\n";
        chunked.write_all(start).await.unwrap();
        unfinished.extend([begin(&rig, 10 << 20).await, chunked]);
    }
    skip(30).await;
    let other = rig.send(OPENAI, Request::post(CHAT), long_body(1 << 20));
    assert_eq!(timeout(PATIENCE, other).await.unwrap().status, 200);

    let mut slow = unfinished.pop().unwrap();
    slow.write_all(b"1\r\n}\r\n0\r\n\r\n").await.unwrap();
    assert_eq!(status(&mut slow).await, "200");
}

#[tokio::test]
async fn a_silent_body_gives_up_memory_that_others_need() {
    let rig = Rig::new(json!({}), completion).await;
    let (part, mut silent) = (long_body(3 << 20), JoinSet::new());
    for _ in 0..26 {
        let (mut guest, part) = (begin(&rig, 10 << 20).await, part.clone());
        silent.spawn(async move {
            guest.write_all(&part).await.unwrap();
            status(&mut guest).await
        });
    }
    skip(11).await;
    let other = rig.send(OPENAI, Request::post(CHAT), part);
    let both = timeout(3 * PATIENCE, async { tokio::join!(other, silent.join_next()) });
    let (other, first_silent) = both.await.unwrap();
    assert_eq!((other.status, &*first_silent.unwrap().unwrap()), (200, "408"));
}

#[tokio::test]
async fn bodies_that_outgrow_the_memory_together_all_arrive() {
    let rig = Rig::new(json!({}), completion).await;
    let mut rest = Bytes::from(vec![b' '; 10 << 20]);
    // The path is refused once the body is in, which spares the time to parse it.
    let head = format!("POST /files HTTP/1.1\r\ncontent-length: {}\r\n\r\n", rest.len());
    let (start, mut begun) = (rest.split_to(3 << 20), Vec::new());
    for _ in 0..21 {
        let mut guest = rig.connect(OPENAI).await;
        guest.write_all(&[head.as_bytes(), &start].concat()).await.unwrap();
        begun.push(guest);
    }
    sleep(MOMENT).await;
    let finish = |mut guest: TcpStream| {
        let rest = rest.clone();
        async move {
            guest.write_all(&rest).await.unwrap();
            status(&mut guest).await
        }
    };
    let guests: JoinSet<_> = begun.into_iter().map(finish).collect();
    assert_eq!(timeout(PATIENCE, guests.join_all()).await.unwrap(), ["403"; 21]);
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
