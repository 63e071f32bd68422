//! A configured provider: where its requests go and what is added to them.

use awf_policy::Host;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};

use crate::{
    Endpoint, Error, Platform, Secret, Settings, TargetSettings,
    provider::{COPILOT_GITHUB_TOKEN, COPILOT_OWN_KEY, Provider},
    secret::HostEnv,
};

#[derive(Clone)]
pub(crate) struct Target {
    pub(crate) provider: Provider,
    pub(crate) address: Address,
    pub(crate) auth_name: HeaderName,
    pub(crate) auth: HeaderValue,
    /// Replaces `auth` when models are listed.
    pub(crate) models_auth: Option<HeaderValue>,
    /// Added unless the guest sent its own.
    pub(crate) default_headers: HeaderMap,
    /// Added to inference requests, unless the guest sent its own.
    pub(crate) default_fields: Vec<(String, String)>,
    /// What must not come back in a response.
    pub(crate) secrets: Vec<Secret>,
}

#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) endpoint: Endpoint,
    pub(crate) tls: bool,
    /// The `Host` header.
    pub(crate) authority: HeaderValue,
    /// Empty, or a path with no slash at its end.
    pub(crate) base_path: String,
}

impl Address {
    /// Reads `host`, `host:port` or a URL. The error never quotes `text`, which may be secret.
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        const MALFORMED: &str = "write a host, host:port, or an http or https URL";
        let text = text.trim();
        if text.contains(['@', '?', '#']) {
            return Err("it may hold no user name, password, query or fragment");
        }
        let url = if text.contains("://") {
            text.parse::<Uri>()
        } else {
            format!("https://{text}").parse()
        };
        let url = url.map_err(|_| MALFORMED)?;
        let tls = match url.scheme_str() {
            Some("https") => true,
            Some("http") => false,
            _ => return Err(MALFORMED),
        };
        let authority = url.authority().ok_or(MALFORMED)?;
        let port = match authority.port_u16() {
            None if authority.as_str() == authority.host() => [80, 443][usize::from(tls)],
            None | Some(0) => return Err("the port must be a number from 1 to 65535"),
            Some(port) => port,
        };
        let host = authority.host().parse::<Host>().map_err(|_| MALFORMED)?.as_str().to_owned();
        rustls::pki_types::ServerName::try_from(host.as_str()).map_err(|_| MALFORMED)?;
        Ok(Self {
            endpoint: Endpoint { host, port, confidential: false },
            tls,
            authority: (authority.as_str().to_ascii_lowercase().try_into())
                .map_err(|_| MALFORMED)?,
            base_path: url.path().trim_end_matches('/').to_owned(),
        })
    }

    /// Whether GitHub runs this Copilot endpoint.
    pub(crate) fn is_github(&self) -> bool {
        let host = &self.endpoint.host;
        host.ends_with(".githubcopilot.com") || host.ends_with(".ghe.com")
    }
}

impl Target {
    /// `None` when the host holds no key for `provider`.
    pub(crate) fn resolve(
        provider: Provider,
        settings: &Settings,
        env: HostEnv<'_>,
    ) -> Result<Option<Self>, Error> {
        let facts = provider.facts();
        let wanted = settings_of(provider, settings);
        let mut secrets = Vec::new();
        for name in facts.keys {
            secrets.extend(env.secret(name)?);
        }
        let address = address(provider, settings, env, !secrets.is_empty())?;
        let Some(key) = secrets.first() else {
            return Ok(None);
        };
        let (auth_name, scheme) = match &wanted.auth_header {
            Some(name) => (header_name(provider, "authHeader", name)?, ""),
            None => (HeaderName::from_static(facts.auth.0), facts.auth.1),
        };
        let mut target = Self {
            provider,
            address,
            auth_name,
            auth: key.header(scheme),
            models_auth: None,
            default_headers: HeaderMap::new(),
            default_fields: wanted.extra_body_fields.clone().into_iter().collect(),
            secrets,
        };
        match provider {
            Provider::Anthropic => target.add_header("anthropic-version", "2023-06-01")?,
            Provider::Copilot if target.address.is_github() => target.suit_github(env)?,
            _ => {}
        }
        for (name, value) in &wanted.extra_headers {
            target.add_header(name, value)?;
        }
        if let Some(id) = &wanted.session_id {
            target.add_header("x-session-id", id)?;
            (target.default_fields).push(("session_id".to_owned(), id.clone()));
        }
        if target.address.endpoint.confidential && !target.is_official() {
            (target.secrets).extend(Secret::new(&target.address.endpoint.host));
        }
        Ok(Some(target))
    }

    /// Whether requests go to the provider itself rather than to a router or a local server.
    pub(crate) fn is_official(&self) -> bool {
        self.address.endpoint.host == self.provider.facts().host
    }

    fn add_header(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let name = header_name(self.provider, "extraHeaders", name)?;
        let value = HeaderValue::try_from(value).map_err(|_| {
            let problem = format!("the value of {name} must be one line of text");
            Error::setting(key_of(self.provider, "extraHeaders"), problem)
        })?;
        self.default_headers.insert(name, value);
        Ok(())
    }

