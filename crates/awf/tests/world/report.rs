//! `awf report`, the man pages and the completions.

use awf_testkit::mock::respond;
use awf_testkit::{Case, Run, World};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("report-tells-the-run", tells_the_run).namespace(),
        Case::new("report-keeps-hostile-text-as-text", hostile_text).once(),
        Case::new("report-separates-runs-in-one-log", separates_runs).once(),
        Case::new("report-bounds-its-size", bounds_its_size).once(),
        Case::new("report-without-a-whole-record", without_a_whole_record).once(),
        Case::new("manual-pages-and-completions", manual).once(),
    ]
}

fn report(world: &World, arguments: &[&str]) -> String {
    world.awf().arg("report").args(arguments).run().ok().stdout
}

/// What a reader sees: the page's body, with one space for each run of tags and white space.
fn words(page: &str) -> String {
    let body = page.split_once("<body>").unwrap().1;
    let texts = body.split('<').map(|part| part.split_once('>').map_or(part, |(_, text)| text));
    let text = texts.flat_map(str::split_whitespace).collect::<Vec<_>>().join(" ");
    text.replace("&lt;", "<").replace("&gt;", ">").replace("&quot;", "\"").replace("&amp;", "&")
}

#[track_caller]
fn assert_reads(page: &str, phrases: &[&str]) {
    let words = words(page);
    for phrase in phrases {
        assert!(words.contains(phrase), "wanted {phrase:?} in {words:.9000}");
    }
}

fn tells_the_run(world: &World) {
    const KEY: &str = "sk-real-key-0123456789";
    let _site = world.network.page("example.com", "Example Domain");
    let _provider = world.network.site("api.openai.com", |_, to| {
        respond(to, 200, &[], br#"{"usage": {"input_tokens": 1500, "output_tokens": 20}}"#)
    });
    world.write("notes.txt", "-- kept\n-- old\n");
    world.outside("git init -q").ok();
    let script = r#"for _ in 1 2; do curl -fsS -d '{"model":"gpt-5"}' $OPENAI_BASE_URL/responses; done
        curl -fsS https://example.com; curl -s https://denied.example
        sed -i 's/-- old/++ new/' notes.txt; echo planted >.git/hooks/pre-commit; exit 3"#;
    let mut command = world.command(&["--allow-domains=example.com"], script);
    command.env("OPENAI_API_KEY", KEY).run().exits(3);

    let page = report(world, &[]);
    assert_reads(
        &page,
        &[
            "Exit code 3 Hosts allowed 2 Hosts denied 1 Tokens in and out 3,040",
            "Paths changed 2 Held back 1",
            "denied.example 0 1 deny-default api.openai.com 2 0 example.com 1 0",
            "gpt-5 2 3,000 40 0 0 0",
            "Changes withheld .git/hooks/pre-commit file added +1",
            "+planted",
            "applied notes.txt file modified +1 −1 @@ -1,2 +1,2 @@ -- kept --- old +++ new",
        ],
    );
    for kind in ["model", "allowed", "denied"] {
        assert!(page.contains(&format!("<rect class=\"{kind}\"")), "no {kind} mark");
    }
    assert!(!page.contains(KEY));
    report(world, &["--output", "page.html"]);
    assert_eq!(world.read("page.html"), page);
    assert_eq!(world.admin(&format!("find workspace ! -uid {}", world.uid)), "");
}

fn hostile_text(world: &World) {
    let script = r#"curl -s -g --path-as-is 'http://denied.example/<x-url>'
        curl -s --request-target 'http://<x-host>/' http://denied.example
        printf '</pre><x-content a="b">&amp;\342\200\256\033[2J\n' >$'"><x-path>\n\377' # <x-command>"#;
    world.run(&[], script).ok();
    // The gateway and the API proxy refuse such names, but a log may come from anywhere.
    world
        .outside(
            r#"cd ../logs
        sed -n '1{s|denied.example|\\"><x-logged>|g;s|deny-default|<x-rule>|;p}' audit.jsonl >line
        cat line >>audit.jsonl
        printf '{%s,"model":"<x-model>","input_tokens":1,"output_tokens":1,"cache_read_tokens":0,
        "cache_write_tokens":0,"reasoning_tokens":0}' "$(grep -o '"timestamp":"[^"]*"' line)" |
            tr -d '\n' >>api-proxy-logs/token-usage.jsonl"#,
        )
        .ok();
    let page = report(world, &[]);
    assert_reads(
        &page,
        &[
            "# <x-command>",
            "GET http://denied.example/<x-url>",
            "\"><x-logged> 0 1 <x-rule>",
            "<x-model> 1 1 1",
            r#""><x-path>\n\xff file added"#,
            r#"+</pre><x-content a="b">&amp;\u{202e}\u{1b}[2J"#,
        ],
    );
    for raw in ["<x-", "\u{202e}", "\u{1b}", "<script", " src=", " href="] {
        assert!(!page.contains(raw), "{raw:?} is in {page}");
    }
    assert!(page.contains("content=\"default-src 'none';"));
}

