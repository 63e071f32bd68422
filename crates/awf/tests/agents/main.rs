//! Real agent CLIs and provider SDKs, each against a mock provider. `scripts/test-agents` installs
//! them and runs this.

#[path = "../world/credentials/canary.rs"]
mod canary;
mod provider;

use awf_testkit::mock::{Site, respond};
use awf_testkit::{Case, Output, Run, World};
use canary::{BASIC, KEY, assert_swept, guest_sweep};
use provider::{CACHED, INPUT, OUTPUT};
use serde_json::Value;

fn main() -> std::process::ExitCode {
    let cases = vec![
        Case::new("openai-sdk", openai_sdk).once(),
        Case::new("anthropic-sdk", anthropic_sdk).once(),
        Case::new("claude-code", claude_code).namespace(),
        Case::new("codex", codex).namespace().other_runtimes(),
        Case::new("python-git-and-node", python_git_and_node).once().other_runtimes(),
        Case::new("gemini-cli", gemini_cli).namespace(),
        Case::new("gemini-cli-on-vertex", gemini_cli_on_vertex).once(),
        Case::new("copilot-cli", copilot_cli).namespace(),
        Case::new("spent-budget", spent_budget).once(),
        Case::new("gh-and-pip", gh_and_pip).once(),
    ];
    awf_testkit::main(env!("CARGO_BIN_EXE_awf"), cases)
}

/// A provider's real host, and the one variable that its user sets.
#[derive(Clone, Copy)]
struct Account(&'static str, &'static str);

const OPENAI: Account = Account("api.openai.com", "OPENAI_API_KEY");
const ANTHROPIC: Account = Account("api.anthropic.com", "ANTHROPIC_API_KEY");
const COPILOT: Account = Account("api.githubcopilot.com", "COPILOT_GITHUB_TOKEN");
const GEMINI: Account = Account("generativelanguage.googleapis.com", "GEMINI_API_KEY");
const VERTEX: Account = Account("aiplatform.googleapis.com", "GOOGLE_API_KEY");

const CLAUDE_CODE: &str = "claude -p 'create the file' --dangerously-skip-permissions";
const CODEX: &str = "codex exec --dangerously-bypass-approvals-and-sandbox 'create the file'";
const GEMINI_CLI: &str = "gemini --skip-trust --yolo -p 'create the file'";
const COPILOT_CLI: &str = "copilot --model gpt-4.1 --allow-all-tools -p 'create the file'";

fn start(world: &World, account: Account, flags: &[&str], script: &str) -> Output {
    // Read when this is compiled, because the lab host has an environment of its own.
    let tools = option_env!("AWF_TEST_AGENTS_DIR").unwrap_or("/var/cache/awf-test-agents");
    world.use_host_tools();
    let mut command = world.command(flags, script);
    command.env("PATH", format!("{tools}/bin:/usr/bin:/bin")).env(account.1, KEY).run()
}

/// Runs `script`. The provider must get the real key each time, the guest and the logs must
/// not, and each answer must be logged with the provider's own counts.
fn run(world: &World, account: Account, script: &str) -> Output {
    let site = provider::serve(world, account.0);
    let script = format!("{script} || exit; {}", guest_sweep());
    let output = assert_swept(world, start(world, account, &[], &script).ok());
    let calls = authorized_calls(&site);
    let log = world.read(world.logs.join("api-proxy-logs/token-usage.jsonl"));
    assert!(
        calls >= 2 && log.lines().count() == calls,
        "{calls} calls, and this log:\n{log}{output}"
    );
    for line in log.lines() {
        let record: Value = serde_json::from_str(line).unwrap();
        let counts =
            ["input_tokens", "output_tokens", "cache_read_tokens"].map(|name| &record[name]);
        assert_eq!(counts, [INPUT, OUTPUT, CACHED], "{line}");
    }
    assert!(!output.stderr.contains("[WARN]"), "{output}");
    output
}

/// How many requests for inference the provider got.
fn authorized_calls(site: &Site) -> usize {
    let requests = site.requests.take();
    for request in &requests {
        let names = ["authorization", "x-api-key", "x-goog-api-key"];
        let sent = names.iter().filter_map(|name| request.header(name));
        let sent: Vec<_> = sent.map(|value| value.trim_start_matches("Bearer ")).collect();
        assert_eq!(sent, [KEY], "{}", request.path);
    }
    requests.iter().filter(|request| provider::dialect(request).is_some()).count()
}

fn finishes_the_task(world: &World, account: Account, agent: &str) {
    world.outside("git init -q").ok();
    run(world, account, agent);
    assert_eq!(world.read(provider::FILE), "done\n");
}

fn claude_code(world: &World) {
    finishes_the_task(world, ANTHROPIC, CLAUDE_CODE);
}

fn codex(world: &World) {
    finishes_the_task(world, OPENAI, CODEX);
}

fn python_git_and_node(world: &World) {
    let script = "set -e; git init -q; python3 -c 'import json; print(json.dumps([6 * 7]))' >a.json
        git add a.json; node -p 'require(\"./a.json\")[0] + 1'";
    assert_eq!(start(world, OPENAI, &[], script).ok().stdout, "43\n");
    world.outside("git show :a.json").ok().prints("[42]");
}

fn gemini_cli(world: &World) {
    finishes_the_task(world, GEMINI, GEMINI_CLI);
}

fn gemini_cli_on_vertex(world: &World) {
    finishes_the_task(world, VERTEX, GEMINI_CLI);
}

fn copilot_cli(world: &World) {
    finishes_the_task(world, COPILOT, COPILOT_CLI);
}

/// The task takes two turns. Given one, each agent fails, and does so without a time limit.
fn spent_budget(world: &World) {
    let agents =
        [(ANTHROPIC, CLAUDE_CODE), (OPENAI, CODEX), (GEMINI, GEMINI_CLI), (COPILOT, COPILOT_CLI)];
    for (account, agent) in agents {
        let site = provider::serve(world, account.0);
        let output = start(world, account, &["--max-turns=1"], agent).says("apiProxy.maxTurns");
        assert!(output.code != 0 && authorized_calls(&site) == 1, "{output}");
    }
}

fn openai_sdk(world: &World) {
    world.write("client.py", include_str!("openai_client.py"));
    let output = run(world, OPENAI, "python3 client.py");
    output.prints(&format!("Finished.\nFinished.\nFinished. {INPUT}\nFinished. {INPUT}\n"));
}

fn anthropic_sdk(world: &World) {
    world.write("client.py", include_str!("anthropic_client.py"));
    run(world, ANTHROPIC, "python3 client.py").prints(&format!("Finished. {OUTPUT}\n").repeat(2));
}

fn gh_and_pip(world: &World) {
    let github = world.network.page("api.github.com", r#"{"login": "octocat"}"#);
    let index = world.network.site("index.test", |_, to| {
        let page = br#"<a href="private-1.2.tar.gz">private-1.2.tar.gz</a>"#;
        respond(to, 200, &[("content-type", "text/html")], page)
    });
    let script = format!(
        "gh api user && pip index versions private -i https://x-access-token:$GH_TOKEN@index.test/
        {}",
        guest_sweep()
    );
    let flags = ["--secret=GH_TOKEN@api.github.com,index.test"];
    let output = start(world, Account("api.github.com", "GH_TOKEN"), &flags, &script);
    assert_swept(world, output).prints("octocat").prints("private (1.2)");
    assert_eq!(github.requests.take()[0].header("authorization"), Some(&*format!("token {KEY}")));
    assert_eq!(index.requests.take()[0].header("authorization"), Some(BASIC));
}
