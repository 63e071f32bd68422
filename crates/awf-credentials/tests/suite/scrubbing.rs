//! A key that the provider echoes does not reach the guest.

use async_compression::tokio::write::{BrotliEncoder, GzipEncoder, ZlibEncoder};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use serde_json::json;
use tokio::io::AsyncWriteExt;

use crate::rig::*;

fn stars() -> String {
    "*".repeat(KEY.len())
}

fn key_in(seen: &Seen) -> &str {
    seen.headers["authorization"].to_str().unwrap().strip_prefix("Bearer ").unwrap()
}

async fn compress(encoding: &str, text: &[u8]) -> Vec<u8> {
    let mut out = Vec::new();
    let mut writer: Box<dyn tokio::io::AsyncWrite + Unpin> = match encoding {
        "gzip" => Box::new(GzipEncoder::new(&mut out)),
        "deflate" => Box::new(ZlibEncoder::new(&mut out)),
        "br" => Box::new(BrotliEncoder::new(&mut out)),
        _ => Box::new(&mut out),
    };
    writer.write_all(text).await.unwrap();
    writer.shutdown().await.unwrap();
    drop(writer);
    out
}

#[tokio::test]
async fn an_echo_in_the_head_or_the_body_is_masked() {
    let rig = Rig::new(json!({}), |seen| {
        let key = key_in(seen);
        let mut answer =
            answer(401, &[("x-echo", &format!("[{key}]"))], format!("bad key {key}{key}"));
        answer.extensions_mut().insert(hyper::ext::ReasonPhrase::try_from(key.to_owned()).unwrap());
        answer
    })
    .await;
    let got = rig.chat("m").await;
    assert_eq!(key_in(&rig.last_seen()), KEY);
    assert_eq!(got.headers["x-echo"], format!("[{}]", stars()));
    assert_eq!(got.text, format!("bad key {0}{0}", stars()));
    let response = rig.start(OPENAI, Request::post(CHAT), "{}").await;
    assert!(response.extensions().get::<hyper::ext::ReasonPhrase>().is_none());
}

#[tokio::test]
async fn an_echo_is_masked_in_each_spelling() {
    let mut spellings = vec![
        r"real-openai\/key+0123456789".to_owned(),
        "real-openai%2Fkey%2B0123456789".to_owned(),
        "real-openai%2fkey%2b0123456789".to_owned(),
    ];
    spellings.extend(
        ["", "u:", "Bearer "].map(|before| BASE64_STANDARD.encode(format!("{before}{KEY}\n"))),
    );
    for spelling in spellings {
        let length = spelling.len();
        let rig = Rig::new(json!({}), move |_| answer(400, &[], spelling.clone())).await;
        let text = rig.chat("m").await.text;
        assert!(text.len() == length && text.contains(&stars()), "{text}");
    }
}

#[tokio::test]
async fn an_echo_is_masked_however_it_is_compressed_and_cut() {
    let text = format!("{KEY} real-openai {} x{KEY}", "é".repeat(20));
    for encoding in ["identity", "gzip", "deflate", "br"] {
        let wire = Bytes::from(compress(encoding, text.as_bytes()).await);
        let rig = Rig::new(json!({}), move |seen| {
            let (feed, mut answer) = event_stream();
            answer.headers_mut().insert("content-encoding", encoding.parse().unwrap());
            for piece in wire.chunks(seen.json()["piece"].as_u64().unwrap().try_into().unwrap()) {
                feed.send(Ok(wire.slice_ref(piece))).unwrap();
            }
            answer
        })
        .await;
        for piece in 1..=KEY.len() + 2 {
            let got = rig.post(OPENAI, CHAT, json!({"piece": piece})).await;
            assert_eq!(got.text, text.replace(KEY, &stars()), "{encoding} in pieces of {piece}");
        }
        assert_eq!(rig.dialled().len(), 1, "{encoding} must not cost the connection");
    }
}

#[tokio::test]
async fn a_compressed_stream_is_not_held_up() {
    let (feed, mut stream) = event_stream();
    stream.headers_mut().insert("content-encoding", "gzip".parse().unwrap());
    let rig = Rig::answering_once(stream).await;
    let mut body = rig.start(OPENAI, Request::post(CHAT), "{}").await.into_body();
    let mut encoder = GzipEncoder::new(Vec::new());
    for sent in
        [json!("one"), json!("long ".repeat(30_000)), json!("three")].map(|each| event(&each))
    {
        encoder.write_all(&sent).await.unwrap();
        encoder.flush().await.unwrap();
        feed.send(Ok(std::mem::take(encoder.get_mut()).into())).unwrap();
        let mut received = Vec::new();
        while received.len() < sent.len() {
            received.extend(body.frame().await.unwrap().unwrap().into_data().unwrap());
        }
        assert_eq!(received, sent);
    }
}

#[tokio::test]
async fn a_body_that_cannot_be_searched_is_not_passed_on() {
    for encoding in ["zstd", "gzip, gzip"] {
        let rig =
            Rig::new(json!({}), move |_| answer(200, &[("content-encoding", encoding)], "opaque"))
                .await;
        assert_eq!(rig.chat("m").await.verdict(), "502 upstream_error");
    }
}

#[tokio::test]
async fn an_echo_is_masked_as_each_json_encoder_escapes_it() {
    let spellings = [
        (r"real+key\u0026/0123=", true),
        (r"real+key\u0026/0123\u003d", true),
        (r"real\u002Bkey\u0026/0123=", true),
        (r"else\u002Bkey\u0026/0123=", false),
    ];
    for (spelling, is_masked) in spellings {
        let keys = [("OPENAI_API_KEY", "real+key&/0123=")];
        let rig = Rig::with(settings(json!({})), &keys, move |_| answer(400, &[], spelling)).await;
        let expected = if is_masked { "*".repeat(spelling.len()) } else { spelling.to_owned() };
        assert_eq!(rig.chat("m").await.text, expected);
    }
}
