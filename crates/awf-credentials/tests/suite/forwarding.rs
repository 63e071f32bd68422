//! Keys, headers, targets, paths and the proxy's own pages.

use awf_credentials::{Credentials, Settings};
use http::Request;
use http_body_util::BodyExt;
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn each_provider_gets_its_own_key_and_none_of_the_guests() {
    let rig = Rig::new(json!({}), completion).await;
    let google = "/v1beta/models/m:generateContent";
    let vertex = "/v1beta1/publishers/google/models/m:generateContent";
    let bearer = format!("Bearer {KEY}");
    let cases = [
        (OPENAI, CHAT, "api.openai.com/v1/chat/completions", "authorization", &*bearer),
        (
            ANTHROPIC,
            "/v1/messages?beta=true",
            "api.anthropic.com/v1/messages?beta=true",
            "x-api-key",
            "real-anthropic-key",
        ),
        (
            COPILOT,
            "/v1/responses",
            "api.githubcopilot.com/responses",
            "authorization",
            "Bearer real-copilot-token",
        ),
        (
            GEMINI,
            &format!("{google}?key=guest&alt=sse&api_key=guest"),
            &format!("generativelanguage.googleapis.com{google}?alt=sse"),
            "x-goog-api-key",
            "real-gemini-key",
        ),
        (
            VERTEX,
            vertex,
            &format!("aiplatform.googleapis.com{vertex}"),
            "x-goog-api-key",
            "real-vertex-key",
        ),
    ];
    let stripped = [
        "host",
        "authorization",
        "proxy-authorization",
        "x-api-key",
        "x-goog-api-key",
        "api-key",
        "forwarded",
        "via",
        "x-forwarded-for",
        "x-http-method-override",
        "x-goog-fieldmask",
    ];
    for (port, path, url, header, key) in cases {
        let head = Request::post(path)
            .header("x-kept", "yes")
            .header("accept-encoding", "zstd, gzip;q=0.5");
        let head = stripped.iter().fold(head, |head, name| head.header(*name, "guest"));
        assert_eq!(rig.send(port, head, "{}").await.status, 200, "{url}");
        let Seen { target, headers, .. } = rig.last_seen();
        assert_eq!(format!("{}{target}", headers["host"].to_str().unwrap()), url);
        assert_eq!(headers[header], key);
        assert_eq!(headers["x-kept"], "yes");
        assert_eq!(headers["accept-encoding"], "gzip;q=0.5");
        assert!(headers.values().all(|value| value != "guest"), "{headers:?}");
    }
    assert_eq!(rig.seen()[1].headers["anthropic-version"], "2023-06-01");
    assert_eq!(rig.seen()[2].headers["x-initiator"], "agent");
}

#[tokio::test]
async fn a_request_id_is_kept_only_if_it_is_plain() {
    let rig = Rig::new(json!({}), completion).await;
    for (id, is_kept) in [("run-1.a_b", true), ("two \"words\"", false)] {
        let got = rig.send(OPENAI, Request::post(CHAT).header("x-request-id", id), "{}").await;
        assert_eq!(rig.last_seen().headers["x-request-id"], got.headers["x-request-id"]);
        assert_eq!(got.headers["x-request-id"] == id, is_kept);
    }
}

#[tokio::test]
async fn a_target_keeps_its_scheme_port_and_base_path() {
    let cases = [
        (
            json!({"host": "http://plain.test:8080"}),
            "/v1/responses",
            "plain.test:8080 /v1/responses",
        ),
        (
            json!({"host": "Router.Test:8443/api/v1/"}),
            "/v1/responses",
            "router.test:8443 /api/v1/responses",
        ),
        (
            json!({"host": "router.test", "basePath": "serving/"}),
            "/responses",
            "router.test:443 /serving/responses",
        ),
        (
            json!({"host": "router.test", "basePath": "/serving"}),
            "/serving/responses",
            "router.test:443 /serving/responses",
        ),
        (json!({"host": "http://[::1]:81"}), "/responses", "::1:81 /responses"),
        (json!({}), "/v1/responses", "api.openai.com:443 /v1/responses"),
    ];
    for (target, path, expected) in cases {
        let rig = Rig::new(json!({"targets": {"openai": target}}), completion).await;
        assert_eq!(rig.post(OPENAI, path, json!({})).await.status, 200, "{expected}");
        assert_eq!(format!("{} {}", rig.dialled()[0], rig.last_seen().target), expected);
    }
}

