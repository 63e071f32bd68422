//! The API proxy beside an nginx that adds the key and counts nothing.

use crate::{Samples, row};
use awf_testkit::{Case, Output, Run, World};
use serde_json::json;

const ROUNDS: usize = 11;
const KEY: &str = "sk-benchmark-0123456789abcdefghijklmnopqrstuvwxyz";
const PROVIDER: [u8; 4] = [203, 0, 113, 43];
const NGINX: &str = "127.0.0.1:8080";
const WRK: &str = "wrk -t1 -c16 -d1s -s post.lua";

pub fn cases() -> Vec<Case> {
    vec![Case::new("api-proxy", api_proxy).once()]
}

/// One process, as the gateway is one thread.
fn start_nginx(world: &World, name: &str, http: &str) {
    let config = format!(
        "master_process off; pid {name}.pid; events {{}}
        http {{ access_log off; keepalive_requests 100000000; {http} }}"
    );
    world.write(world.dir.join(name), config);
    world.admin(&format!("nginx -p $PWD -c {name} -e {name}.log >/dev/null 2>&1"));
}

fn start_servers(world: &World) {
    let address = std::net::Ipv4Addr::from(PROVIDER);
    world.network.add_name("api.openai.com", address);
    let (certificate, key) = world.network.certificate("api.openai.com");
    world.write(world.dir.join("provider.pem"), certificate + &key);
    let answer = json!({
        "id": "chatcmpl-1", "object": "chat.completion", "model": "gpt-5-nano-2025-08-07",
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Hello."}}],
        "usage": {"prompt_tokens": 400, "completion_tokens": 2, "total_tokens": 402},
    });
    let provider = format!(
        "server {{ listen {address}:443 ssl; ssl_protocols TLSv1.3;
            ssl_certificate provider.pem; ssl_certificate_key provider.pem;
            default_type application/json; return 200 '{answer}'; }}"
    );
    start_nginx(world, "provider", &provider);
    let peer = format!(
        "upstream provider {{ server {address}:443; keepalive 64; keepalive_requests 100000000; }}
        server {{ listen {NGINX}; location / {{
            proxy_pass https://provider; proxy_ssl_protocols TLSv1.3; proxy_http_version 1.1;
            proxy_set_header Connection ''; proxy_set_header Authorization 'Bearer {KEY}'; }} }}"
    );
    start_nginx(world, "peer", &peer);
}

/// Runs `wrk` twice. The first run opens the upstream connections, and is not timed.
fn load(url: &str) -> String {
    format!("{WRK} {url} && {WRK} {url}")
}

/// The number that each run of `wrk` printed before or after `label`.
fn figures(output: &Output, label: &str) -> [f64; 2] {
    let has_failed = ["Non-2xx", "Socket errors"].iter().any(|text| output.stdout.contains(text));
    let lines = output.stdout.lines().filter(|line| line.contains(label) && !has_failed);
    let number = |line: &str| line.split_whitespace().find_map(|word| word.parse().ok());
    let numbers: Vec<f64> = lines.filter_map(number).collect();
    numbers.try_into().unwrap_or_else(|_| panic!("{output}"))
}

fn api_proxy(world: &World) {
    start_servers(world);
    let message = json!({"role": "user", "content": "word ".repeat(397)});
    let body = json!({"model": "gpt-5-nano", "messages": [message]});
    world.write(
        "post.lua",
        format!("wrk.method = 'POST'; wrk.path = '/v1/chat/completions'; wrk.body = '{body}'"),
    );

    let log = world.logs.join("api-proxy-logs/token-usage.jsonl");
    let mut ours = || {
        let mut command = world.command(&[], &load("$OPENAI_BASE_URL"));
        let output = command.env("OPENAI_API_KEY", KEY).run().ok();
        let counted = world.read(&log).matches(r#""input_tokens":400,"#).count();
        let sent: f64 = figures(&output, "requests in").iter().sum();
        assert!(counted as f64 >= sent, "not every request was logged");
        std::fs::remove_file(&log).unwrap();
        figures(&output, "Requests/sec:")[1]
    };
    let mut nginx =
        || figures(&world.outside(&load(&format!("http://{NGINX}"))), "Requests/sec:")[1];
    let [ours, nginx] = Samples::interleave(ROUNDS, "req/s", [&mut ours, &mut nginx]);
    let work = "API proxy: 2 KB POST, 16 clients, TLS upstream, usage counted";
    row(work, &ours, format!("nginx {nginx}"), ours.median() / nginx.median(), "≥ 0.8×");
}
