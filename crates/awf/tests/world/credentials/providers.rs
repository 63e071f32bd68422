//! The five providers, their limits, and the settings that choose them.

use super::canary::{KEY, assert_swept, guest_sweep};
use awf_testkit::mock::{Site, respond};
use awf_testkit::{Case, Output, Run, World};
use serde_json::{Value, json};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("credentials-providers-get-the-key", providers_get_the_key).namespace().qemu(),
        Case::new("credentials-provider-is-closed-to-the-guest", closed_to_the_guest).once(),
        Case::new("credentials-provider-redirect", redirect).once(),
        Case::new("credentials-provider-fetch", provider_fetch).once(),
        Case::new("credentials-provider-targets", targets).once(),
        Case::new("credentials-provider-secret-target", secret_target).once(),
        Case::new("credentials-provider-budget-ends-the-run", budget_ends_the_run).once(),
        Case::new("credentials-provider-settings", settings).once(),
    ]
}

/// Defines `post URL [BODY]`.
const POST: &str = r#"post() { curl -sS -w '\n' -H 'authorization: Bearer guest' -d "${2:-$model}" "$1"; }
    model='{"model":"gpt-5"}'; chat=$OPENAI_BASE_URL/chat/completions"#;

/// Reports 100 tokens in and 10 out, and echoes the request's headers in its head and its body.
fn provider(world: &World, name: &str) -> Site {
    world.network.site(name, |request, to| {
        let usage = json!({"input_tokens": 100, "output_tokens": 10});
        let body = json!({"usage": usage, "echo": request.headers}).to_string();
        respond(to, 200, &[("x-echo", &format!("{:?}", request.headers))], body.as_bytes())
    })
}

fn run(world: &World, flags: &[&str], script: &str) -> Output {
    world.command(flags, &format!("{POST}\n{script}")).env("OPENAI_API_KEY", KEY).run()
}

fn config(world: &World, api_proxy: &Value) -> String {
    let text = json!({"apiProxy": api_proxy}).to_string();
    format!("--config={}", world.write(world.dir.join("config.json"), text).display())
}

fn providers_get_the_key(world: &World) {
    let generate = "v1beta/models/m:generateContent";
    let providers = [
        ("api.openai.com", "OPENAI_API_KEY", "authorization", "OPENAI_BASE_URL", "responses"),
        (
            "api.anthropic.com",
            "ANTHROPIC_API_KEY",
            "x-api-key",
            "ANTHROPIC_BASE_URL",
            "v1/messages",
        ),
        (
            "api.githubcopilot.com",
            "COPILOT_GITHUB_TOKEN",
            "authorization",
            "COPILOT_API_URL",
            "responses",
        ),
        (
            "generativelanguage.googleapis.com",
            "GEMINI_API_KEY",
            "x-goog-api-key",
            "GOOGLE_GEMINI_BASE_URL",
            generate,
        ),
        (
            "aiplatform.googleapis.com",
            "GOOGLE_API_KEY",
            "x-goog-api-key",
            "GOOGLE_VERTEX_BASE_URL",
            generate,
        ),
    ];
    let sites = providers.map(|(host, ..)| provider(world, host));
    let calls = providers
        .map(|(.., url, path)| format!("curl -isS -d {{}} ${url}/{path} | tee -a answers\n"));
    let mut command = world.command(&["--env-all"], &(calls.concat() + &guest_sweep()));
    command.envs(providers.map(|(_, variable, ..)| (variable, format!("{KEY}-{variable}"))));
    let output = assert_swept(world, command.run().ok());

    output.prints("********").says("m: 2 requests, 200 tokens in, 20 out");
    for (site, (_, variable, header, ..)) in sites.iter().zip(providers) {
        let sent = site.requests.take()[0].header(header).unwrap().replace("Bearer ", "");
        assert_eq!(sent, format!("{KEY}-{variable}"));
    }
    assert_eq!(world.read(world.logs.join("api-proxy-logs/token-usage.jsonl")).lines().count(), 5);
}

fn closed_to_the_guest(world: &World) {
    let site = provider(world, "api.openai.com");
    let direct = "curl -fsS https://api.openai.com/v1/models";
    world.outside(direct).ok();
    site.connections.take();
    run(world, &[], &format!("! {direct}")).ok();
    run(world, &["--block-domains=openai.com"], "post $chat").ok().prints("upstream_blocked");
    assert!(site.connections.take().is_empty());
    run(world, &[], "post $chat").ok().prints("usage");
}

