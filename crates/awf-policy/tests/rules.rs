//! Rules and names as people write them, and the verdicts that follow.

use awf_policy::Scheme::{Http, Https};
use awf_policy::*;

fn target(text: &str) -> Target {
    Target::parse(text, Some(443)).unwrap()
}

fn policy(allow: &[&str], block: &[&str]) -> Policy {
    Policy::from_rules(allow, block).unwrap()
}

/// The rule that decides on a tunnel to `text`.
fn decider(policy: &Policy, text: &str) -> String {
    match policy.check(&target(text), Https) {
        Ok(grant) => grant.rule_id,
        Err(denial) => denial.rule_id().into(),
    }
}

#[track_caller]
fn assert_verdicts(policy: &Policy, allowed: &[&str], denied: &[&str]) {
    for text in allowed {
        assert!(decider(policy, text).starts_with("allow"), "{text} should be allowed");
    }
    for text in denied {
        assert!(decider(policy, text).starts_with("deny"), "{text} should be denied");
    }
}

#[test]
fn every_spelling_has_one_canonical_form() {
    let spellings = [
        ("OK.Test.", "ok.test"),
        ("bücher.test", "xn--bcher-kva.test"),
        ("ＯＫ。test", "ok.test"),
        ("2130706433", "127.0.0.1"),
        ("0x7f.1", "127.0.0.1"),
        ("0177.0.0.01.", "127.0.0.1"),
        ("0XA9FEA9FE", "169.254.169.254"),
        ("[::FFFF:7f00:1]", "127.0.0.1"),
        ("[2001:0db8:0::1]", "[2001:db8::1]"),
    ];
    for (text, canonical) in spellings {
        assert_eq!(text.parse::<Host>().unwrap().to_string(), canonical);
    }
    let long = "a".repeat(64);
    let invalid = ["", ".", "a..b", "ok.test..", "a b", "a\0.ok.test", "a%2eok.test", "u@ok.test"];
    let more =
        ["*.test", "1.2.3.4.5", "256.1.1.1", "ok.1", "08", "[fe80::1%eth0]", "[ok.test]", &long];
    for text in invalid.into_iter().chain(more) {
        assert!(text.parse::<Host>().is_err(), "{text:?}");
    }
    for text in ["ok.test", "ok.test:", "ok.test:0", "ok.test:+80", "ok.test:65536"] {
        assert!(Target::parse(text, None).is_err(), "{text:?}");
    }
}

#[test]
fn a_domain_covers_itself_and_its_subdomains() {
    for rule in ["ok.test", ".ok.test", "OK.TEST.", "ok.test/"] {
        let allowed = ["ok.test", "ok.test:80", "a.b.OK.test."];
        let denied = ["notok.test", "ok.test.no.test", "test", "ok.test:8443"];
        assert_verdicts(&policy(&[rule], &[]), &allowed, &denied);
    }
    assert_verdicts(&Policy::default(), &[], &["ok.test"]);
}

#[test]
fn a_wildcard_is_anchored_and_spans_dots() {
    let policy = policy(&["*.ok.test", "api-*.other.test", "192.*.0.x.test", "10.*"], &[]);
    let allowed = ["a.ok.test", "a.b.ok.test", "api-.other.test", "api-a.b.other.test"];
    let denied = ["ok.test", "aok.test", "a.ok.test.no", "x.api-a.other.test", "10.0.0.1"];
    assert_verdicts(&policy, &allowed, &denied);
}

#[test]
fn a_scheme_limits_how_a_host_is_asked_for() {
    let policy = policy(&["https://tls.test", "HTTP://plain.test/"], &[]);
    assert!(policy.check(&target("tls.test"), Https).is_ok());
    assert!(policy.check(&target("plain.test:80"), Http).is_ok());
    assert_eq!(policy.check(&target("tls.test:80"), Http), Err(Denial::Scheme(Https)));
    assert_eq!(policy.check(&target("plain.test"), Https), Err(Denial::Scheme(Http)));
}

#[test]
fn a_port_opens_on_its_host_alone() {
    let policy = policy(&["git.test:22", "ok.test", ".wide.test:2222", "*.w.test:9"], &[]);
    let allowed = ["git.test:22", "wide.test:2222", "a.wide.test:2222", "a.w.test:9"];
    assert_verdicts(&policy, &allowed, &["git.test:23", "git.test", "a.git.test:22", "ok.test:22"]);
}

