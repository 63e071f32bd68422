//! Spots credentials in a URL.

use crate::url::decoded;

/// A lower-case prefix, the least number of token characters after it, and what it is.
const TOKENS: [(&str, usize, &str); 12] = [
    ("ghp_", 36, "a GitHub token"),
    ("gho_", 36, "a GitHub token"),
    ("ghu_", 36, "a GitHub token"),
    ("ghs_", 36, "a GitHub token"),
    ("github_pat_", 22, "a GitHub token"),
    ("t3blbkfj", 20, "an OpenAI key"),
    ("sk-proj-", 20, "an OpenAI key"),
    ("sk-ant-", 20, "an Anthropic key"),
    ("aiza", 35, "a Google API key"),
    ("xoxb-", 20, "a Slack token"),
    ("xoxp-", 20, "a Slack token"),
    ("akia", 16, "an AWS access key"),
];

/// Names the kind of credential that `text` holds, in any letter case and percent-encoding.
pub fn find_credential(text: &str) -> Option<&'static str> {
    let text = decoded(text).to_ascii_lowercase();
    for (prefix, length, kind) in TOKENS {
        // Words such as "slovakia" hold the short prefixes, so those need an unbroken run.
        let punctuation: &[u8] = if prefix == "akia" { b"" } else { b"_-" };
        let is_token = |byte: &u8| byte.is_ascii_alphanumeric() || punctuation.contains(byte);
        let mut rests = text.match_indices(prefix).map(|(at, _)| &text.as_bytes()[at..]);
        let body = prefix.len()..prefix.len() + length;
        if rests.any(|rest| rest.get(body.clone()).is_some_and(|b| b.iter().all(is_token))) {
            return Some(kind);
        }
    }
    if text.contains("private key") || text.contains("private+key") {
        return Some("a private key");
    }
    let (_, query) = text.split_once('?')?;
    let mut parameters = query.split(['&', ';']).filter_map(|pair| pair.split_once('='));
    let is_credential = |(name, value): (&str, &str)| {
        ["bearer", "authorization"].contains(&name) && !value.is_empty()
    };
    parameters.any(is_credential).then_some("an authorization parameter")
}
