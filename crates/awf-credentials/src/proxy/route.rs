//! Decides whether a path is forwarded, what it is for, and what it becomes upstream.

use std::borrow::Cow;

use http::{Method, Uri};
use percent_encoding::percent_decode_str;
use wildmatch::WildMatch;

use super::Refusal;
use crate::{ApiProxySettings, meter::Work, provider::Provider, target::Target};

const VERSIONS: [&str; 4] = ["/v1", "/v1beta", "/v1beta1", "/v1alpha"];
const MAX_TARGET: usize = 8 << 10;

/// What an endpoint does, and in which request format.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Api {
    Chat,
    Completions,
    Responses,
    Messages,
    GenerateContent,
    Embeddings,
    CountTokens,
    Models,
    /// Forwarded because of `allowPaths`.
    Other,
}

impl Api {
    /// `None` for what costs nothing.
    pub(super) fn work(self) -> Option<Work> {
        match self {
            Self::CountTokens | Self::Models => None,
            Self::Embeddings => Some(Work::Embedding),
            Self::Other => Some(Work::Unknown),
            _ => Some(Work::Generation),
        }
    }

    pub(super) fn takes_json(self) -> bool {
        !matches!(self, Self::Models | Self::Other)
    }
}

#[derive(Clone)]
pub(super) struct Route {
    pub(super) api: Api,
    /// The upstream's path and query.
    pub(super) upstream: String,
    /// The model, where the URL names it.
    pub(super) model: Option<String>,
}

/// The operator's additions to the default paths, and removals from them.
pub(super) struct PathRules {
    allow: Vec<WildMatch>,
    block: Vec<WildMatch>,
}

impl PathRules {
    pub(super) fn new(settings: &ApiProxySettings) -> Self {
        let globs = |patterns: &[String]| {
            let glob = |pattern: &String| {
                let pattern = format!("/{}", pattern.trim().trim_start_matches('/'));
                WildMatch::new(&split_version(&pattern).1.to_ascii_lowercase())
            };
            patterns.iter().map(glob).collect()
        };
        Self { allow: globs(&settings.allow_paths), block: globs(&settings.block_paths) }
    }

    /// `upgrade` says that the request opens a WebSocket.
    pub(super) fn route(
        &self,
        target: &Target,
        method: &Method,
        uri: &Uri,
        upgrade: bool,
    ) -> Result<Route, Refusal> {
        let query = uri.query().unwrap_or_default();
        if uri.path().len() + query.len() > MAX_TARGET {
            return Err(Refusal::new(414, "invalid_request_error", "the URL is over 8 KiB"));
        }
        let base = &target.address.base_path;
        let path = strip_segments(uri.path(), base).unwrap_or(uri.path());
        let (version, rest) = split_version(path);
        let plain = decode(rest).filter(|_| uri.authority().is_none()).ok_or_else(|| {
            Refusal::bad_request("the path must start with one slash, and hold only plain segments")
        })?;

        let matches = |globs: &[WildMatch]| {
            (globs.iter())
                .any(|glob| glob.matches(&plain.trim_end_matches('/').to_ascii_lowercase()))
        };
        let known = match target.provider {
            Provider::Gemini | Provider::Vertex => google_api(method, &plain),
            provider => named_api(provider, method, &plain, upgrade).map(|api| (api, None)),
        };
        let known = known.filter(|(api, _)| !upgrade || *api == Api::Responses);
        let (api, model) = match known {
            _ if matches(&self.block) => {
                return Err(refuse(method, path, "is in apiProxy.blockPaths"));
            }
            Some(known) => known,
            None if matches(&self.allow) && method != Method::TRACE => (Api::Other, None),
            None => {
                let problem = "is not for inference, token counts or model lists; \
                               add it to apiProxy.allowPaths to forward it";
                return Err(refuse(method, path, problem));
            }
        };

        // A path that names a model is sent as it was read, so that `set_model` finds the name.
        let rest = if model.is_some() { &plain } else { rest };
        let mut upstream = String::with_capacity(base.len() + path.len() + query.len() + 4);
        upstream.extend([base, upstream_version(target, api, version), rest]);
        let mut model = model.map(str::to_owned);
        let mut separator = '?';
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let (name, value) = pair.split_once('=').unwrap_or((pair, ""));
            let name = percent_decode_str(name).decode_utf8_lossy();
            if target.provider.is_google() && !keeps_google_parameter(&name, value, api)? {
                continue;
            }
            if upgrade && name == "model" {
                let named = percent_decode_str(value).decode_utf8_lossy().into_owned();
                if model.replace(named).is_some() {
                    return Err(Refusal::bad_request("the URL names more than one model"));
                }
            }
            upstream.push(std::mem::replace(&mut separator, '&'));
            upstream.push_str(pair);
        }
        Ok(Route { api, upstream, model })
    }
}

