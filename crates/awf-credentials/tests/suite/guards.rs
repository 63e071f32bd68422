//! Budgets, rate limits, model rules and aliases.

use std::time::Duration;

use awf_credentials::{Credentials, Settings};
use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::rig::*;

#[tokio::test]
async fn each_budget_refuses_once_it_is_reached() {
    let cases = [
        (json!({"maxTurns": 2, "maxRuns": 9}), "max_runs_exceeded", ("invocation_count", json!(2))),
        (
            json!({"maxEffectiveTokens": 560, "modelMultipliers": {"gpt": 2, "other": 9}}),
            "effective_tokens_limit_exceeded",
            ("total_effective_tokens", json!(560.0)),
        ),
        (json!({"maxAiCredits": 0.04}), "ai_credits_limit_exceeded", ("hard_cap", json!(false))),
        (
            json!({"providers": {"p": {"models": {"gpt-5": {"cost": {"input": "0.5", "output": 0}}}}}}),
            "ai_credits_limit_exceeded",
            ("hard_cap", json!(true)),
        ),
        (
            json!({"maxCacheMisses": 2}),
            "max_cache_misses_exceeded",
            ("consecutive_cache_misses", json!(2)),
        ),
    ];
    for (section, kind, (field, value)) in cases {
        let rig = Rig::new(section, completion).await;
        for _ in 0..2 {
            assert_eq!(rig.chat("gpt-5").await.verdict(), "200", "{kind}");
        }
        assert_eq!(rig.proxy.summary().limit_reached, None);
        let got = rig.chat("gpt-5").await;
        assert_eq!(got.verdict(), format!("403 {kind}"));
        assert_eq!((&got.json()["error"][field], rig.seen().len()), (&value, 2));
        assert!(rig.proxy.summary().limit_reached.is_some());
    }
}

#[tokio::test]
async fn a_cache_hit_ends_a_run_of_misses() {
    let rig = Rig::new(json!({"maxCacheMisses": 2}), |seen| match seen.json()["model"] == "hit" {
        true => answer_json(&json!({"usage": {"input_tokens": 1, "cache_read_input_tokens": 9}})),
        false => completion(seen),
    })
    .await;
    for (model, status) in [("miss", 200), ("hit", 200), ("miss", 200), ("miss", 200), ("hit", 403)]
    {
        assert_eq!(rig.chat(model).await.status, status);
    }
}

#[tokio::test]
async fn denials_are_limited_and_use_up_no_turns() {
    let rig =
        Rig::new(json!({"maxPermissionDenied": 2, "maxTurns": 1}), |_| answer(401, &[], "{}"))
            .await;
    for verdict in ["401", "401", "403 permission_denied_limit_exceeded"] {
        assert_eq!(rig.chat("m").await.verdict(), verdict);
    }
}

#[tokio::test]
async fn requests_sent_at_once_cannot_outrun_a_budget() {
    for section in
        [json!({"maxTurns": 3}), json!({"maxEffectiveTokens": 400}), json!({"maxAiCredits": 0.06})]
    {
        let rig = Rig::new(section, completion).await;
        let answers = join_all((0..20).map(|_| rig.chat("gpt-5"))).await;
        assert_eq!(answers.iter().filter(|got| got.status == 200).count(), 3);
        assert_eq!(rig.seen().len(), 3);
    }
}

