//! A provider is no way around the allowlist.

use http::Request;
use serde_json::{Value, json};

use crate::rig::*;

/// Each way to have a provider contact `HOST`, in the shapes of the providers' SDKs.
const FETCHES: &[&str] = &[
    r#"{"messages":[{"content":[{"type":"image_url","image_url":{"url":"https://HOST/a"}}]}]}"#,
    r#"{"messages":[{"content":[{"type":"file","file":{"file_data":"https://HOST/a"}}]}]}"#,
    r#"{"messages":[{"content":[{"type":"image","url":"https://HOST/a"}]}]}"#,
    r#"{"input":[{"content":[{"type":"input_image","image_url":"http://HOST/a"}]}]}"#,
    r#"{"input":[{"type":"function_call_output","output":[{"file_url":"https://HOST/a"}]}]}"#,
    r#"{"prompt":{"variables":{"args":{"type":"input_image","image_url":"https://HOST/a"}}}}"#,
    r#"{"tools":[{"type":"mcp","server_url":"https://HOST/mcp","connector_id":null}]}"#,
    r#"{"tools":[{"environment":{"network_policy":{"allowed_domains":["ok.test","HOST"]}}}]}"#,
    r#"{"mcp_servers":[{"type":"url","url":"https://HOST/sse"}]}"#,
    r#"{"mcp_servers":[{"type":"x_result","url":"https://HOST/sse"}]}"#,
    r#"{"messages":[{"content":[{"type":"tool_result","content":[{"source":{"url":"https://HOST/a"}}]}]}]}"#,
    r#"{"tools":[{"allowed_domains":["HOST/blog"],"type":"web_fetch_20250910"}]}"#,
    r#"{"contents":[{"parts":[{"fileData":{"fileUri":"https://HOST/a"}}]}]}"#,
    r#"{"contents":{"parts":{"function_response":{"parts":[{"file_data":{"file_uri":"https://HOST/a"}}]}}}}"#,
    r#"{"tools":[{"mcpServers":[{"streamableHttpTransport":{"url":"https://HOST/"}}]}]}"#,
    r#"{"tools":[{"retrieval":{"externalApi":{"endpoint":"https://HOST:443/search"}}}]}"#,
    r#"{"tools":[{"Server_\u0055RL":"https:\/\/HOST/"}]}"#,
    r#"{"tools":[{"server_url":"https://HOST/","server_url":"https://ok.test/"}]}"#,
    r#"{"a":"half an emoji \ud83d","future_callback_url":"https://HOST/"}"#,
];

const UNBOUNDED: &[&str] = &[
    r#"{"tools":[{"type":"web_fetch_20260318"}]}"#,
    r#"{"tools":[{"type":"web_fetch_20260318","allowed_domains":[]}]}"#,
    r#"{"tools":[{"type":"web_fetch_20260318","allowed_domains":["ok.test"],"allowed_domains":null}]}"#,
    r#"{"tools":[{"type":"mcp","connector_id":"connector_gmail"}]}"#,
    r#"{"tools":[{"urlContext":{}}]}"#,
    r#"{"tools":[{"url_context":{}}]}"#,
    r#"{"file_url":"https://ok.test@no.test/"}"#,
    r#"{"file_url":"https://no.test\\@ok.test/"}"#,
    r#"{"file_url":"https://no.test#.ok.test/"}"#,
    r#"{"file_url":"//no.test/"}"#,
    r#"{"fileUri":"gs://ok.test/object"}"#,
];

const SEARCHES: &[&str] = &[
    r#"{"tools":[{"type":"web_search_20250305","allowed_domains":["no.test"]}]}"#,
    r#"{"tools":[{"type":"web_search","filters":{"allowed_domains":["no.test"]}}]}"#,
    r#"{"tools":[{"googleSearch":{}}]}"#,
    r#"{"web_search_options":{}}"#,
    r#"{"model":"gpt-5-search-api"}"#,
];

