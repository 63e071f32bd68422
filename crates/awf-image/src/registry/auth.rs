//! Answers a registry's challenge, with a login from Docker's configuration or anonymously.

use super::Access;
use super::transport::{Answer, Transport};
use crate::error::{Error, Result, parse_json};
use crate::manifest::read_document;
use crate::reference::{Remote, canonical_registry};
use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde_json::Value;

/// The `Authorization` header to try next.
pub(super) fn answer(
    refusal: &Answer,
    remote: &Remote,
    access: &Access,
    transport: &Transport,
) -> Result<Option<String>> {
    let login = login(remote, access)?;
    let bearer = refusal.headers("www-authenticate").find_map(|challenge| {
        challenge.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
    });
    let Some((_, parameters)) = bearer else { return Ok(login) };
    let realm = parameter(parameters, "realm").unwrap_or_default();
    let encode = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
    // The scope is ours, so that no challenge can get a token that does more than this pull.
    let scope = format!("repository:{}:pull", remote.repository);
    let mut url =
        format!("{realm}{}scope={}", if realm.contains('?') { '&' } else { '?' }, encode(&scope));
    if let Some(service) = parameter(parameters, "service") {
        url += &format!("&service={}", encode(service));
    }
    let answer = transport.get(&url, login.as_deref())?;
    match answer.status() {
        200 => {}
        401 | 403 => return Err(denied(answer, remote, access)),
        _ => return Err(Error::Registry(answer.describe())),
    }
    let what = "the registry's token";
    let grant: Value = parse_json(&read_document(answer.into_reader(), what)?, what)?;
    let token = ["token", "access_token"].iter().find_map(|key| text(&grant[key]));
    let token = token.ok_or_else(|| Error::Registry(format!("{realm:?} gave no token")))?;
    Ok(Some(format!("Bearer {token}")))
}

pub(super) fn denied(answer: Answer, remote: &Remote, access: &Access) -> Error {
    let (refusal, registry, file) = (answer.describe(), &remote.registry, &access.docker_config);
    Error::Registry(match login(remote, access) {
        Ok(Some(_)) => {
            format!("{refusal}; check the name, and the login for {registry} in {file:?}")
        }
        _ => format!(
            "{refusal}; check the name, or add a login for {registry} to \"auths\" in {file:?} \
             (credential helpers are not run)"
        ),
    })
}

/// The file is read as untyped JSON, because a type error would quote the value, a password.
fn login(remote: &Remote, access: &Access) -> Result<Option<String>> {
    let config: Value = crate::store::read(&access.docker_config)?.unwrap_or_default();
    let is_ours = |key: &str| {
        let address = key.split_once("://").map_or(key, |(_, rest)| rest);
        canonical_registry(address.split('/').next().unwrap_or_default()) == remote.registry
    };
    let entries = config["auths"].as_object().into_iter().flatten();
    let encoded = entries.filter(|(key, _)| is_ours(key)).find_map(|(_, entry)| {
        let pair = || Some(format!("{}:{}", text(&entry["username"])?, text(&entry["password"])?));
        text(&entry["auth"])
            .map(|auth| auth.trim().to_owned())
            .or_else(|| Some(BASE64_STANDARD.encode(pair()?)))
    });
    Ok(encoded.map(|encoded| format!("Basic {encoded}")))
}

fn text(value: &Value) -> Option<&str> {
    value.as_str().filter(|text| !text.is_empty())
}

/// Looks in `a="x,y", b=z`.
fn parameter<'a>(mut rest: &'a str, wanted: &str) -> Option<&'a str> {
    loop {
        let (name, after) = rest.split_once('=')?;
        let value;
        (value, rest) = match after.trim_start().strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        if name.trim_matches([',', ' ']).eq_ignore_ascii_case(wanted) {
            return Some(value.trim());
        }
    }
}

#[test]
fn parameters_may_be_quoted_or_bare() {
    let challenge = r#"scope="a:pull,realm=b", Realm="https://a.example/t?x=1",service=r"#;
    assert_eq!(parameter(challenge, "realm"), Some("https://a.example/t?x=1"));
    assert_eq!(parameter(challenge, "service"), Some("r"));
    assert_eq!(parameter(challenge, "error"), None);
}