#[tokio::test]
async fn an_agent_that_keeps_retrying_ends_the_run() {
    use futures_util::FutureExt;
    let rig = Rig::new(json!({"maxTurns": 1}), completion).await;
    rig.chat("m").await;
    assert_eq!(rig.chat("m").await.status, 403);
    assert!(rig.proxy.exhausted().now_or_never().is_none());
    while rig.proxy.exhausted().now_or_never().is_none() {
        rig.chat("m").await;
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    assert!(rig.proxy.exhausted().await.contains("apiProxy.maxTurns"));
}

#[tokio::test]
async fn models_are_held_to_the_lists_the_cap_and_the_prices() {
    let lists = json!({"allowedModels": ["GPT-*", "*haiku*"], "disallowedModels": ["gpt-*-pro"]});
    let cap = json!({"maxModelMultiplierCap": 2, "modelMultipliers": {"gpt-5": 1, "gpt-5-pro": 3}});
    let priced = json!({"maxAiCredits": 9});
    let fallback = json!({"maxAiCredits": 9, "defaultAiCreditsPricing": {"input": 1, "output": 2}});
    let cases = [
        (&lists, json!({"model": "gpt-5"}), "200"),
        (&lists, json!({"model": "openai/GPT-5-Pro"}), "403 model_policy_violation"),
        (&lists, json!({"model": "o3"}), "403 model_policy_violation"),
        (&lists, json!({}), "403 model_policy_violation"),
        (
            &lists,
            json!({"model": "haiku", "fallbacks": [{"model": "opus"}]}),
            "403 model_policy_violation",
        ),
        (
            &lists,
            json!({"model": "haiku", "tools": [{"model": "opus"}]}),
            "403 model_policy_violation",
        ),
        (
            &lists,
            json!({"model": "gpt-5", "tools": [{"svg": {"model": "o3"}}]}),
            "403 model_policy_violation",
        ),
        (&lists, json!({"model": "gpt-\u{1b}[2J"}), "400 invalid_request_error"),
        (&cap, json!({"model": "gpt-5-mini"}), "200"),
        (&cap, json!({"model": "gpt-5-pro-2025"}), "400 model_multiplier_cap_exceeded"),
        (&cap, json!({"model": "unlisted"}), "400 model_multiplier_cap_exceeded"),
        (&priced, json!({"model": "claude-haiku-4-5-20251001"}), "200"),
        (&priced, json!({"model": "gpt-5-ultra"}), "400 unknown_model_ai_credits"),
        (&fallback, json!({"model": "gpt-5-ultra"}), "200"),
        (&priced, json!({"model": "claude-3-opus-20240229"}), "400 retired_model"),
    ];
    for (section, body, verdict) in cases {
        let rig = Rig::new(section.clone(), completion).await;
        assert_eq!(
            rig.post(ANTHROPIC, "/v1/messages", body.clone()).await.verdict(),
            verdict,
            "{body}"
        );
        assert_eq!(rig.seen().len(), usize::from(verdict == "200"));
    }
    let rig = Rig::new(lists, completion).await;
    for (model, status) in [("gpt-5", 200), ("gpt-5-%70ro", 403)] {
        let path = format!("/v1beta/models/{model}:generateContent");
        assert_eq!(rig.post(GEMINI, &path, json!({"model": "gpt-5"})).await.status, status);
    }
}

#[tokio::test]
async fn rates_are_limited_for_each_provider_apart() {
    let cases = [
        (json!({"requestsPerMinute": 2}), Some("per_minute")),
        (json!({"requestsPerHour": 2}), Some("per_hour")),
        (json!({"bytesPerMinute": 5}), Some("per_minute_bytes")),
        (json!({"requestsPerMinute": 2, "enabled": false}), None),
    ];
    for (section, window) in cases {
        let rate_limiting = serde_json::from_value(section).unwrap();
        let rig =
            Rig::with(Settings { rate_limiting, ..Settings::default() }, &KEYS, completion).await;
        for port in [OPENAI, OPENAI, COPILOT] {
            assert_eq!(rig.post(port, CHAT, json!({})).await.status, 200);
        }
        let got = rig.post(OPENAI, CHAT, json!({})).await;
        let error = &got.json()["error"];
        assert_eq!(error["window"].as_str(), window);
        if window.is_some() {
            assert_eq!(got.verdict(), "429 rate_limit_error");
            assert_eq!(got.headers["retry-after"], error["retry_after"].to_string());
        }
    }
}

#[tokio::test]
async fn a_warning_is_given_once_in_each_format() {
    let cases = [
        (OPENAI, CHAT, json!({"messages": [{"role": "user"}]}), "/messages/1/content"),
        (OPENAI, "/responses", json!({"input": "task"}), "/input/1/content"),
        (ANTHROPIC, "/v1/messages", json!({"system": "rules"}), "/system/1/text"),
        (ANTHROPIC, "/v1/messages", json!({}), "/system/0/text"),
        (
            GEMINI,
            "/v1beta/models/m:generateContent",
            json!({"systemInstruction": {"parts": [{"text": "rules"}]}}),
            "/systemInstruction/parts/1/text",
        ),
    ];
    for (port, path, body, pointer) in cases {
        let rig =
            Rig::new(json!({"enableTokenSteering": true, "maxEffectiveTokens": 2000}), completion)
                .await;
        for _ in 0..14 {
            rig.post(port, path, body.clone()).await;
        }
        let warning = |seen: &Seen| Some(seen.json().pointer(pointer)?.as_str()?[..37].to_owned());
        let warnings: Vec<_> = rig.seen().iter().filter_map(warning).collect();
        assert_eq!(
            warnings,
            [80, 90].map(|share| format!("[AWF TOKEN WARNING] You have used {share}%"))
        );
        assert_eq!(rig.seen()[11].json(), body);
    }

    let agent_timeout = Some(Duration::from_nanos(1));
    let settings = Settings { agent_timeout, ..settings(json!({"enableTokenSteering": true})) };
    let rig = Rig::with(settings, &KEYS, completion).await;
    rig.chat("m").await;
    rig.chat("m").await;
    let warned = |seen: &Seen| seen.json().to_string().contains("[AWF TIME WARNING]");
    assert_eq!(rig.seen().iter().map(warned).collect::<Vec<_>>(), [true, false]);
}

fn with_catalogue(seen: &Seen) -> Answer {
    let claude = [
        "sonnet-4-20250514",
        "sonnet-4-5-20250929",
        "sonnet-4-6",
        "haiku-4-5",
        "opus-5",
        "opus-4-8",
    ];
    let claude = claude.map(|name| json!({"id": format!("claude-{name}")}));
    let gemini = ["2.5-pro", "3.1-pro-preview", "3.8-flash"]
        .map(|name| json!({"name": format!("models/gemini-{name}")}));
    match seen.target.split('?').next().unwrap() {
        "/v1/models" => answer_json(&json!({"data": claude})),
        "/v1beta/models" => answer_json(&json!({"models": gemini})),
        _ => completion(seen),
    }
}

#[tokio::test]
async fn an_alias_becomes_the_newest_permitted_match() {
    let mut section = json!({"disallowedModels": ["*opus-5"], "models": {
        "sonnet": ["copilot/*opus*", "anthropic/*sonnet*"],
        "opus": ["anthropic/*opus*"],
        "plan": ["Opus?effort=high"],
        "claude-haiku-4-5": ["opus"],
        "pro": ["google/gemini-*pro*"],
    }});
    let rig = Rig::new(section.clone(), with_catalogue).await;
    let cases = [
        ("claude-custom", "claude-custom"),
        ("SONNET", "claude-sonnet-4-6"),
        ("plan", "claude-opus-4-8"),
        ("claude-haiku-4-5", "claude-haiku-4-5"),
        ("pro", "claude-sonnet-4-5-20250929"),
    ];
    for (asked, sent) in cases {
        rig.post(ANTHROPIC, "/v1/messages", json!({"model": asked})).await;
        assert_eq!(rig.last_seen().json()["model"], sent);
    }
    let listings: Vec<_> = rig.seen().iter().map(|seen| seen.body.is_empty()).collect();
    assert_eq!(listings, [false, true, false, false, false, false]);
    for call in ["models/pro:", "models/%70ro:", "%6dodels%2Fpro%3A"] {
        rig.post(GEMINI, &format!("/v1beta/{call}generateContent"), json!({})).await;
        assert_eq!(rig.last_seen().target, "/v1beta/models/gemini-3.1-pro-preview:generateContent");
    }

    section["modelFallback"] = json!({"enabled": false});
    let rig = Rig::new(section, with_catalogue).await;
    rig.post(ANTHROPIC, "/v1/messages", json!({"model": "pro"})).await;
    assert_eq!(rig.last_seen().json()["model"], "pro");
}

#[test]
fn a_bad_setting_is_named_before_the_run() {
    let cases: [(Value, &str); 12] = [
        (json!({"auth": {"type": "github-oidc"}}), "OIDC token exchange"),
        (json!({"anthropicAutoCache": true}), "prompt caching"),
        (json!({"models": {"a": ["b"], "b": ["A"]}}), "form a loop"),
        (json!({"maxAiCredits": 0}), "apiProxy.maxAiCredits"),
        (json!({"modelMultipliers": {"m": -1}}), "apiProxy.modelMultipliers"),
        (
            json!({"providers": {"p": {"models": {"m": {"cost": {"input": 1}}}}}}),
            "providers.p.models.m",
        ),
        (json!({"targets": {"openai": {"host": "ftp://ok.test"}}}), "--openai-api-target"),
        (json!({"targets": {"gemini": {"host": "ok.test:99999"}}}), "port must be"),
        (json!({"targets": {"openai": {"host": "https://user:hunter2@ok.test"}}}), "no user name"),
        (json!({"targets": {"openai": {"basePath": "/a b"}}}), "--openai-api-base-path"),
        (json!({"targets": {"openai": {"authHeader": "a\r\nb"}}}), "authHeader"),
        (json!({"targets": {"openai": {"baseUrlEnv": "ABSENT"}}}), "$ABSENT"),
    ];
    for (section, expected) in cases {
        let error =
            Credentials::new(settings(section), &host_env(&KEYS)).err().unwrap().to_string();
        assert!(error.contains(expected) && !error.contains("hunter2"), "{error}");
    }
}

#[tokio::test]
async fn requests_for_auto_cannot_outrun_a_credit_limit() {
    let limited = json!({"maxAiCredits": 0.06});
    for (section, model, answered) in
        [(&limited, "gpt-5", 3), (&limited, "unpriced", 1), (&json!({}), "gpt-5", 20)]
    {
        let usage = json!({"prompt_tokens": 100, "completion_tokens": 10});
        let body = json!({"model": model, "usage": usage});
        let rig = Rig::new(section.clone(), move |_| answer_json(&body)).await;
        join_all((0..20).map(|_| rig.post(COPILOT, CHAT, json!({"model": "auto"})))).await;
        assert_eq!(rig.seen().len(), answered, "{model} under {section}");
    }
}

#[tokio::test]
async fn the_provider_chooses_no_fallback_where_models_are_limited() {
    let (open, named) = (json!("default"), json!([{"model": "haiku"}]));
    let cases = [
        (json!({}), &open, true),
        (json!({"allowedModels": ["haiku"]}), &named, true),
        (json!({"allowedModels": ["haiku"]}), &open, false),
        (json!({"disallowedModels": ["opus"]}), &open, false),
        (json!({"maxModelMultiplierCap": 2}), &open, false),
    ];
    for (section, fallbacks, is_kept) in cases {
        let rig = Rig::new(section.clone(), completion).await;
        let body = json!({"model": "haiku", "fallbacks": fallbacks});
        assert_eq!(rig.post(ANTHROPIC, "/v1/messages", body).await.status, 200);
        let sent = rig.last_seen().json();
        assert_eq!(sent.get("fallbacks"), is_kept.then_some(fallbacks), "{section}");
    }
}