#[tokio::test]
async fn the_hosts_variables_choose_the_target() {
    let cases = [
        (("OPENAI_API_TARGET", "router.test"), OPENAI, "router.test:443", None),
        (("OPENAI_BASE_URL", "https://router.test/v1"), OPENAI, "router.test:443", None),
        (
            ("GITHUB_SERVER_URL", "https://acme.ghe.com"),
            COPILOT,
            "copilot-api.acme.ghe.com:443",
            Some("token"),
        ),
        (
            ("GITHUB_SERVER_URL", "https://git.test"),
            COPILOT,
            "api.enterprise.githubcopilot.com:443",
            Some("token"),
        ),
        (
            ("GITHUB_SERVER_URL", "https://github.com"),
            COPILOT,
            "api.githubcopilot.com:443",
            Some("Bearer"),
        ),
    ];
    for (variable, port, dialled, scheme) in cases {
        let rig = Rig::with(Settings::default(), &[KEYS[0], KEYS[2], variable], completion).await;
        assert_eq!(rig.post(port, CHAT, json!({})).await.status, 200);
        assert_eq!(rig.dialled(), [dialled]);
        if let Some(scheme) = scheme {
            assert_eq!(
                rig.last_seen().headers["authorization"],
                format!("{scheme} real-copilot-token")
            );
        }
    }
}

#[tokio::test]
async fn copilots_github_token_goes_to_no_other_router() {
    let router = ("COPILOT_PROVIDER_BASE_URL", "https://router.test/v1");
    let extras = json!({"extraHeaders": {"x-team": "a"}, "extraBodyFields": {"user": "ci"}, "sessionId": "s"});
    let variables = [KEYS[2], ("COPILOT_PROVIDER_API_KEY", "own-router-key"), router];
    let rig =
        Rig::with(settings(json!({"targets": {"copilot": extras}})), &variables, completion).await;
    rig.get(COPILOT, "/models").await;
    assert_eq!(rig.last_seen().headers["authorization"], "Bearer own-router-key");
    rig.post(COPILOT, CHAT, json!({"user": "guest"})).await;
    let seen = rig.last_seen();
    assert_eq!(seen.json(), json!({"user": "guest", "session_id": "s"}));
    assert_eq!([&seen.headers["x-team"], &seen.headers["x-session-id"]], ["a", "s"]);

    let error = Credentials::new(Settings::default(), &host_env(&[KEYS[2], router])).err().unwrap();
    assert!(error.to_string().contains("would be sent a GitHub token"), "{error}");
}

#[tokio::test]
async fn a_chosen_header_carries_the_bare_key() {
    let rig = Rig::new(json!({"targets": {"openai": {"authHeader": "Api-Key"}}}), completion).await;
    rig.chat("m").await;
    assert_eq!(rig.last_seen().headers["api-key"], KEY);
    assert!(!rig.last_seen().headers.contains_key("authorization"));
}

#[tokio::test]
async fn the_key_is_not_sent_to_a_blocked_or_unverified_host() {
    for (host, verdict) in [
        ("router.test", "200"),
        ("blocked.test", "403 upstream_blocked"),
        ("impostor.test", "502 upstream_error"),
    ] {
        let rig = Rig::new(json!({"targets": {"openai": {"host": host}}}), completion).await;
        assert_eq!(rig.chat("m").await.verdict(), verdict);
        assert_eq!(rig.seen().len(), usize::from(verdict == "200"));
        assert_eq!(rig.proxy.summary().by_model.len(), rig.seen().len());
    }
}