fn redirect(world: &World) {
    let other = world.network.page("other.test", "followed");
    let moved = format!("https://other.test/?key={KEY}");
    world
        .network
        .site("api.openai.com", move |_, to| respond(to, 307, &[("location", &moved)], b""));
    run(world, &["--allow-domains=other.test"], "curl -sSL -d {} $chat").ok().prints("followed");
    let followed = format!("{:?}", other.requests.take());
    assert!(followed.contains("key=****") && !followed.contains(KEY), "{followed}");
}

fn provider_fetch(world: &World) {
    let site = provider(world, "api.openai.com");
    let flags = ["--allow-domains=ok.test,mixed.test", "--block-domains=bad.mixed.test"];
    let mcp = |host| json!({"type": "mcp", "server_url": format!("https://{host}/")});
    let fetch = |host| json!({"type": "web_fetch_20260318", "allowed_domains": [host]});
    let cases = [
        (mcp("a.ok.test"), true),
        (mcp("no.test"), false),
        (fetch("ok.test"), true),
        (fetch("mixed.test"), false),
    ];
    for (tool, passes) in cases {
        let output = run(world, &flags, &format!("post $chat '{}'", json!({"tools": [tool]})));
        output.ok().prints(if passes { "usage" } else { "provider_fetch_not_allowed" });
        assert_eq!(site.requests.take().len(), usize::from(passes));
    }
}

fn targets(world: &World) {
    let site = provider(world, "router.test");
    let file =
        config(world, &json!({"targets": {"openai": {"host": "file.test", "basePath": "/ai"}}}));
    let flags =
        [&file, "--openai-api-target=http://router.test:80", "--openai-api-auth-header=api-key"];
    run(world, &flags, "post $chat").ok().prints("usage");
    let request = site.requests.take().remove(0);
    assert_eq!((&*request.path, request.header("api-key")), ("/ai/chat/completions", Some(KEY)));
    assert_eq!(site.connections.take(), [80]);
}

fn secret_target(world: &World) {
    let site = provider(world, "real-canary.test");
    let script = format!("{POST}; post $chat; {}", guest_sweep());
    let mut command = world.command(&["--env-all", "--openai-base-url-env=ENDPOINT"], &script);
    command.env("OPENAI_API_KEY", KEY).env("ENDPOINT", "https://real-canary.test/v1");
    let output = assert_swept(world, command.run().ok().prints("usage"));
    assert!(!output.to_string().contains("real-canary"), "{output}");
    assert_eq!(site.requests.take()[0].path, "/v1/chat/completions");
}

fn budget_ends_the_run(world: &World) {
    let site = provider(world, "api.openai.com");
    let script = "echo kept > work; while :; do post $chat; sleep 0.02; done";
    let output = run(world, &["--max-turns=2"], script).exits(1).prints("max_runs_exceeded");
    output.says("the agent keeps retrying");
    assert_eq!((site.requests.take().len(), &*world.read("work")), (2, "kept\n"));
}

fn settings(world: &World) {
    provider(world, "api.openai.com");
    let twice = "post $chat; post $chat";
    let text = r#"{"rateLimiting": {"requestsPerHour": 1}, "platform": {"type": "ghes"}}"#;
    let limited = format!("--config={}", world.write("limits.json", text).display());
    let weights =
        config(world, &json!({"modelMultipliers": {"gpt-5": 9}, "providerFetch": "none"}));
    let cases: [(&[&str], &str); 6] = [
        (&["--rate-limit-rpm=1"], "per_minute"),
        (&[&limited], "per_hour"),
        (&["--max-ai-credits=0.01"], "ai_credits_limit_exceeded"),
        (&["--max-cache-misses=1"], "max_cache_misses_exceeded"),
        (&["--max-model-multiplier=gpt:3", "--max-model-multiplier-cap=2"], "cap_exceeded"),
        (
            &[&weights, "--max-model-multiplier=o3:1", "--max-model-multiplier-cap=2"],
            "cap_exceeded",
        ),
    ];
    for (flags, refusal) in cases {
        run(world, flags, twice).ok().prints(refusal);
    }
    run(world, &[&limited, "--no-rate-limit"], twice).ok().says("2 requests");

    run(world, &["--max-ai-credits=NaN"], "true").exits(1).says("a number above zero");
    run(world, &["--anthropic-auto-cache"], "true").exits(1).says("prompt caching");
    let oidc = config(world, &json!({"auth": {"type": "github-oidc"}}));
    run(world, &[&oidc], "true").exits(1).says("OIDC token exchange");

    let page = world.awf().arg("--reflect").env("GEMINI_API_KEY", KEY).run().ok().stdout;
    let page: Value = serde_json::from_str(&page).unwrap();
    assert_eq!([&page["providers"]["gemini"], &page["providers"]["openai"]], [true, false]);
}
