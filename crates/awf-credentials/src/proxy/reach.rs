//! Holds the hosts that a provider would contact to the guest's own allowlist.

use http::Uri;
use serde_json::json;

use super::{Refusal, inspect::Reach};
use crate::{ApiProxySettings, Egress, ProviderFetch};

/// Where files that were uploaded to Gemini are named. Reading one contacts nobody.
const GEMINI_FILES: &str = "https://generativelanguage.googleapis.com/v1beta/files/";

pub(super) fn check(
    reach: &Reach,
    settings: &ApiProxySettings,
    egress: &dyn Egress,
) -> Result<(), Refusal> {
    let permitted = settings.provider_fetch.unwrap_or_default();
    let by_allowlist = permitted == ProviderFetch::Allowlist;
    let what = match reach {
        Reach::WebSearch if settings.web_search == Some(false) => {
            let message = "the provider's web search is turned off (apiProxy.webSearch)";
            return Err(Refusal::new(403, "provider_fetch_not_allowed", message));
        }
        Reach::WebSearch => return Ok(()),
        _ if permitted == ProviderFetch::Any => return Ok(()),
        Reach::Anywhere(what) => format!("any host, through {what}"),
        Reach::Url(url) if url.strip_prefix(GEMINI_FILES).is_some_and(is_plain_name) => {
            return Ok(());
        }
        Reach::Url(url) => match plain_url(url) {
            Some(url) if by_allowlist && egress.allows(&url) => return Ok(()),
            Some(url) => url.host().unwrap_or_default().to_owned(),
            None => "an address that is not a plain http or https URL".to_owned(),
        },
        Reach::Domain(entry) => match entry.split('/').next().filter(|name| is_plain_name(name)) {
            Some(domain) if by_allowlist && egress.allows_all_under(domain) => return Ok(()),
            Some(domain) => format!("{domain} and its subdomains"),
            None => "a domain that is not a plain name".to_owned(),
        },
    };
    let remedy = if by_allowlist { "allow it with --allow-domains, or change" } else { "see" };
    let message = format!(
        "the firewall does not let this request have the provider contact {what}: \
         {remedy} apiProxy.providerFetch"
    );
    Err(Refusal::new(403, "provider_fetch_not_allowed", message).with(json!({"target": what})))
}

fn is_plain_name(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    (1..=253).contains(&name.len()) && name.bytes().all(is_plain)
}

/// Only a URL in which every parser finds the same host.
fn plain_url(text: &str) -> Option<Uri> {
    let url: Uri = text.parse().ok().filter(|_| !text.contains('\\'))?;
    let authority = url.authority()?;
    let port = authority.as_str().strip_prefix(authority.host())?;
    let is_plain = matches!(url.scheme_str(), Some("http" | "https"))
        && is_plain_name(authority.host())
        && !port.contains('@')
        && (port.is_empty() || authority.port_u16().is_some());
    is_plain.then_some(url)
}
