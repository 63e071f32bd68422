//! A request's target. Its canonical form is stable, and alone decides the verdict.
#![no_main]

use awf_policy::{Policy, Scheme, Target, Url};
use std::sync::LazyLock;

static POLICY: LazyLock<Policy> =
    LazyLock::new(|| Policy::from_rules(&["ok.test", "a*.w.test"], &["no.ok.test"]).unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| {
    let _ = Url::parse(text);
    let Ok(target) = Target::parse(text, Some(443)) else { return };
    let shown = target.to_string();
    assert!(shown.bytes().all(|byte| byte.is_ascii_graphic() && !byte.is_ascii_uppercase()));
    assert_eq!(Target::parse(&shown, None).unwrap(), target);
    let name = format!(".{}", target.host.as_str());
    let is_listed = name.ends_with(".ok.test") || name.starts_with(".a") && name.ends_with(".w.test");
    let is_allowed = is_listed && !name.ends_with(".no.ok.test") && [80, 443].contains(&target.port);
    assert_eq!(POLICY.check(&target, Scheme::Https).is_ok(), is_allowed, "{shown}");
});