#[tokio::test]
async fn a_secret_target_is_not_named_to_the_guest() {
    let settings = settings(json!({"targets": {"openai": {"baseUrlEnv": "HIDDEN"}}}));
    let rig =
        Rig::with(settings, &[KEYS[0], ("HIDDEN", "https://impostor.test/v1")], completion).await;
    let got = rig.chat("m").await;
    assert_eq!((got.status, rig.dialled()), (502, vec!["impostor.test:443".to_owned()]));
    assert!(!got.text.contains(".test"), "{}", got.text);
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let rig =
        Rig::new(json!({}), |_| answer(307, &[("location", "https://router.test/")], "")).await;
    assert_eq!(rig.chat("m").await.status, 307);
    assert_eq!(rig.dialled(), ["api.openai.com:443"]);
}

#[tokio::test]
async fn connections_are_reused_until_the_provider_closes_them() {
    let rig = Rig::new(json!({}), |seen| match seen.json()["model"] == "last" {
        true => answer(200, &[("connection", "close")], "{}"),
        false => completion(seen),
    })
    .await;
    for (model, dials) in [("m", 1), ("m", 1), ("last", 1), ("m", 2)] {
        assert_eq!(rig.chat(model).await.status, 200);
        assert_eq!(rig.dialled().len(), dials);
    }
}

#[tokio::test]
async fn an_event_arrives_before_the_next_is_sent() {
    for options in [json!({"include_usage": true}), Value::Null] {
        let (feed, stream) = event_stream();
        let rig = Rig::answering_once(stream).await;
        let request = json!({"stream": true, "stream_options": options}).to_string();
        let mut body = rig.start(OPENAI, Request::post(CHAT), request).await.into_body();
        for word in ["one", "two"] {
            feed.send(Ok(event(&json!(word)))).unwrap();
            assert_eq!(
                body.frame().await.unwrap().unwrap().into_data().unwrap(),
                event(&json!(word))
            );
        }
    }
}

#[tokio::test]
async fn only_inference_counts_and_model_lists_are_forwarded() {
    let rig = Rig::new(json!({}), completion).await;
    let cases = [
        (OPENAI, "GET /v1/models/org/name", 200),
        (OPENAI, "POST /v1/responses/input_tokens", 200),
        (ANTHROPIC, "POST /v1/messages/count_tokens", 200),
        (GEMINI, "POST /v1beta/models/m:countTokens", 200),
        (
            VERTEX,
            "POST /v1/projects/p/locations/l/publishers/google/models/m:streamGenerateContent",
            200,
        ),
        (OPENAI, "POST /v1/files", 403),
        (OPENAI, "DELETE /v1/models/ft:mine", 403),
        (OPENAI, "GET /v1/responses", 403),
        (OPENAI, "GET /v1/organization/admin_api_keys", 403),
        (ANTHROPIC, "POST /v1/messages/batches", 403),
        (GEMINI, "POST /v1beta/models/m:batchGenerateContent", 403),
        (GEMINI, "POST /upload/v1beta/files", 403),
        (OPENAI, "GET /v1/models/../files", 400),
        (OPENAI, "GET /v1/models/%2e%2e%2Ffiles", 400),
        (OPENAI, "GET /v1/models/%252e%252e/files", 400),
        (OPENAI, "GET /v1/models/..;/files", 400),
        (OPENAI, "GET //ok.test/v1/models", 400),
        (OPENAI, "GET http://ok.test/v1/models", 400),
        (GEMINI, "POST /v1beta/models/m:generateContent?fields=candidates", 400),
        (GEMINI, "POST /v1beta/models/m:generateContent?%24alt=proto", 400),
        (GEMINI, "GET /v1beta/models/m?$httpMethod=DELETE", 400),
    ];
    for (port, line, status) in cases {
        let (method, target) = line.split_once(' ').unwrap();
        let before = rig.seen().len();
        let got = rig.send(port, Request::builder().method(method).uri(target), "{}").await;
        assert_eq!(
            (got.status, rig.seen().len() - before),
            (status, usize::from(status == 200)),
            "{line}"
        );
    }
}

