//! Checks one request body against every rule, and makes the edits that the settings ask for.

use bytes::Bytes;
use http::{HeaderValue, Method};
use serde_json::json;

use super::{
    Refusal, Session,
    inspect::{Inspection, Reach},
    reach,
    rewrite::Object,
    route::{Api, Route},
    upstream::Upstream,
};
use crate::{
    meter::{Order, Ticket, Work, is_model_name},
    provider::Provider,
};

/// Families that Anthropic has withdrawn. Other hosts may still serve them.
const RETIRED: [&str; 8] = [
    "claude-1",
    "claude-2",
    "claude-instant-",
    "claude-3-sonnet-",
    "claude-3-opus-",
    "claude-3-5-sonnet-",
    "claude-3-5-haiku-",
    "claude-3-7-sonnet-",
];

/// What is known of a request from its head.
#[derive(Clone)]
pub(super) struct Head {
    pub(super) route: Route,
    pub(super) id: HeaderValue,
    /// The path as the guest gave it, for the log.
    pub(super) path: String,
    pub(super) initiator: Option<&'static str>,
}

/// A body that may be sent.
pub(super) struct Vetted {
    pub(super) body: Bytes,
    pub(super) ticket: Option<Ticket>,
    /// The usage in the response was asked for here, and not by the guest.
    pub(super) hide_usage: bool,
}

impl Head {
    pub(super) fn order(
        &self,
        provider: Provider,
        work: Work,
        model: String,
        bytes: usize,
    ) -> Order {
        Order {
            work,
            request_id: self.id.clone(),
            provider,
            model,
            path: self.path.clone(),
            request_bytes: bytes as u64,
            initiator: self.initiator,
        }
    }
}

/// A body must be JSON where the endpoint takes JSON, and wherever it could be taken for JSON.
pub(super) fn inspect(body: &[u8], must_be_json: bool) -> Result<Inspection, Refusal> {
    let text = without_bom(body);
    if !must_be_json && !text.trim_ascii_start().starts_with(b"{") {
        return Ok(Inspection::default());
    }
    Inspection::of(text).map_err(unreadable)
}

fn without_bom(body: &[u8]) -> &[u8] {
    body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body)
}

fn unreadable(error: serde_json::Error) -> Refusal {
    let problem: String = error.to_string().chars().take(200).collect();
    Refusal::bad_request(format!("the firewall cannot check this body as JSON: {problem}"))
}