fn separates_runs(world: &World) {
    world.run(&[], "curl -s http://first.example").ok();
    let first = world.records()[0].file_name().unwrap().display().to_string();
    world.run(&[], "curl -s http://second.example").ok();
    assert!(world.read(world.logs.join("audit.jsonl")).contains("first.example"));
    for (arguments, own, other) in
        [(&[&first[..6]][..], "first", "second"), (&[], "second", "first")]
    {
        let page = report(world, arguments);
        assert_reads(&page, &[&format!("{own}.example 0 1"), "Requests: 1 "]);
        assert!(!page.contains(&format!("{other}.example")));
    }
}

fn bounds_its_size(world: &World) {
    let script = "curl -s 'http://host[1-1100].example' >/dev/null; seq 2500 >a-long
        printf %0100000d 0 >a-wide; printf '\\0' >a-binary; seq -f z%g 2100 | xargs touch";
    world.run(&["--copy-back=review"], script).ok();
    let page = report(world, &[]);
    assert_reads(
        &page,
        &[
            "Hosts denied 1,100",
            "1,070 more lanes",
            "600 more hosts",
            "100 more requests",
            "pending a-long file added +2,500",
            "501 more lines",
            "(98001 more bytes)",
            "Binary files",
            "103 more paths",
        ],
    );
}

fn without_a_whole_record(world: &World) {
    world.awf().arg("report").run().exits(1).says("this workspace has had no run");
    world.awf().args(["report", "nonesuch"]).run().exits(1).says("nonesuch");

    let live = world.command(&[], "echo ready; cat").start();
    assert_reads(&report(world, &[]), &["The run is still going", "Paths changed unknown"]);
    live.finish().ok();

    world.outside("echo torn >>../logs/audit.jsonl").ok();
    assert_reads(&report(world, &[]), &["could not be read: 1", "holds no changes"]);
    world.outside("rm -r ../logs").ok();
    assert_reads(&report(world, &[]), &["logs are missing", "Hosts denied unknown"]);
    world.awf().args(["report", "-o", "no/such"]).run().exits(1).says("cannot write no/such");
}

fn manual(world: &World) {
    world.awf().args(["manual", "man"]).run().ok();
    let page = world.read("man/awf.1");
    assert!(page.contains(r"\-\-allow\-domains") && !page.contains("difc"));
    assert!(page.contains("Turn off the config file"), "a flag that -h omits has its help");
    assert!(world.read("man/awf-report.1").contains(r"\-\-output"));

    world.write("script", world.awf().args(["completions", "bash"]).run().ok().stdout);
    let complete = |line: &str| {
        let script = format!(
            r#"set +e; . ./script; COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _awf awf "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}""#
        );
        world.outside(&script).ok().stdout
    };
    assert_eq!(complete("awf repo"), "report\n");
    assert_eq!(complete("awf --difc"), "\n");
    assert_eq!(complete("awf --container-runtime fire"), "firecracker\n");
}
