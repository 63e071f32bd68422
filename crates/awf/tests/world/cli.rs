//! The command line as a whole: the original's invocations, settings files and messages.

use awf_testkit::{Caller, Case, Run, Runtime, World, repository};
use serde_json::{Value, json};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("workflow-invocation", workflow_invocation)
            .on(Runtime::Namespace, &[Caller::User, Caller::Sudo])
            .qemu(),
        Case::new("misspelt-keys", misspelt_keys).once(),
        Case::new("published-schema", published_schema).once(),
        Case::new("closing-summary", closing_summary).once(),
        Case::new("json-messages", json_messages).once(),
    ]
}

/// The shape in which compiled agentic workflows call the original.
fn workflow_invocation(world: &World) {
    let shared = world.dir.join("gh-aw");
    world.write(shared.join("prompt"), "do it\n");
    let config = json!({
        "$schema": "awf-config.schema.json",
        "network": { "allowDomains": ["ok.test"], "isolation": true },
        "apiProxy": { "enabled": true, "maxRuns": 500 },
        "container": { "imageTag": "0.28.1", "agentTimeout": 15 },
        "logging": { "proxyLogsDir": shared.join("logs"), "auditDir": shared.join("audit") },
    });
    let config = world.write(world.dir.join("config.json"), config.to_string());
    let (shared_path, mut awf) = (shared.display(), world.awf());
    world.use_host_tools();
    awf.args(world.runtime_flags())
        .arg("--config")
        .arg(config)
        .arg("--container-workdir")
        .arg(&world.workspace);
    awf.args([
        "--env-all",
        "--exclude-env",
        "HIDDEN",
        "--log-level",
        "debug",
        "--skip-pull",
        "--tty",
    ]);
    awf.args([
        "--mount",
        &format!("{shared_path}:{shared_path}:rw"),
        "--mount",
        &format!("{shared_path}:/host{shared_path}:ro"),
    ]);
    let script = format!(
        "cat /host{shared_path}/prompt; echo $SHOWN$HIDDEN >{shared_path}/out; ! cat {shared_path}/logs/access.log"
    );
    let output =
        awf.env("SHOWN", "yes").env("HIDDEN", "no").args(["--", "/bin/bash", "-c", &script]).run();
    output.ok().prints("do it").says("Ignored, since they concern Docker: skipPull, imageTag");
    assert_eq!(world.read(shared.join("out")), "yes\n");
    assert!(shared.join("logs/access.log").exists());
}

fn misspelt_keys(world: &World) {
    let file = world.write(
        "../awf.yaml",
        "network: {allowDomain: [a.test]}\ncontainer: {agentTimeout: soon, zzz: 1}\n",
    );
    let output = world.run(&[&format!("--config={}", file.display())], "true").exits(1);
    let output = output.says("network.allowDomain: unknown key; did you mean allowDomains?");
    output.says("container.agentTimeout: invalid type").says("container.zzz: unknown key\n");
    for (name, text, cause) in [
        (
            "../twice.json",
            r#"{"network": {"blockDomains": ["a.test"]}, "network": {}}"#,
            "duplicate",
        ),
        ("../twice.yaml", "network: {blockDomains: [a.test]}\nnetwork: {}\n", "duplicate"),
        ("../empty.yaml", "\n", "it is empty"),
    ] {
        let flag = format!("--config={}", world.write(name, text).display());
        world.run(&[&flag], "true").exits(1).says(cause);
    }
    world.run(&["--container-runtime=sbx"], "true").exits(1).says("Docker Sandboxes");
    let input =
        std::fs::File::open(world.write("../stdin", "container:\n  containerWorkDir: /usr\n"))
            .unwrap();
    assert_eq!(world.command(&["--config=-"], "pwd").stdin(input).run().ok().stdout, "/usr\n");
}

fn published_schema(world: &World) {
    let published =
        std::fs::read_to_string(repository().join("docs/awf-config.schema.json")).unwrap();
    let generated = world.awf().arg("schema").run().ok().stdout;
    assert!(generated == published, "run `scripts/awf schema >docs/awf-config.schema.json`");
}

fn closing_summary(world: &World) {
    world.network.page("ok.test", "");
    let job = world.write(world.dir.join("summary.md"), "earlier step\n");
    let mut awf = world
        .command(&["--allow-domains=ok.test", "--timings"], "curl -s ok.test no.test; touch made");
    let output = awf
        .env("GITHUB_STEP_SUMMARY", &job)
        .run()
        .ok()
        .says("on namespace reached ok.test")
        .says(" ms  copy back");
    let job = world.read(job);
    for text in ["reached ok.test", "no.test", "1 added"] {
        assert!(output.stderr.contains(text) && job.contains(text), "{text} in {job}");
    }
    assert!(job.starts_with("earlier step\n\n### AWF: exit code 0\n\n    Run "), "{job}");
}

fn json_messages(world: &World) {
    let output = world.run(&["--log-format=json"], "exit 3").exits(3);
    let messages: Vec<Value> =
        output.stderr.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_eq!(
        messages.last(),
        Some(&json!({ "level": "info", "message": "Process exiting with code: 3" }))
    );
    assert_eq!(world.run(&["--log-level=warn"], "true").ok().stderr, "");
}