impl Session {
    /// Admits a request that does `work`, which is `None` for one that costs nothing.
    pub(super) async fn vet(
        &self,
        upstream: &Upstream,
        head: &mut Head,
        mut body: Bytes,
        mut found: Inspection,
        work: Option<Work>,
    ) -> Result<Vetted, Refusal> {
        let (proxy, target, api) = (&self.proxy, &upstream.target, head.route.api);
        proxy.ledger.check()?;

        // Where both name a model, Google follows the URL and OpenAI's WebSocket the message.
        let in_url =
            head.route.model.is_some() && (target.provider.is_google() || found.model.is_none());
        let mut named = [found.model.take(), head.route.model.clone()];
        named.rotate_left(usize::from(in_url));
        let [model, other] = named;
        found.other_models.extend(other);
        let alias = model.as_deref().filter(|name| proxy.aliases.contains(name));
        let resolved = match alias {
            Some(alias) if !in_url || target.provider.is_google() => {
                Box::pin(self.resolve(upstream, alias)).await
            }
            _ => None,
        };
        let model = resolved.clone().or(model);
        let needs_model = matches!(work, Some(Work::Generation | Work::Embedding));
        let main = model.as_deref().or(needs_model.then_some(""));
        for name in main.into_iter().chain(found.other_models.iter().map(String::as_str)) {
            self.check_model(upstream, name, work.is_some())?;
            if name.contains("-search") {
                found.reaches.push(Reach::WebSearch);
            }
        }
        for each in &found.reaches {
            reach::check(each, &proxy.settings, &*self.egress)?;
        }
        if api == Api::Responses && found.background && !found.stream {
            let message =
                "a background response cannot be metered; stream it, or run it in the foreground";
            return Err(Refusal::bad_request(message));
        }

        let order = work
            .map(|work| head.order(target.provider, work, model.unwrap_or_default(), body.len()));
        let ticket = match order {
            Some(order) => Some(proxy.ledger.admit(order).await?),
            None => None,
        };

        let generates = work == Some(Work::Generation);
        let hide_usage =
            matches!(api, Api::Chat | Api::Completions) && found.stream && !found.asks_for_usage;
        let warns = generates && api != Api::Completions && proxy.settings.enable_token_steering;
        let warning = warns.then(|| proxy.ledger.take_warning()).flatten();
        let fields = if generates { &target.default_fields[..] } else { &[] };
        if let Some(model) = resolved.as_deref().filter(|_| in_url) {
            head.route.set_model(model);
        }
        let renamed = resolved.filter(|_| !in_url);
        let drops_fallbacks = found.open_fallbacks && proxy.ledger.tariff.limits_models();
        let adds = hide_usage || warning.is_some() || !fields.is_empty();
        if adds || renamed.is_some() || drops_fallbacks {
            let mut object = match Object::parse(without_bom(&body)) {
                Ok(object) => object,
                Err(error) => {
                    ticket.into_iter().for_each(Ticket::void);
                    return Err(unreadable(error));
                }
            };
            if hide_usage {
                object.ask_for_usage();
            }
            if let Some(warning) = warning {
                object.add_system_message(api, &warning);
            }
            if let Some(model) = renamed {
                object.set("model", &model);
            }
            if drops_fallbacks {
                object.remove("fallbacks");
            }
            fields.iter().for_each(|(name, value)| object.set_default(name, value));
            body = object.to_bytes();
        }
        Ok(Vetted { body, ticket, hide_usage })
    }

    fn check_model(
        &self,
        upstream: &Upstream,
        model: &str,
        is_charged: bool,
    ) -> Result<(), Refusal> {
        if !model.is_empty() && !is_model_name(model) {
            return Err(Refusal::bad_request(
                "a model's name must be at most 256 printable ASCII characters",
            ));
        }
        let (target, ledger) = (&upstream.target, &self.proxy.ledger);
        let is_anthropic = target.provider == Provider::Anthropic && target.is_official();
        if is_anthropic && RETIRED.iter().any(|family| model.starts_with(family)) {
            let message = format!("{model:?} has been withdrawn; choose one from /v1/models");
            return Err(Refusal::new(400, "retired_model", message).with(json!({"model": model})));
        }
        ledger.tariff.permit(model)?;
        if is_charged {
            ledger.check_priced(target.provider, model)?;
        }
        Ok(())
    }

    /// The model that `alias` stands for, if that is another.
    async fn resolve(&self, upstream: &Upstream, alias: &str) -> Option<String> {
        let (proxy, provider) = (&self.proxy, upstream.target.provider);
        if provider == Provider::Copilot && alias == "auto" {
            return None;
        }
        let query = match provider {
            Provider::Anthropic => "?limit=1000",
            Provider::Gemini => "?pageSize=1000",
            _ => "",
        };
        let listing = provider.facts().models_path.and_then(|path| {
            let uri = format!("{path}{query}").parse().ok()?;
            proxy.paths.route(&upstream.target, &Method::GET, &uri, false).ok()
        });
        let catalogue = match listing {
            Some(route) => upstream.catalogue(&route.upstream, &*self.egress).await,
            None => &[],
        };
        let fall_back = proxy.falls_back(provider);
        let model =
            (proxy.aliases).resolve(alias, provider, catalogue, &proxy.ledger.tariff, fall_back)?;
        (model != alias).then(|| model.to_owned())
    }
}