#[test]
fn a_block_beats_every_allow() {
    let allow = ["ok.test", "bad.ok.test:22", "192.0.2.1"];
    let policy =
        policy(&allow, &["http://bad.ok.test", "*-dev.ok.test", "192.0.2.1", "ok.test:80"]);
    let denied = ["bad.ok.test", "a.bad.ok.test", "bad.ok.test:22", "a_b-dev.ok.test", "192.0.2.1"];
    assert_verdicts(&policy, &["ok.test", "good.ok.test"], &denied);
    assert_eq!(decider(&policy, "a.ok.test:80"), "deny-blocked-plain");
    assert!(policy.check_address([192, 0, 2, 1].into(), 443, true).is_err());
    assert!(policy.check_address([192, 0, 2, 2].into(), 443, true).is_ok());
}

#[test]
fn only_listed_addresses_are_allowed() {
    let policy = policy(&["192.0.2.1", "[2001:db8::1]", "2.1.test", "169.254.169.254"], &[]);
    assert_eq!(decider(&policy, "0xc0000201"), "allow-ip-192-0-2-1");
    assert_eq!(decider(&policy, "192.0.2.1:22"), "deny-unsafe-ports");
    assert_eq!(decider(&policy, "192.0.2.2"), "deny-raw-ipv4");
    assert_eq!(decider(&policy, "[2001:db8::2]"), "deny-raw-ipv6");
    assert_verdicts(&policy, &["[2001:db8:0::1]"], &["169.254.169.254:80"]);
}

#[test]
fn bad_rules_are_errors_that_stay_on_one_line() {
    let rules = [
        "",
        ".",
        "..",
        "a..test",
        "*",
        "*.*",
        "*.*.test",
        "**",
        "a test",
        "a\n.test",
        "ok.test\n",
        "a\0",
        "a'b",
        "a\"b",
        "a`b",
        "a;b",
        "a#b",
        "a\\b",
        "ftp://ok.test",
        "ok.test/path",
        "10.0.0.0/8",
        "ok.test:http",
        "010.0.0.1",
        "https://",
        "..ok.test",
        "\x1b[2J",
    ];
    for rule in rules {
        let message = rule.parse::<Rule>().expect_err(rule).to_string();
        assert!(!message.contains(char::is_control), "{message:?}");
    }
}

#[test]
fn internal_addresses_are_refused_in_every_form() {
    let ranges = vec!["0.0.0.0/0".parse().unwrap(), "::/0".parse().unwrap()];
    let lenient = Policy::new(Spec { private_ranges: ranges, ..Spec::default() }).unwrap();
    let never = [
        "127.0.0.1",
        "127.9.9.9",
        "0.0.0.0",
        "::",
        "::1",
        "::ffff:127.0.0.1",
        "::127.0.0.1",
        "169.254.169.254",
        "::ffff:169.254.169.254",
        "64:ff9b::a9fe:a9fe",
        "2002:a9fe:a9fe::1",
        "100.100.100.200",
        "168.63.129.16",
        "192.0.0.192",
        "fd00:ec2::254",
        "fd20:ce::254",
        "fe80::1",
        "224.0.0.1",
        "ff02::1",
        "255.255.255.255",
    ];
    for address in never {
        assert!(lenient.check_address(address.parse().unwrap(), 443, true).is_err(), "{address}");
    }
    for address in ["10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.2", "fd12::1"] {
        let address = address.parse().unwrap();
        assert!(Policy::default().check_address(address, 443, false).is_err(), "{address}");
        assert!(Policy::default().check_address(address, 443, true).is_ok(), "{address}");
        assert!(lenient.check_address(address, 443, false).is_ok(), "{address}");
    }
    for address in ["192.0.2.1", "203.0.113.9", "2001:db8::1", "64:ff9b::c000:201"] {
        assert!(Policy::default().check_address(address.parse().unwrap(), 443, false).is_ok());
    }
}

#[test]
fn only_a_name_that_is_spelt_out_is_exact() {
    let policy = policy(&["ok.test", "db.ok.test", "*.w.test"], &[]);
    let is_exact = |name| {
        let route = policy.check(&target(name), Https).unwrap().route;
        matches!(route, Route::Remote { exact: true, .. })
    };
    let names = ["ok.test", "db.ok.test", "a.ok.test", "a.w.test"];
    assert_eq!(names.map(is_exact), [true, true, false, false]);
}

