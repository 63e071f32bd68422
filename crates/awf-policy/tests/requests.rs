//! Verdicts on single requests: claimed names, URL patterns and credentials in URLs.

use awf_policy::*;

fn verdict(policy: &Policy, request: &str) -> Result<(), Denial> {
    let (method, url) = request.split_once(' ').unwrap();
    policy.check_request(method, &Url::parse(url).unwrap())
}

#[test]
fn a_claim_must_name_the_target() {
    let policy = Policy::from_rules(&["ok.test", "192.0.2.1"], &[]).unwrap();
    let agrees = |target, claim| {
        policy.check_claim(&Target::parse(target, Some(443)).unwrap(), "hello", claim).is_ok()
    };
    assert!(agrees("ok.test", "OK.test.:443") && agrees("192.0.2.1", "ok.test"));
    for claim in ["no.test", "a.ok.test", "ok.test@no.test", "ok.test\0.no.test", "ok.test:x", ""] {
        assert!(!agrees("ok.test", claim), "{claim:?}");
    }
    assert!(!agrees("192.0.2.1", "no.test"));
}

#[test]
fn url_patterns_can_say_fetch_but_never_push() {
    let patterns = "GET|head https://git.test/org/*/info/refs?service=git-upload-pack, \
                    POST https://git.test/org/*/git-upload-pack, https://*.cdn.test/pub/*";
    let spec = Spec { allow_urls: parse_csv(patterns).unwrap(), ..Spec::default() };
    assert!(matches!(Policy::new(spec.clone()), Err(Error::UrlsWithoutInterception)));
    let policy = Policy::new(Spec { ssl_bump: true, ..spec }).unwrap();
    for request in [
        "HEAD https://GIT.test:443/org/a/b/info/refs?service=git-upload-pack",
        "POST https://git.test/org/r/git-upload-pack",
        "PUT https://a.b.cdn.test/pub/x/@scope%2fname..tgz?v=../1",
    ] {
        assert_eq!(verdict(&policy, request), Ok(()), "{request}");
    }
    for request in [
        "GET https://git.test/org/r/info/refs?service=git-receive-pack",
        "GET https://git.test/org/r/info/refs",
        "GET https://git.test/org/r/git-upload-pack",
        "POST https://git.test/org/r/git-receive-pack",
        "POST https://git.test/org/r/git-receive-pack?/git-upload-pack",
        "POST https://git.test/org/r/git-receive-pack#/git-upload-pack",
        "POST https://git.test/org/r/git-receive-pack%3f/git-upload-pack",
        "POST https://git.test:8443/org/r/git-upload-pack",
        "POST https://a.git.test/org/r/git-upload-pack",
        "GET https://no.test/.cdn.test/pub/x",
        "GET http://a.cdn.test:443/pub/x",
        "GET https://a.cdn.test/pub/../x",
        "GET https://a.cdn.test/pub/%2e%2E%2fx",
        "GET https://a.cdn.test/pub/%252e%252e/x",
        "GET https://a.cdn.test/pub/..;/x",
        "GET https://a.cdn.test/pub/..\\x",
    ] {
        assert_eq!(verdict(&policy, request), Err(Denial::Url), "{request}");
    }
    for pattern in
        ["http://a.test/x", "https://a.test", "https://*/x", "G3T https://a.test/", "a.test/x"]
    {
        assert!(pattern.parse::<UrlRule>().is_err(), "{pattern}");
    }
}

#[test]
fn credentials_in_a_url_are_found() {
    let policy = Policy::new(Spec { dlp: true, ..Spec::default() }).unwrap();
    let body = "a1B2".repeat(10);
    let prefixes =
        ["ghp_", "GHO_", "%67hs%5F", "github_pat_", "sk-proj-", "sk-ant-", "AKIA", "AIza", "xoxb-"];
    let tokens = prefixes.map(|prefix| format!("{prefix}{body}"));
    let others =
        [format!("sk-{body}T3BlbkFJ{body}"), "BEGIN%20PRIVATE+KEY".into(), "?Bearer=x".into()];
    for secret in tokens.iter().chain(&others) {
        let request = format!("GET http://ok.test/{secret}");
        assert!(matches!(verdict(&policy, &request), Err(Denial::Credential(_))), "{secret}");
        assert_eq!(verdict(&Policy::default(), &request), Ok(()));
    }
    let name = Target::parse(&format!("ghp_{body}.ok.test"), Some(443)).unwrap();
    assert!(matches!(policy.check(&name, Scheme::Https), Err(Denial::Credential(_))));
    for path in ["ghp_short", "slovakia-travel-guide-for-beginners", "docs/authorization?q=bearer"]
    {
        assert_eq!(verdict(&policy, &format!("GET http://ok.test/{path}")), Ok(()), "{path}");
    }
}
