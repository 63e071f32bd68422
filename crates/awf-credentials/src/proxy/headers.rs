//! What is taken from, and added to, the headers that pass through.

use std::collections::BTreeMap;

use http::{HeaderMap, HeaderName, HeaderValue, header};
use serde_json::Value;

use super::route::Api;
use crate::{provider::Provider, scrub, target::Target};

pub(super) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

fn is_hop_by_hop(name: &str) -> bool {
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "proxy-connection"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
    )
}

/// Credentials, traces of the way here, and headers that would have the upstream read a
/// different request from the one that was checked, or leave part of its response out.
fn is_withheld(name: &str) -> bool {
    matches!(
        name,
        "api-key"
            | "authorization"
            | "proxy-authorization"
            | "x-api-key"
            | "x-goog-api-key"
            | "forwarded"
            | "via"
            | "expect"
            | "content-length"
            | "range"
            | "x-goog-fieldmask"
            | "x-http-method"
            | "x-http-method-override"
            | "x-method-override"
            | "x-original-url"
            | "x-rewrite-url"
    ) || name.starts_with("x-forwarded-")
}

fn remove_where(headers: &mut HeaderMap, unwanted: impl Fn(&str) -> bool) {
    let names: Vec<_> = headers.keys().filter(|name| unwanted(name.as_str())).cloned().collect();
    for name in names {
        headers.remove(name);
    }
}

pub(super) fn is_websocket(headers: &HeaderMap) -> bool {
    (headers.get(header::UPGRADE))
        .is_some_and(|each| each.as_bytes().eq_ignore_ascii_case(b"websocket"))
}

pub(super) fn mark_websocket(headers: &mut HeaderMap) {
    headers.insert(header::CONNECTION, HeaderValue::from_static("Upgrade"));
    headers.insert(header::UPGRADE, HeaderValue::from_static("websocket"));
}

pub(super) fn has_type(headers: &HeaderMap, media_type: &str) -> bool {
    let given = headers.get(header::CONTENT_TYPE);
    let start = given.and_then(|given| given.as_bytes().get(..media_type.len()));
    start.is_some_and(|start| start.eq_ignore_ascii_case(media_type.as_bytes()))
}

/// The guest's request id if it is fit for a log, or else a new one.
pub(super) fn request_id(headers: &HeaderMap) -> HeaderValue {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.".contains(byte);
    let given = headers.get(REQUEST_ID).map(HeaderValue::as_bytes);
    let given = given.filter(|id| (1..=128).contains(&id.len()) && id.iter().all(is_plain));
    let fresh: [u8; 32];
    let id = match given {
        Some(id) => id,
        None => {
            let random = fastrand::u128(..);
            fresh = std::array::from_fn(|index| {
                b"0123456789abcdef"[(random >> (4 * index)) as usize & 15]
            });
            &fresh
        }
    };
    HeaderValue::from_bytes(id).expect("a plain word is a header value")
}

/// Replaces the guest's credentials with the real one.
pub(super) fn for_upstream(headers: &mut HeaderMap, target: &Target, api: Api, id: &HeaderValue) {
    remove_where(headers, |name| is_hop_by_hop(name) || is_withheld(name));
    scrub::ask_for_readable_response(headers);
    for (name, value) in &target.default_headers {
        headers.entry(name).or_insert_with(|| value.clone());
    }
    if api.takes_json() {
        // The upstream must read the body as it was read here, whatever the guest called it.
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    }
    let auth = target.models_auth.as_ref().filter(|_| api == Api::Models);
    headers.insert(&target.auth_name, auth.unwrap_or(&target.auth).clone());
    headers.insert(header::HOST, target.address.authority.clone());
    headers.insert(REQUEST_ID, id.clone());
}

pub(super) fn for_guest(headers: &mut HeaderMap, id: HeaderValue) {
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    remove_where(headers, is_hop_by_hop);
    headers.entry(REQUEST_ID).or_insert(id);
}

/// Who Copilot will bill the request to.
pub(super) fn initiator(target: &Target, headers: &HeaderMap) -> Option<&'static str> {
    if target.provider != Provider::Copilot {
        return None;
    }
    let given = headers.get("x-initiator")?;
    ["agent", "user"].into_iter().find(|known| given == known)
}

/// Copilot's account of what is left of the operator's quota.
pub(super) fn billing(target: &Target, headers: &HeaderMap) -> BTreeMap<String, Value> {
    if target.provider != Provider::Copilot {
        return BTreeMap::new();
    }
    let entries = headers.iter().filter_map(|(name, value)| {
        let value = value.to_str().ok()?;
        let key = match name.as_str() {
            "x-ratelimit-limit" => "rate_limit",
            "x-ratelimit-remaining" => "rate_remaining",
            "x-ratelimit-reset" => "rate_reset",
            name => {
                let quota = name.strip_prefix("x-quota-snapshot-")?;
                let fields = value.split('&').filter_map(|pair| pair.split_once('='));
                let decode = |text| percent_encoding::percent_decode_str(text).decode_utf8_lossy();
                let fields = fields.map(|(name, value)| (name, decode(value)));
                return Some((format!("quota_{quota}"), fields.collect()));
            }
        };
        Some((key.to_owned(), value.into()))
    });
    entries.collect()
}