#[test]
fn the_host_is_open_on_granted_ports_only() {
    let ports = |text: &str| text.parse::<Ports>().unwrap();
    let spec = Spec {
        allow: parse_csv("ok.test").unwrap(),
        host_access: true,
        host_ports: Some(ports("8080, 9000-9001")),
        host_service_ports: ports("5432"),
        ..Spec::default()
    };
    let granted = Policy::new(spec.clone()).unwrap();
    let allowed = ["host.docker.internal:9001", "localhost:5432", "0x7f.1:8080", "ok.test:8080"];
    let denied = ["host.docker.internal", "localhost:22", "127.0.0.2:8080", "ok.test:5432"];
    assert_verdicts(&granted, &allowed, &denied);
    assert!(granted.check_address([127, 0, 0, 1].into(), 8080, false).is_ok());
    assert!(granted.check_address([127, 0, 0, 1].into(), 443, true).is_err());

    let with = |change: fn(&mut Spec)| {
        let mut spec = spec.clone();
        change(&mut spec);
        Policy::new(spec)
    };
    let wide = with(|spec| spec.host_ports = "5000-6000".parse().ok());
    assert!(matches!(wide, Err(Error::DangerousPort(5432))));
    let alone = with(|spec| (spec.host_access, spec.host_service_ports) = Default::default());
    assert!(matches!(alone, Err(Error::HostPortsWithoutAccess)));
    let blocked = with(|spec| spec.block = parse_csv(HOST_NAME).unwrap()).unwrap();
    assert_verdicts(&blocked, &[], &["localhost:8080", "[::1]:8080"]);
    for text in ["0", "9-1", "80;443", "70000", "-1"] {
        assert!(text.parse::<Ports>().is_err(), "{text}");
    }

    let (host, any) = ("host.docker.internal:3000", "host.docker.internal:5173");
    assert_verdicts(&policy(&["http://localhost"], &[]), &[host, any], &["localhost:22"]);
    assert_verdicts(&policy(&["localhost:3000"], &[]), &[host], &[any]);
    assert_verdicts(&policy(&[HOST_NAME], &[]), &[], &[HOST_NAME]);
}

#[test]
fn a_peer_is_open_on_its_port_or_on_all() {
    let peers = parse_csv("mcp=172.17.0.2, db=127.0.0.1:5432").unwrap();
    let policy = Policy::new(Spec { peers, ..Spec::default() }).unwrap();
    assert_verdicts(&policy, &["MCP:22", "db:5432"], &["db:22", "a.mcp", "172.17.0.2"]);
    for text in ["mcp", "mcp=", "m p=192.0.2.1", "m=169.254.169.254", "api-proxy=192.0.2.1"] {
        assert!(text.parse::<Peer>().is_err(), "{text}");
    }
}

#[test]
fn a_rule_that_cannot_work_draws_a_warning() {
    let shadowed = policy(&["api.ok.test", "*.ok.test"], &["ok.test"]).warnings();
    assert_eq!(shadowed.len(), 2);
    assert!(shadowed[0].contains("rule api.ok.test") && shadowed[0].contains("rule ok.test"));
    assert_eq!(policy(&["a-*.ok.test", "127.0.0.1"], &["*.ok.test"]).warnings().len(), 2);
    assert!(policy(&["ok.test"], &["*.ok.test", "a.ok.test", "ok.test:80"]).warnings().is_empty());
}