    fn suit_github(&mut self, env: HostEnv<'_>) -> Result<(), Error> {
        if let Some(token) = env.secret(COPILOT_GITHUB_TOKEN)? {
            let host = &self.address.endpoint.host;
            let enterprise = host.ends_with(".ghe.com")
                || host.starts_with("api.enterprise.")
                || host.starts_with("api.business.");
            let auth = token.header(if enterprise { "token " } else { "Bearer " });
            if env.text(COPILOT_OWN_KEY).is_none() {
                self.auth = auth.clone();
            }
            self.models_auth = Some(auth);
        }
        let interaction = match env.text("GITHUB_RUN_ID") {
            Some(run) => format!("{run}-{}", env.text("GITHUB_RUN_ATTEMPT").unwrap_or("1")),
            None => format!("{:032x}", fastrand::u128(..)),
        };
        self.add_header("copilot-integration-id", "agentic-workflows")?;
        self.add_header("x-initiator", "agent")?;
        self.add_header("x-interaction-id", &interaction)
    }
}

pub(crate) fn settings_of(provider: Provider, settings: &Settings) -> TargetSettings {
    let targets = settings.api_proxy.targets.clone();
    match provider {
        Provider::OpenAi => targets.openai,
        Provider::Anthropic => targets.anthropic,
        Provider::Copilot => targets.copilot,
        Provider::Gemini => TargetSettings {
            host: targets.antigravity.host.or(targets.gemini.host),
            base_path: targets.antigravity.base_path.or(targets.gemini.base_path),
            ..targets.gemini
        },
        Provider::Vertex => targets.vertex,
    }
}

fn key_of(provider: Provider, key: &str) -> String {
    format!("apiProxy.targets.{}.{key}", provider.name())
}

fn header_name(provider: Provider, key: &str, name: &str) -> Result<HeaderName, Error> {
    let framing = ["host", "connection", "content-length", "transfer-encoding"];
    (HeaderName::try_from(name).ok()).filter(|name| !framing.contains(&name.as_str())).ok_or_else(
        || {
            let problem = format!("{name:?} is not a header that can be set");
            Error::setting(key_of(provider, key), problem)
        },
    )
}

/// Without a key the host's variables are ignored, so that a stray one stops no run.
fn address(
    provider: Provider,
    settings: &Settings,
    env: HostEnv<'_>,
    has_key: bool,
) -> Result<Address, Error> {
    let wanted = settings_of(provider, settings);
    let parse = |source: String, text: &str| {
        Address::parse(text).map_err(|problem| Error::setting(source, problem))
    };
    if let Some(name) = &wanted.base_url_env {
        let url = env
            .text(name)
            .ok_or_else(|| Error::UnsetVariable { setting: "baseUrlEnv", name: name.clone() })?;
        let mut address = parse(format!("${name}"), url)?;
        address.endpoint.confidential = true;
        return Ok(address);
    }

    let variable = |name: &str| Some((format!("${name}"), env.text(name).filter(|_| has_key)?));
    let flag = |suffix: &str| format!("--{}-api-{suffix}", provider.name());
    let prefix = provider.name().to_ascii_uppercase();
    let chosen = (wanted.host.as_deref().map(|host| (flag("target"), host)))
        .or_else(|| variable(&format!("{prefix}_API_TARGET")));
    // A key that the host uses with some other server must not be sent to the provider.
    let inherited = (settings.api_proxy.model_router.base_url.as_deref())
        .filter(|_| provider == Provider::Copilot)
        .map(|url| ("apiProxy.modelRouter.baseUrl".to_owned(), url))
        .or_else(|| variable(provider.facts().url_variables[0]));
    let mut address = match (chosen, inherited) {
        (Some((source, text)), _) => parse(source, text)?,
        (None, Some((source, text))) => {
            let address = parse(source.clone(), text)?;
            let token_only = has_key && env.text(COPILOT_OWN_KEY).is_none();
            if provider == Provider::Copilot && token_only && !address.is_github() {
                let problem = format!("it would be sent a GitHub token; set ${COPILOT_OWN_KEY}");
                return Err(Error::setting(source, problem));
            }
            address
        }
        (None, None) => parse(flag("target"), &default_host(provider, settings, env))?,
    };

    let base_path = (wanted.base_path.as_deref().map(|path| (flag("base-path"), path)))
        .or_else(|| variable(&format!("{prefix}_API_BASE_PATH")));
    if let Some((source, path)) = base_path {
        let url = format!("host/{}", path.trim().trim_start_matches('/'));
        address.base_path = Address::parse(&url)
            .map_err(|_| Error::setting(source, "write a plain path, such as /openai/v1"))?
            .base_path;
    } else if address.base_path.is_empty() && address.endpoint.host == Provider::OpenAi.facts().host
    {
        address.base_path = "/v1".to_owned();
    }
    Ok(address)
}

fn default_host(provider: Provider, settings: &Settings, env: HostEnv<'_>) -> String {
    if provider != Provider::Copilot {
        return provider.facts().host.to_owned();
    }
    match (settings.platform, enterprise_host(env)) {
        (None | Some(Platform::Ghec | Platform::GhecSelfHosted), Some(host))
            if host.ends_with(".ghe.com") =>
        {
            format!("copilot-api.{host}")
        }
        (Some(Platform::Ghes), _) | (None, Some(_)) => "api.enterprise.githubcopilot.com".into(),
        _ => provider.facts().host.to_owned(),
    }
}

/// The host of `$GITHUB_SERVER_URL`, unless that is github.com.
pub(crate) fn enterprise_host(env: HostEnv<'_>) -> Option<String> {
    let server = Address::parse(env.text("GITHUB_SERVER_URL")?).ok()?;
    Some(server.endpoint.host).filter(|host| host != "github.com")
}