#[tokio::test]
async fn config_widens_and_narrows_the_paths() {
    let rig =
        Rig::new(json!({"allowPaths": ["/v1/files*"], "blockPaths": ["/embeddings"]}), completion)
            .await;
    assert_eq!(rig.send(OPENAI, Request::post("/files"), "--multipart").await.status, 200);
    assert_eq!(rig.last_seen().body, "--multipart");
    for path in ["/v1/embeddings", "/v1/%65mbeddings", "/v1/batches"] {
        assert_eq!(rig.post(OPENAI, path, json!({})).await.verdict(), "403 path_not_allowed");
    }
    let by_url = json!({"file_url": "https://no.test/"});
    assert_eq!(rig.post(OPENAI, "/files", by_url).await.status, 403);
    assert_eq!(rig.seen().len(), 1);
}

#[tokio::test]
async fn a_body_is_capped_at_ten_mebibytes() {
    let rig = Rig::new(json!({}), |_| answer_json(&json!({}))).await;
    for (size, status) in [(10 << 20, 200), ((10 << 20) + 1, 413), (30 << 20, 413)] {
        let body = format!(r#"{{"a":"{}"}}"#, "x".repeat(size - 8));
        assert_eq!(rig.send(OPENAI, Request::post(CHAT), body).await.status, status);
    }
}

#[tokio::test]
async fn a_provider_with_no_key_says_which_to_set() {
    let rig = Rig::with(Settings::default(), &[], completion).await;
    for ((port, status), (variable, _)) in (OPENAI..).zip([404, 403, 403, 503, 503]).zip(KEYS) {
        let got = rig.get(port, "/v1/models").await;
        assert_eq!(got.status, status);
        assert!(got.text.contains(variable), "{}", got.text);
    }
}

#[tokio::test]
async fn the_status_pages_contact_nobody() {
    let rig = Rig::with(settings(json!({"maxRuns": 3})), &KEYS[..1], completion).await;
    let reflect = rig.get(GEMINI, "/reflect").await.json();
    assert_eq!(reflect["endpoints"][0]["base_url"], "http://172.30.0.30:10000");
    assert_eq!(
        [&reflect["endpoints"][0]["configured"], &reflect["providers"]["gemini"]],
        [true, false]
    );
    assert_eq!(rig.get(ANTHROPIC, "/health").await.status, 503);
    assert!(rig.dialled().is_empty());

    rig.chat("m").await;
    rig.get(OPENAI, "/files").await;
    assert_eq!(rig.get(OPENAI, "/reflect").await.json()["runs"]["remaining_runs"], 2);
    let totals = &rig.get(OPENAI, "/health").await.json()["metrics_summary"];
    assert_eq!([&totals["total_requests"], &totals["total_errors"]], [2, 1]);
    let metrics = rig.get(OPENAI, "/metrics").await.json();
    assert_eq!(metrics["counters"]["requests_total:openai:2xx"], 1);
    assert_eq!(metrics["histograms"]["request_duration_ms"]["openai"]["buckets"]["+Inf"], 2);
}

#[tokio::test]
async fn a_refusal_has_the_shape_of_the_providers_own_errors() {
    let rig = Rig::new(json!({}), completion).await;
    let anthropic = rig.get(ANTHROPIC, "/v1/files").await.json();
    assert_eq!([&anthropic["type"], &anthropic["error"]["type"]], ["error", "path_not_allowed"]);
    for port in [GEMINI, VERTEX] {
        let error = rig.get(port, "/v1beta/files").await.json()["error"].take();
        assert_eq!([&error["status"], &error["type"]], ["PERMISSION_DENIED", "path_not_allowed"]);
        assert_eq!(error["code"], 403);
    }
}

#[tokio::test]
async fn vertex_predicts_only_embeddings() {
    let rig = Rig::new(json!({}), completion).await;
    for (model, status) in [("gemini-embedding-001", 200), ("imagen-4.0-generate-001", 403)] {
        let path = format!("/v1beta1/publishers/google/models/{model}:predict");
        assert_eq!(rig.post(VERTEX, &path, json!({"instances": []})).await.status, status);
    }
    assert_eq!(rig.seen().len(), 1);
}
