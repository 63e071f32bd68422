//! What a run writes, and reading it back.

use std::fs;

use awf_gateway::logs::{Audit, Entry, Filter, Format, Source, Stats, Suggestions};
use awf_gateway::{Config, Gateway};
use awf_policy::{Spec, parse_csv};
use serde_json::{Value, json};

use crate::rig::*;

#[test]
fn a_run_is_logged_and_explained() {
    sealed(|| {
        let rig =
            Rig::start(Spec { block: parse_csv("bad.ok.test").unwrap(), ..allowing("ok.test") });
        let server = Server::at("192.0.2.1:80");
        drop(rig.send(""));
        let mut reflect = connect("172.30.0.30:10000");
        reflect.put("GET /reflect HTTP/1.1\r\nHost: api-proxy\r\n\r\n");
        assert_eq!(reflect.status(), 200);
        let mut client = rig
            .send("GET http://ok.test/\"\\é?secret HTTP/1.1\r\nUser-Agent: a\"\t\u{9b}b\r\n\r\n");
        server.answer();
        assert_eq!(client.status(), 204);
        for url in
            ["http://no.test/", "https://no.test/", "http://bad.ok.test/", "http://ok.test:22/"]
        {
            assert_eq!(rig.get(url).status(), 403);
        }
        let _still_open = rig.tunnel("ok.test:80");
        let record = rig.finish();

        let access = fs::read_to_string(record.logs.path().join("access.log")).unwrap();
        let tails: Vec<&str> =
            access.lines().map(|line| line.splitn(3, ' ').last().unwrap()).collect();
        assert_eq!(tails.len(), 6);
        let first = "ok.test 192.0.2.1:80 1.1 GET 204 TCP_MISS:HIER_DIRECT \
                     http://ok.test/%22%5C%C3%A9? \"a%22%09%C2%9Bb\"";
        assert_eq!(tails[0], first);
        assert_eq!(tails[1], "no.test -:- 1.1 GET 403 TCP_DENIED:HIER_NONE http://no.test/ \"-\"");
        assert_eq!(
            tails[5],
            "ok.test:80 192.0.2.1:80 1.1 CONNECT 200 TCP_TUNNEL:HIER_DIRECT ok.test:80 \"-\""
        );

        let flags = "--allow-domains no.test,ok.test:22";
        assert!(record.summary.report().last().unwrap().ends_with(flags));
        assert_eq!(record.summary.denied[0].count, 2);

        // The manifest alone leads to the rules that the gateway recorded.
        let source = Source::at(&record.logs.path().join("access.log")).unwrap();
        let manifest = source.manifest(None).unwrap().unwrap();
        let audit = Audit::collect(&source, &manifest, &Filter::default()).unwrap();
        let audit: Vec<Value> = serde_json::from_str(&audit.render(Format::Json)).unwrap();
        assert_eq!(audit.iter().map(|r| &r["matchedRule"]).collect::<Vec<_>>(), record.rules());
        let suggestions = Suggestions::collect(&source, Some(&manifest)).unwrap();
        assert_eq!(suggestions.render(Format::Pretty).trim_end(), flags);
    });
}

#[test]
fn with_dlp_a_token_is_redacted_whatever_the_verdict() {
    sealed(|| {
        let token = format!("ghp_{}", "a1".repeat(18));
        let requests = [
            format!("GET http://no.test/{token} HTTP/1.1"),
            format!("GET http://{token}.no.test/ HTTP/1.1"),
            format!("CONNECT {token}.no.test:443 HTTP/1.1"),
            format!("CONNECT {token}.no.test HTTP/1.1"),
            format!("GET http://ok.test/ HTTP/1.1\r\nHost: {token}.test"),
            format!("GET http://no.test/plain HTTP/1.1\r\nUser-Agent: {token}"),
        ];
        for dlp in [false, true] {
            let rig = Rig::start(Spec { dlp, ..allowing("ok.test") });
            for request in &requests {
                assert!(rig.send(format!("{request}\r\n\r\n")).status() >= 400);
            }
            let record = rig.finish();
            let read = |name| fs::read_to_string(record.logs.path().join(name)).unwrap();
            assert!(read("access.log").contains("http://no.test/plain"));
            for text in [read("access.log"), read("audit.jsonl"), record.summary.report().concat()]
            {
                assert_eq!(text.contains(&token), !dlp, "{text}");
            }
        }
    });
}

#[test]
fn a_link_in_place_of_a_log_is_refused() {
    for name in ["access.log", "audit.jsonl", "policy-manifest.json"] {
        let directory = tempfile::tempdir().unwrap();
        let precious = directory.path().join("precious");
        fs::write(&precious, "kept").unwrap();
        let open =
            || Gateway::open(Config { logs_dir: directory.path().into(), ..Config::default() });
        std::os::unix::fs::symlink(&precious, directory.path().join(name)).unwrap();
        assert!(open().is_err());
        fs::remove_file(directory.path().join(name)).unwrap();
        assert!(open().is_ok());
        assert_eq!(fs::read_to_string(precious).unwrap(), "kept");
    }
}

#[test]
fn older_and_damaged_logs_are_read() {
    let directory = tempfile::tempdir().unwrap();
    let line = |host: &str, decision: &str, time: f64| {
        let record = json!({"ts": time, "client": "172.30.0.20", "host": host, "dest": "-:-",
            "method": "CONNECT", "status": 403, "decision": decision, "url": host});
        format!("{record}\r\n")
    };
    let lines = [
        "\u{feff}".into(),
        line("a.test:443", "TCP_TUNNEL", 20.5),
        line("<b>|\x1b[2J:443", "TCP_DENIED", 10.0),
        line("172.30.0.30:443", "TCP_DENIED", 30.0),
        line("error:transaction-end-before-headers", "NONE_NONE", 40.0),
        "\r\n{\"cut".into(),
    ];
    fs::write(directory.path().join("audit.jsonl"), lines.concat()).unwrap();
    let source = Source::at(directory.path()).unwrap();
    let stats = Stats::collect(&source, None).unwrap();
    assert_eq!((stats.allowed_requests, stats.denied_requests, stats.unreadable), (1, 1, 1));
    let page = stats.render(Format::Markdown);
    assert!(page.contains("▼ 2 requests | 1 allowed | 1 blocked | 2 unique domains"), "{page}");
    assert!(page.contains("| \\<b\\>\\|\u{fffd}\\[2J | 0 | 1 |"), "{page}");
    let json: Value = serde_json::from_str(&stats.render(Format::Json)).unwrap();
    assert_eq!(json["timeRange"], json!({"start": 10.0, "end": 20.5}));

    let line = "86400.007 172.30.0.20:1 a.test:22 -:- 1.1 CONNECT 403 TCP_DENIED:HIER_NONE a.test:22 \"x y\"";
    let pretty = "[1970-01-02 00:00:00.007] CONNECT a.test:22 → 403 (DENIED) [x y]";
    assert_eq!(Entry::parse(line).unwrap().to_string(), pretty);
    assert_eq!(Entry::parse(&[line, line].join("\r")), None);
}
