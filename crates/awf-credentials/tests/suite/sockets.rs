//! WebSockets to a provider.

use futures_util::{SinkExt, StreamExt};
use http::Request;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_tungstenite::{
    WebSocketStream,
    tungstenite::{Message, protocol::Role},
};

use crate::rig::*;

struct End(WebSocketStream<TokioIo<Upgraded>>);

impl End {
    async fn new(upgraded: Upgraded, role: Role) -> Self {
        Self(WebSocketStream::from_raw_socket(TokioIo::new(upgraded), role, None).await)
    }

    async fn say(&mut self, message: &Value) {
        self.0.send(Message::text(message.to_string())).await.unwrap();
    }

    async fn hear(&mut self) -> Value {
        serde_json::from_slice(&self.0.next().await.unwrap().unwrap().into_data()).unwrap()
    }
}

/// The guest's end and the provider's.
async fn open(section: Value) -> (Rig, End, End) {
    let (upgrades, mut upgraded) = mpsc::unbounded_channel();
    let rig = Rig::new(section, move |seen| {
        upgrades.send(seen.upgrade.clone().unwrap()).unwrap();
        answer(101, &[("connection", "upgrade"), ("upgrade", "websocket")], "")
    })
    .await;
    let head = Request::get("/v1/responses")
        .header("connection", "upgrade")
        .header("upgrade", "websocket")
        .header("sec-websocket-extensions", "permessage-deflate");
    let response = rig.start(OPENAI, head, "").await;
    let guest = End::new(hyper::upgrade::on(response).await.unwrap(), Role::Client).await;
    let provider = End::new(upgraded.recv().await.unwrap().await.unwrap(), Role::Server).await;
    (rig, guest, provider)
}

fn create() -> Value {
    json!({"type": "response.create", "model": "gpt-5"})
}

fn completed() -> Value {
    json!({"type": "response.completed", "response": {"usage": {"input_tokens": 8, "output_tokens": 9}}})
}

#[tokio::test]
async fn a_socket_gets_the_key_and_is_scrubbed_metered_and_limited() {
    let (rig, mut guest, mut provider) = open(json!({"maxTurns": 1})).await;
    let headers = rig.last_seen().headers;
    assert_eq!(headers["authorization"], format!("Bearer {KEY}"));
    assert!(!headers.contains_key("sec-websocket-extensions"));

    guest.say(&create()).await;
    assert_eq!(provider.hear().await, create());
    provider.say(&json!({"echo": KEY})).await;
    assert_eq!(guest.hear().await["echo"], "*".repeat(KEY.len()));
    provider.say(&completed()).await;
    assert_eq!(guest.hear().await, completed());
    assert_eq!(counts(&rig.records(1).await[0])[..2], [8, 9]);

    guest.say(&create()).await;
    assert_eq!(guest.hear().await["error"]["type"], "max_runs_exceeded");
}

#[tokio::test]
async fn each_message_is_held_to_the_allowlist() {
    let (_rig, mut guest, mut provider) = open(json!({})).await;
    let with_server = |url| json!({"type": "response.create", "tools": [{"server_url": url}]});
    guest.say(&with_server("https://no.test/")).await;
    assert_eq!(guest.hear().await["error"]["type"], "provider_fetch_not_allowed");
    guest.say(&with_server("https://ok.test/")).await;
    assert_eq!(provider.hear().await, with_server("https://ok.test/"));
}

#[tokio::test]
async fn a_rejected_request_is_not_charged() {
    let (rig, mut guest, mut provider) = open(json!({})).await;
    guest.say(&create()).await;
    provider.hear().await;
    provider.say(&json!({"type": "error", "message": "no such model"})).await;
    guest.hear().await;
    assert_eq!(rig.get(OPENAI, "/metrics").await.json()["gauges"]["active_requests"], 0);
    assert!(rig.proxy.summary().by_model.is_empty());
}

#[tokio::test]
async fn neither_an_error_nor_leaving_dodges_the_meter() {
    let (rig, mut guest, mut provider) = open(json!({})).await;
    for message in [create(), json!({"type": "nonsense"})] {
        guest.say(&message).await;
        provider.hear().await;
    }
    provider.say(&json!({"type": "error"})).await;
    guest.hear().await;
    guest.0.close(None).await.unwrap();
    assert!(guest.0.next().await.unwrap().unwrap().is_close());
    drop(guest);

    provider.say(&completed()).await;
    assert_eq!(counts(&rig.records(1).await[0])[..2], [8, 9]);
    assert!(provider.0.next().await.unwrap().unwrap().is_close());
}

#[tokio::test]
async fn a_refusal_goes_to_the_lane_that_asked() {
    let (_rig, mut guest, _provider) = open(json!({"disallowedModels": ["gpt-5"]})).await;
    let mut message = create();
    guest.say(&message).await;
    assert_eq!(guest.hear().await.get("stream_id"), None);
    message["stream_id"] = "second".into();
    guest.say(&message).await;
    let refusal = guest.hear().await;
    assert_eq!([&refusal["type"], &refusal["stream_id"]], ["error", "second"]);
}