#[test]
fn files_read_alike_however_they_were_saved() {
    let expected: Vec<Rule> = parse_csv("a.test,b.test,*.c.test").unwrap();
    let list = "# hosts\nA.test, b.test # two\n\n \t*.c.test,";
    let ruleset = "version: 1\nrules:\n- domain: A.test\n- {domain: b.test, subdomains: true}\n\n\
                   - domain: '*.c.test'\n";
    for (bom, newline) in [("", "\n"), ("\u{feff}", "\r\n"), ("", "\r")] {
        let saved = |text: &str| format!("{bom}{}", text.replace('\n', newline));
        assert_eq!(parse_list_file(&saved(list)).unwrap(), expected);
        assert_eq!(parse_ruleset(&saved(ruleset)).unwrap(), expected);
    }
    assert!(matches!(parse_list_file("a.test\nb c"), Err(Error::Line { line: 2, .. })));
    assert!(matches!(parse_ruleset("version: 2\nrules: []"), Err(Error::RulesetVersion(_))));
    let entry = |value| format!("version: '1'\nrules:\n- domain: a.test\n  subdomains: {value}");
    assert!(parse_ruleset(&entry("false")).is_ok() && parse_ruleset(&entry("")).is_err());
    assert!(parse_ruleset("version: 1\nrules: [{domain: a.test, subdomain: false}]").is_err());

    let allow = parse_ruleset("version: 1\nrules: [{domain: a.test, subdomains: false}]").unwrap();
    let policy = Policy::new(Spec { allow, ..Spec::default() }).unwrap();
    assert_verdicts(&policy, &["a.test"], &["www.a.test"]);
}

#[test]
fn a_whole_domain_is_allowed_only_if_nothing_in_it_is_blocked() {
    let all =
        |allow, block: &[&str]| policy(&[allow], block).allows_all_under(&target("ok.test").host);
    assert!(all("ok.test", &["no.test", "*.no.test"]) && all("test", &[]));
    assert!(!all("*.ok.test", &[]) && !all("http://ok.test", &[]) && !all("ok.test:443", &[]));
    for block in ["a.ok.test", "a*.ok.test", "a.*", "test"] {
        assert!(!all("ok.test", &[block]), "{block}");
    }
}

#[test]
fn the_index_agrees_with_trying_each_wildcard_in_turn() {
    fn matches(glob: &[u8], text: &[u8]) -> bool {
        match glob.split_first() {
            None => text.is_empty(),
            Some((b'*', rest)) => (0..=text.len()).any(|skip| matches(rest, &text[skip..])),
            Some((byte, rest)) => text.first() == Some(byte) && matches(rest, &text[1..]),
        }
    }
    let mut random = fastrand::Rng::with_seed(5);
    let mut word = |letters: &[u8]| -> String {
        (0..random.usize(1..7)).map(|_| char::from(*random.choice(letters).unwrap())).collect()
    };
    let mut outcomes = [0, 0];
    for _ in 0..300 {
        let globs = (0..8).map(|_| word(b"ab.*"));
        let globs: Vec<_> =
            globs.filter(|g| g.contains('*')).flat_map(|g| g.parse::<Rule>()).collect();
        let policy = Policy::new(Spec { allow: globs.clone(), ..Spec::default() }).unwrap();
        for host in (0..40).flat_map(|_| word(b"ab.").parse::<Host>()) {
            let expected =
                globs.iter().any(|g| matches(g.to_string().as_bytes(), host.as_str().as_bytes()));
            assert_eq!(policy.check_name(&host).is_ok(), expected, "{host} in {globs:?}");
            outcomes[usize::from(expected)] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 1000), "{outcomes:?}");
}

#[test]
fn enterprise_variables_imply_their_hosts() {
    let implied = |name: &str, value: &str| {
        let allow = enterprise_rules(|asked| (asked == name).then(|| value.into()));
        Policy::new(Spec { allow, ..Spec::default() }).unwrap()
    };
    let tenant = implied("GITHUB_SERVER_URL", "https://Acme.ghe.com/");
    assert_verdicts(&tenant, &["acme.ghe.com", "copilot-api.acme.ghe.com"], &["other.ghe.com"]);
    assert_eq!(implied("GITHUB_SERVER_URL", "https://github.com").allow_rules().count(), 0);
    let server = implied("ENGINE_API_TARGET", "https://api.git.test/v3");
    assert_verdicts(&server, &["api.git.test", "api.githubcopilot.com"], &["git.test"]);
}

#[test]
fn a_tunnel_to_the_host_opens_one_port() {
    for name in ["localhost", "host.docker.internal"] {
        let allow = vec![Rule::tunnel_to(target(name))];
        let policy = Policy::new(Spec { allow, ..Spec::default() }).unwrap();
        assert_verdicts(&policy, &[name], &["localhost:80", "localhost:8080"]);
    }
    assert_eq!(Rule::tunnel_to(target("ok.test")).port, None);
}
