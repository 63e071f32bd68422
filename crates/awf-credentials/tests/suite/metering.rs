//! Usage is logged and priced for every provider, however the guest behaves.

use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;

use crate::rig::*;

const GENERATE: &str = "/v1beta/models/gemini-2.5-flash:streamGenerateContent";

/// A provider that sends `text` in seeded pieces.
fn in_pieces(content_type: &'static str, text: String, seed: u64) -> impl Fn(&Seen) -> Answer {
    move |_| {
        let (feed, mut answer) = event_stream();
        answer.headers_mut().insert("content-type", content_type.parse().unwrap());
        let (mut random, mut rest) = (fastrand::Rng::with_seed(seed), Bytes::from(text.clone()));
        while !rest.is_empty() {
            feed.send(Ok(rest.split_to(random.usize(1..=rest.len().min(40))))).unwrap();
        }
        answer
    }
}

fn events(list: &[Value], ending: &str) -> String {
    list.iter().map(|each| format!("event: e{ending}data: {each}{ending}{ending}")).collect()
}

#[tokio::test]
async fn every_format_is_read_streamed_or_whole() {
    let chat = json!({"model": "gpt-4.1-2025-04-14", "choices": [], "usage": {
        "prompt_tokens": 1000, "completion_tokens": 200,
        "prompt_tokens_details": {"cached_tokens": 400},
        "completion_tokens_details": {"reasoning_tokens": 50}}});
    let response = json!({"model": "gpt-5.6", "metadata": {"usage": "0"}, "usage": {
        "input_tokens": 1000, "output_tokens": 200,
        "input_tokens_details": {"cached_tokens": 400, "cache_write_tokens": 100},
        "output_tokens_details": {"reasoning_tokens": 50}}});
    let message = |output| {
        json!({"type": "message", "model": "claude-sonnet-4-6", "usage": {
        "input_tokens": 1000, "output_tokens": output,
        "cache_read_input_tokens": 400, "cache_creation_input_tokens": 100}})
    };
    let candidate = |output| {
        json!({"modelVersion": "gemini-2.5-flash", "usageMetadata": {
        "promptTokenCount": 1000, "candidatesTokenCount": output,
        "cachedContentTokenCount": 400, "thoughtsTokenCount": 50}})
    };
    let cases = [
        (
            OPENAI,
            CHAT,
            chat.clone(),
            vec![json!({"choices": [{}], "usage": null}), chat],
            [1000, 200, 400, 0, 50],
            0.3,
        ),
        (
            COPILOT,
            "/responses",
            response.clone(),
            vec![
                json!({"type": "response.created", "response": {"usage": null}}),
                json!({"type": "response.completed", "response": response}),
            ],
            [1000, 200, 400, 100, 50],
            0.9325,
        ),
        (
            ANTHROPIC,
            "/v1/messages",
            message(200),
            vec![
                json!({"type": "message_start", "message": message(1)}),
                json!({"type": "message_delta", "usage": {"output_tokens": 200, "input_tokens": null}}),
            ],
            [1000, 200, 400, 100, 0],
            0.6495,
        ),
        (
            GEMINI,
            GENERATE,
            candidate(200),
            vec![candidate(7), candidate(200)],
            [1000, 200, 400, 0, 50],
            0.0817,
        ),
        (
            VERTEX,
            GENERATE,
            json!([candidate(7), candidate(200)]),
            vec![candidate(200)],
            [1000, 200, 400, 0, 50],
            0.0817,
        ),
    ];
    for (seed, (port, path, whole, stream, expected, credits)) in (0..).zip(cases) {
        let bodies = [
            ("application/json", format!("{whole:#}")),
            ("text/plain", events(&stream, "\n")),
            ("text/event-stream; charset=utf-8", events(&stream, "\n")),
            ("text/event-stream", events(&stream, "\r\n").trim_end().to_owned()),
        ];
        for (content_type, text) in bodies {
            let rig = Rig::new(json!({}), in_pieces(content_type, text.clone(), seed)).await;
            assert_eq!(rig.post(port, path, json!({})).await.text, text);
            let record = &rig.records(1).await[0];
            assert_eq!((counts(record), &record["estimated"]), (expected, &Value::Null), "{text}");
            assert_eq!(record["streaming"], content_type.contains("stream"));
            let spent = rig.proxy.summary().ai_credits;
            assert!((spent - credits).abs() < 1e-9, "{spent} for {text}");
        }
    }
}