impl Route {
    /// Puts `model` where the URL names one.
    pub(super) fn set_model(&mut self, model: &str) {
        if let Some(old) = &self.model {
            let (old, new) = (format!("/models/{old}:"), format!("/models/{model}:"));
            self.upstream = self.upstream.replacen(&old, &new, 1);
            self.model = Some(model.to_owned());
        }
    }
}

fn refuse(method: &Method, path: &str, problem: &str) -> Refusal {
    Refusal::new(403, "path_not_allowed", format!("{method} {path} {problem}"))
}

/// `path` without `prefix`, if that is one or more of its whole segments.
fn strip_segments<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    path.strip_prefix(prefix).filter(|rest| rest.starts_with('/'))
}

fn split_version(path: &str) -> (&'static str, &str) {
    let split = |version| Some((version, strip_segments(path, version)?));
    VERSIONS.into_iter().find_map(split).unwrap_or(("", path))
}

/// The path that a server will see, unless servers could disagree on that.
fn decode(path: &str) -> Option<Cow<'_, str>> {
    let plain = percent_decode_str(path).decode_utf8().ok()?;
    let is_plain = |byte: u8| byte.is_ascii_graphic() && !b"\\;%?#".contains(&byte);
    let clear = plain.starts_with('/')
        && plain.bytes().all(is_plain)
        && !plain.contains("//")
        && plain.split('/').all(|segment| !matches!(segment, "." | ".."));
    clear.then_some(plain)
}

/// Clients differ in whether they add `/v1`, and so do servers in whether they want it.
fn upstream_version(target: &Target, api: Api, asked: &'static str) -> &'static str {
    let base = &target.address.base_path;
    let is_known = api != Api::Other;
    match target.provider {
        _ if !asked.is_empty() && base.ends_with(asked) => "",
        Provider::Anthropic if is_known && !base.ends_with("/v1") => "/v1",
        Provider::Copilot if is_known && target.address.is_github() => match api {
            Api::Messages | Api::CountTokens => "/v1",
            _ => "",
        },
        _ => asked,
    }
}

fn named_api(provider: Provider, method: &Method, path: &str, upgrade: bool) -> Option<Api> {
    let openai = provider != Provider::Anthropic;
    let anthropic = provider != Provider::OpenAi;
    Some(match (method.as_str(), path) {
        ("POST", "/chat/completions") if openai => Api::Chat,
        ("POST", "/completions") if openai => Api::Completions,
        ("POST", "/responses" | "/responses/compact") if openai => Api::Responses,
        ("GET", "/responses") if openai && upgrade => Api::Responses,
        ("POST", "/embeddings") if openai => Api::Embeddings,
        ("POST", "/responses/input_tokens") if openai => Api::CountTokens,
        ("POST", "/messages") if anthropic => Api::Messages,
        ("POST", "/messages/count_tokens") if anthropic => Api::CountTokens,
        ("GET", _) if path == "/models" || path.starts_with("/models/") => Api::Models,
        _ => return None,
    })
}

/// `[/projects/P/locations/L][/publishers/X]/models[/M[:verb]]`
fn google_api<'a>(method: &Method, path: &'a str) -> Option<(Api, Option<&'a str>)> {
    let segments: Vec<_> = path.split('/').skip(1).collect();
    let mut rest = &segments[..];
    if let ["projects", _, "locations", _, after @ ..] = rest {
        rest = after;
    }
    if let ["publishers", _, after @ ..] = rest {
        rest = after;
    }
    let (model, verb) = match (method.as_str(), rest) {
        ("GET", ["models"] | ["models", _]) if !path.contains(':') => {
            return Some((Api::Models, None));
        }
        ("POST", ["models", call]) => call.split_once(':')?,
        _ => return None,
    };
    let api = match verb {
        "generateContent" | "streamGenerateContent" => Api::GenerateContent,
        "embedContent" | "batchEmbedContents" => Api::Embeddings,
        // On Vertex this verb also makes images.
        "predict" if model.contains("embedding") => Api::Embeddings,
        "countTokens" | "computeTokens" => Api::CountTokens,
        _ => return None,
    };
    Some((api, Some(model)))
}

/// Google's front end takes credentials from the query. It also lets the query change the
/// method, set fields of the request, and leave the usage out of the response.
fn keeps_google_parameter(name: &str, value: &str, api: Api) -> Result<bool, Refusal> {
    let evades = match name.trim_start_matches('$') {
        "key" | "apiKey" | "api_key" | "access_token" | "oauth_token" => return Ok(false),
        "alt" => api != Api::Other && !matches!(value, "sse" | "json"),
        "fields" | "callback" | "uploadType" | "upload_protocol" => api.takes_json(),
        _ => name.contains(['$', '.']),
    };
    if evades {
        return Err(Refusal::bad_request(format!("the query parameter {name:?} is not forwarded")));
    }
    Ok(true)
}
