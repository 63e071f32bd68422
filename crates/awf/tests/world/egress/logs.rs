//! `awf logs`, on the logs of real runs.

use awf_testkit::{Case, Run, World};
use serde_json::{Value, json};
use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("egress-logs-reports", reports).namespace(),
        Case::new("egress-logs-follow", follow).once(),
    ]
}

fn reports(world: &World) {
    let logs = |words: &str| world.awf().arg("logs").args(words.split_whitespace()).run();
    let parsed = |words: &str| serde_json::from_str::<Value>(&logs(words).ok().stdout).unwrap();
    logs("stats --source=missing").exits(1).says("No logs in");
    world.network.page("ok.test", "welcome");
    world.network.page("no.test", "hidden");
    let script =
        "for host in ok.test no.test no.test bad.ok.test; do curl -sA agent https://$host/; done";
    let flags = ["--allow-domains=ok.test", "--block-domains=bad.ok.test"];
    world.run(&flags, script).says("no.test (2 times): it is not on the allowlist");

    logs("").ok().prints("] CONNECT ok.test → 200 (ALLOWED) [agent]\n");
    logs("--format=raw").ok().prints(&world.read(world.logs.join("access.log")));
    logs("--format=json").ok().prints(r#""domain":"no.test","isAllowed":false,"isHttps":true}"#);
    logs("--list").ok().prints(&world.logs.to_string_lossy());
    logs("summary").ok().prints("▼ 4 requests | 1 allowed | 3 blocked | 3 unique domains");
    logs("audit").ok().prints("it matches the block rule bad.ok.test");
    let counts = json!({"allowed": 0, "denied": 2, "total": 2});
    assert_eq!(parsed("stats --format=json")["byDomain"]["no.test"], counts);
    let denied = parsed("audit --format=json --decision=denied --domain=OK.test");
    assert_eq!(denied.as_array().unwrap().len(), 1);
    assert_eq!(denied[0]["matchedRule"], "deny-blocked-plain");

    // The suggestion works, and the next run's logs are found in its record.
    let suggested = logs("suggest").ok().stdout;
    assert_eq!(suggested, "--allow-domains no.test\n");
    let mut again = world.awf();
    again.args(suggested.split_whitespace()).args(["--", "curl -fsS https://no.test/"]);
    again.run().ok().prints("hidden");
    assert_eq!(parsed("stats --format=json")["totalRequests"], 1);
}

fn follow(world: &World) {
    let script = "echo ready; while read -r host; do curl -s http://$host/; done";
    let mut run = world.command(&[], script).start();
    let mut command = world.awf();
    command.args(["logs", "--follow", "--source=running"]).stdout(Stdio::piped());
    let mut follower = command.spawn().unwrap();
    let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
    for host in ["one.test", "two.test"] {
        writeln!(run.child.stdin.as_ref().unwrap(), "{host}").unwrap();
        assert!(lines.next().unwrap().unwrap().contains(&format!("GET {host} → 403 (DENIED)")));
    }
    follower.kill().unwrap();
    follower.wait().unwrap();
    assert!(run.line().contains("AWF denied one.test"));
    run.finish().ok();
}
