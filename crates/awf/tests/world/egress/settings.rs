//! The network flags, their files and their config keys.

use awf_testkit::{Case, Output, Run, World};

pub fn cases() -> Vec<Case> {
    vec![
        Case::new("egress-bad-settings", bad_settings).once().qemu(),
        Case::new("egress-policy-check", policy_check).once(),
        Case::new("egress-dns-servers", dns_servers).once(),
    ]
}

fn bad_settings(world: &World) {
    world.write("list", "ok.test\nnot a host\n");
    world.write("utf16", b"\xff\xfeo\0k\0");
    let cases: [(&[&str], &str); 13] = [
        (&["--allow-domains=ok.test\nno.test"], r#"Invalid domain "ok.test\nno.test""#),
        (&["--block-domains=*"], "too broad"),
        (&["--block-domains-file=missing"], "No such file"),
        (&["--block-domains-file=list"], "line 2"),
        (&["--block-domains-file=utf16"], "UTF-8"),
        (&["--allow-domains-file=/dev/zero"], "larger than 16 MiB"),
        (&["--allow-urls=https://ok.test/a"], "requires --ssl-bump"),
        (&["--ssl-bump", "--allow-urls="], "would allow every URL"),
        (&["--enable-host-access", "--allow-host-ports=20-30"], "Port 22"),
        (&["--topology-attach=mcp=169.254.77.77"], "never reachable"),
        (&["--dns-servers=dns.test"], "--dns-servers"),
        (&["--upstream-proxy=https://proxy.test"], "only http://"),
        (&["--difc-proxy-host=proxy.test:1"], "not supported"),
    ];
    for (flags, message) in cases {
        world.run(flags, "touch ran").exits(1).says(message);
    }
    assert!(!world.workspace.join("ran").exists());
    let shadowed = world.run(&["--allow-domains=api.ok.test", "--block-domains=ok.test"], "true");
    shadowed.ok().says("allow rule api.ok.test has no effect: the block rule ok.test");
}

fn policy_check(world: &World) {
    world.write("allow", "\u{feff}# hosts\r\nList.test, git.test:22\r\n");
    world.write("rules.yaml", "version: 1\nrules:\n- {domain: set.test, subdomains: false}\n");
    let config = "network:
  allowDomains: [ok.test]
  blockDomains: [bad.ok.test]
  allowDomainsFile: [allow]
security: {enableHostAccess: true, allowHostPorts: '8080', allowHostServicePorts: [5432]}";
    world.write("awf.yaml", config);
    let check = |words: &str| -> Output {
        let common = ["policy", "check", "--config=awf.yaml", "--ruleset-file=rules.yaml"];
        world.awf().args(common).args(words.split(' ')).run()
    };
    check("https://A.ok.test/x")
        .ok()
        .prints("ALLOWED a.ok.test:443: it matches the allow rule ok.test");
    for allowed in
        ["list.test", "git.test:22", "set.test", "http://localhost:8080", "localhost:5432"]
    {
        check(allowed).ok();
    }
    check("bad.ok.test").exits(1).prints("the block rule bad.ok.test (rule deny-blocked-plain)");
    check("www.set.test").exits(1).prints("add: --allow-domains www.set.test");
    check("-d other.test ok.test").exits(1);
    let urls = "--ssl-bump --allow-urls https://ok.test/docs/*";
    check(&format!("{urls} https://ok.test/docs/a")).ok();
    check(&format!("{urls} https://ok.test/admin")).exits(1).prints("deny-unlisted-url");
    super::assert_empty(&world.network.queries);
}

fn dns_servers(world: &World) {
    world.network.page("ok.test", "welcome");
    world.admin("echo 'nameserver 198.51.100.99' >network/resolv.conf");
    let fetch =
        |flag: &str| world.run(&["--allow-domains=ok.test", flag], "curl -sS http://ok.test/");
    fetch("--dns-servers=").ok().prints("AWF allows ok.test:80 but cannot reach it");
    fetch(&format!("--dns-servers={}", awf_testkit::mock::RESOLVER)).ok().prints("welcome");
}