#[tokio::test]
async fn a_record_has_the_documented_fields() {
    let rig = Rig::new(json!({"maxAiCredits": 5, "maxEffectiveTokens": 9000}), |seen| {
        let mut answer = completion(seen);
        answer.headers_mut().insert("x-quota-snapshot-chat", "ent=-1&rem=9%2E5".parse().unwrap());
        answer
    })
    .await;
    assert!(rig.records(0).await.is_empty());
    let head = Request::post(CHAT).header("x-request-id", "one");
    let got = rig.send(COPILOT, head, r#"{"model":"gpt-5"}"#).await;
    let mut record = rig.records(1).await.remove(0);
    let timestamp = record["timestamp"].take();
    assert_eq!(timestamp.as_str().unwrap().len(), "2027-01-02T03:04:05.678Z".len());
    assert!(record["duration_ms"].take().is_u64());
    let expected = json!({
        "_schema": concat!("token-usage/v", env!("CARGO_PKG_VERSION")), "timestamp": null, "event": "token_usage",
        "request_id": "one", "provider": "copilot", "model": "gpt-5", "path": CHAT, "status": 200, "streaming": false,
        "input_tokens": 100, "output_tokens": 10, "cache_read_tokens": 0, "cache_write_tokens": 0, "reasoning_tokens": 0,
        "duration_ms": null, "response_bytes": got.text.len(), "x_initiator": "agent",
        "billing": {"quota_chat": {"ent": "-1", "rem": "9.5"}},
        "model_multiplier": 1.0, "effective_tokens_this_response": 140.0, "effective_tokens_total": 140.0,
        "ai_credits_this_response": 0.0225, "ai_credits_total": 0.0225,
    });
    assert_eq!(record, expected);
    assert_eq!(
        rig.proxy.summary().to_string(),
        "gpt-5: 1 request, 100 tokens in, 10 out, 0.02 AI credits\n"
    );
}

#[tokio::test]
async fn dearer_service_costs_more() {
    let million = json!({"input_tokens": 1_000_000, "output_tokens": 0});
    let gemini = |model: &str, mut counts: Value| {
        counts["promptTokenCount"] = 1_000_000.into();
        json!({"modelVersion": model, "usageMetadata": counts})
    };
    let cases = [
        (json!({"model": "claude-opus-5", "usage": million}), 500.0),
        (
            json!({"model": "claude-opus-5", "usage": {"input_tokens": 1_000_000, "speed": "fast"}}),
            1000.0,
        ),
        (
            json!({"model": "claude-opus-5", "usage": {"cache_creation_input_tokens": 1_000_000,
            "cache_creation": {"ephemeral_1h_input_tokens": 1_000_000}}}),
            1000.0,
        ),
        (
            json!({"model": "claude-haiku-4.5", "usage": {"input_tokens": 1_000_000, "iterations": [
            {"type": "message", "input_tokens": 1_000_000},
            {"type": "compaction", "input_tokens": 1_000_000},
            {"type": "advisor_message", "model": "claude-opus-5", "input_tokens": 1_000_000}]}}),
            700.0,
        ),
        (json!({"model": "gpt-5.5", "usage": million}), 1000.0),
        (json!({"model": "gpt-5", "service_tier": "priority", "usage": million}), 250.0),
        (json!({"model": "gpt-5", "service_tier": "ultrafast", "usage": million}), 750.0),
        (
            json!({"model": "claude-opus-5", "usage": {"input_tokens": 1_000_000, "inference_geo": "us"}}),
            550.0,
        ),
        (gemini("gemini-3.5-flash", json!({"serviceTier": "standard"})), 150.0),
        (gemini("gemini-3.5-flash", json!({"serviceTier": "priority"})), 270.0),
        (gemini("gemini-3.5-flash", json!({"trafficType": "ON_DEMAND_PRIORITY"})), 270.0),
        (gemini("gemini-3.1-pro-preview-customtools", json!({})), 400.0),
    ];
    for (response, credits) in cases {
        let described = response.to_string();
        let rig = Rig::new(json!({}), move |_| answer_json(&response)).await;
        rig.chat("m").await;
        let spent = rig.proxy.summary().ai_credits;
        assert!((spent - credits).abs() < 1e-9, "{spent} for {described}");
    }
}

#[tokio::test]
async fn each_attempt_of_a_fallback_is_charged_at_its_own_price() {
    let (first, second) = ("claude-fable-5", "claude-opus-5");
    let usage = json!({"input_tokens": 2000, "output_tokens": 0, "iterations": [
        {"type": "message", "model": first, "input_tokens": 3000, "output_tokens": 100},
        {"type": "message", "model": second, "input_tokens": 1000},
        {"type": "fallback_message", "model": second, "input_tokens": 1000}]});
    let stream = [
        json!({"type": "message_start", "message": {"model": first, "usage": {"input_tokens": 3000}}}),
        json!({"type": "message_delta", "usage": usage}),
    ];
    let bodies = [
        ("application/json", json!({"model": second, "usage": usage}).to_string()),
        ("text/event-stream", events(&stream, "\n")),
    ];
    for (content_type, text) in bodies {
        let rig = Rig::new(json!({}), in_pieces(content_type, text, 0)).await;
        rig.post(ANTHROPIC, "/v1/messages", json!({"model": first})).await;
        let record = &rig.records(1).await[0];
        assert_eq!((&record["model"], counts(record)), (&json!(second), [5000, 100, 0, 0, 0]));
        assert!((rig.proxy.summary().ai_credits - 4.5).abs() < 1e-9, "{content_type}");
    }
}

#[tokio::test]
async fn cache_writes_are_free_only_if_the_price_says_so() {
    let response = json!({"usage": {"cache_creation_input_tokens": 1_000_000}});
    for (cache_write, credits) in [(Value::Null, 300.0), (json!(0), 0.0)] {
        let pricing = json!({"input": 3, "output": 15, "cacheWrite": cache_write});
        let response = response.clone();
        let section = json!({"defaultAiCreditsPricing": pricing});
        let rig = Rig::new(section, move |_| answer_json(&response)).await;
        rig.chat("m").await;
        assert_eq!(rig.proxy.summary().ai_credits, credits);
    }
}

#[tokio::test]
async fn usage_is_asked_for_when_the_guest_leaves_it_out() {
    let word = json!({"choices": [{"delta": {"content": "hi"}}], "usage": null});
    let usage = json!({"choices": [], "usage": {"prompt_tokens": 3, "completion_tokens": 4}});
    let [word, usage] = [word, usage].map(|each| format!("data: {each}\n\n"));
    let text = format!("{word}{usage}data: [DONE]\n\n");
    for (seed, options) in (0..).zip(["", r#","stream_options":{"include_usage":false,"b":1}"#]) {
        let rig = Rig::new(json!({}), in_pieces("text/event-stream", text.clone(), seed)).await;
        let body = format!(r#"{{"z":{{"b":1.0,"a":2}},"stream":true{options}}}"#);
        let got = rig.send(OPENAI, Request::post(CHAT), body).await;
        assert_eq!(got.text, format!("{word}data: [DONE]\n\n"));
        assert_eq!(rig.last_seen().json()["stream_options"]["include_usage"], true);
        assert!(rig.last_seen().body.starts_with(br#"{"z":{"b":1.0,"a":2},"stream":true,"#));
        assert_eq!(counts(&rig.records(1).await[0])[..2], [3, 4]);
    }
}

#[tokio::test]
async fn stream_options_that_servers_may_read_differently_are_refused() {
    let rig = Rig::new(json!({}), completion).await;
    let cases = [
        (r#"{"include_usage":true,"other":1}"#, 200),
        ("null", 200),
        ("[true]", 400),
        (r#"{"include_usage":true,"Include_Usage":false}"#, 400),
        (r#"{"include_usage":true,"include_usage":false}"#, 400),
        (r#"{"includeUsage":false}"#, 400),
    ];
    for (options, status) in cases {
        let body = format!(r#"{{"stream":true,"stream_options":{options}}}"#);
        assert_eq!(rig.send(OPENAI, Request::post(CHAT), body).await.status, status, "{options}");
    }
}

#[tokio::test]
async fn a_dropped_stream_is_read_to_its_end() {
    for wait_for_head in [true, false] {
        let (feed, mut stream) = event_stream();
        let gate = Gate::default();
        stream.extensions_mut().insert(gate.clone());
        let rig = Rig::answering_once(stream).await;
        let mut guest = rig.connect(OPENAI).await;
        guest.write_all(b"POST /responses HTTP/1.1\r\ncontent-length: 2\r\n\r\n{}").await.unwrap();
        until(|| rig.seen().len() == 1).await;
        if wait_for_head {
            gate.notify_one();
            guest.peek(&mut [0]).await.unwrap();
        }
        guest.shutdown().await.unwrap();
        // The proxy has seen the guest go once it closes its own side.
        tokio::io::copy(&mut guest, &mut tokio::io::sink()).await.unwrap();
        gate.notify_one();
        let usage = json!({"response": {"usage": {"input_tokens": 5, "output_tokens": 9000}}});
        feed.send(Ok(event(&usage))).unwrap();
        drop(feed);
        assert_eq!(counts(&rig.records(1).await[0])[..2], [5, 9000]);
    }
}

#[tokio::test]
async fn a_stream_that_never_gives_its_count_is_estimated() {
    for provider_breaks in [true, false] {
        let (feed, stream) = event_stream();
        let rig = Rig::answering_once(stream).await;
        let mut body = rig.start(ANTHROPIC, Request::post("/v1/messages"), "{}").await.into_body();
        let start = json!({"type": "message_start", "message": {"usage": {"input_tokens": 70, "output_tokens": 1}}});
        for each in [start, json!("a"), json!("b")] {
            feed.send(Ok(event(&each))).unwrap();
            body.frame().await.unwrap().unwrap();
        }
        if provider_breaks {
            feed.send(Err(std::io::Error::other("cut"))).unwrap();
            assert!(body.collect().await.is_err(), "the guest must see that the stream was cut");
        }
        assert_eq!(rig.proxy.summary().by_model["unknown"].estimated_requests, 1);
        let records = rig.records(1).await;
        assert_eq!((counts(&records[0]), records.len()), ([70, 3, 0, 0, 0], 1));
    }
}

#[tokio::test]
async fn errors_and_token_counts_cost_nothing() {
    let rig = Rig::new(json!({}), |seen| match seen.target.contains("count") {
        true => answer_json(&json!({"input_tokens": 9})),
        false => answer(500, &[], "{}"),
    })
    .await;
    assert_eq!(rig.chat("m").await.status, 500);
    assert_eq!(rig.post(ANTHROPIC, "/v1/messages/count_tokens", json!({})).await.status, 200);
    assert_eq!(rig.proxy.summary(), awf_credentials::Summary::default());
}

#[test]
fn the_log_is_not_opened_through_a_link() {
    let logs = tempfile::tempdir().unwrap();
    let victim = logs.path().join("victim");
    std::fs::create_dir(logs.path().join("api-proxy-logs")).unwrap();
    let open = || awf_credentials::Credentials::default().open(logs.path()).is_ok();
    let log = logs.path().join("api-proxy-logs/token-usage.jsonl");
    assert!(open());
    std::fs::remove_file(&log).unwrap();
    std::os::unix::fs::symlink(&victim, &log).unwrap();
    assert!(!open() && !victim.exists());
    std::fs::remove_file(&log).unwrap();
    std::fs::write(&victim, "").unwrap();
    std::fs::hard_link(&victim, &log).unwrap();
    assert!(!open());
}