/// URLs that are only data.
const MENTIONS: &[&str] = &[
    r#"{"messages":[{"content":"see https://no.test/"}],"metadata":{"url":"https://no.test/"}}"#,
    r#"{"messages":[{"content":[{"image_url":{"url":"data:image/png;base64,AAAA"}}]}]}"#,
    r#"{"messages":[{"content":[{"type":"tool_use","name":"WebFetch","input":{"url":"https://no.test/"}}]}]}"#,
    r#"{"messages":[{"content":[{"content":[{"url":"https://no.test/","type":"web_search_result"}]}]}]}"#,
    r#"{"messages":[{"content":[{"citations":[{"url":"https://no.test/"}]}]}]}"#,
    r#"{"input":[{"type":"web_search_call","action":{"url":"https://no.test/","sources":[{"url":"https://no.test/"}]}}]}"#,
    r#"{"tools":[{"name":"web_fetch","input_schema":{"properties":{"url":{"type":"string"}},"default":{"url":"x"}}}]}"#,
    r#"{"contents":[{"parts":[{"functionCall":{"args":{"url":"x"}}},{"functionResponse":{"response":{"url":"x"}}}]}]}"#,
    r#"{"contents":[{"parts":[{"fileData":{"fileUri":"https://generativelanguage.googleapis.com/v1beta/files/a1"}}]}]}"#,
];

/// Sends each body, and checks that the provider saw it unchanged or not at all.
async fn expect(section: Value, bodies: &[&str], host: &str, verdict: &str) {
    let rig = Rig::new(section, |_| answer_json(&json!({}))).await;
    for body in bodies {
        let (body, before) = (body.replace("HOST", host), rig.seen().len());
        let got = rig.send(OPENAI, Request::post("/responses"), body.clone()).await;
        assert_eq!(got.verdict(), verdict, "{body}");
        let sent: Vec<_> = rig.seen().drain(before..).map(|seen| seen.body).collect();
        assert_eq!(sent, (verdict == "200").then_some(body).as_slice());
    }
}

const REFUSED: &str = "403 provider_fetch_not_allowed";

#[tokio::test]
async fn a_fetch_is_held_to_the_allowlist() {
    expect(json!({}), FETCHES, "ok.test", "200").await;
    expect(json!({}), FETCHES, "no.test", REFUSED).await;
    expect(json!({}), UNBOUNDED, "", REFUSED).await;
}

#[tokio::test]
async fn config_opens_or_closes_fetches() {
    expect(json!({"providerFetch": "any"}), FETCHES, "no.test", "200").await;
    expect(json!({"providerFetch": "any"}), UNBOUNDED, "", "200").await;
    expect(json!({"providerFetch": "none"}), FETCHES, "ok.test", REFUSED).await;
}

#[tokio::test]
async fn web_search_passes_unless_it_is_turned_off() {
    expect(json!({}), SEARCHES, "", "200").await;
    expect(json!({"webSearch": false}), SEARCHES, "", REFUSED).await;
}

#[tokio::test]
async fn a_mention_of_a_url_is_no_fetch() {
    expect(json!({"providerFetch": "none", "webSearch": false}), MENTIONS, "", "200").await;
}

#[tokio::test]
async fn a_body_that_cannot_be_checked_is_not_sent() {
    let deep = format!(r#"{{"a":{}{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let many = json!({"urls": vec!["https://ok.test/"; 5000]}).to_string();
    let bodies = [
        "",
        "[]",
        "{'tools':[{'urlContext':{}}]}",
        r#"{} {"model":"b"}"#,
        r#"{"model":"a","model":"b"}"#,
        r#"{"model":"a","MODEL":"b"}"#,
        r#"{"stream":"true"}"#,
        r#"{"background":true}"#,
        &deep,
        &many,
    ];
    expect(json!({}), &bodies, "", "400 invalid_request_error").await;

    let rig = Rig::new(json!({}), completion).await;
    for (encoding, status) in [("identity", 200), ("zstd", 415)] {
        let head = Request::post(CHAT).header("content-encoding", encoding);
        assert_eq!(rig.send(OPENAI, head, "{}").await.status, status);
    }
}
