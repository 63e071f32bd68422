//! The five providers, and the fixed facts about each.

use std::net::Ipv4Addr;

/// Where the guest finds the API proxy.
pub const API_PROXY_ADDRESS: Ipv4Addr = Ipv4Addr::new(172, 30, 0, 30);

/// One port for each provider: OpenAI, Anthropic, Copilot, Gemini, Vertex.
pub const API_PROXY_PORTS: [u16; 5] = [10000, 10001, 10002, 10003, 10004];

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Provider {
    OpenAi,
    Anthropic,
    Copilot,
    Gemini,
    Vertex,
}

pub(crate) struct Facts {
    pub(crate) name: &'static str,
    pub(crate) host: &'static str,
    /// The host variables that may hold the key, strongest first.
    pub(crate) keys: &'static [&'static str],
    /// The header that carries the key, and what precedes the key in it.
    pub(crate) auth: (&'static str, &'static str),
    /// The variables from which the provider's clients take their base URL.
    pub(crate) url_variables: &'static [&'static str],
    pub(crate) placeholder_variables: &'static [&'static str],
    pub(crate) placeholder: &'static str,
    pub(crate) models_path: Option<&'static str>,
}

pub(crate) const COPILOT_OWN_KEY: &str = "COPILOT_PROVIDER_API_KEY";
pub(crate) const COPILOT_GITHUB_TOKEN: &str = "COPILOT_GITHUB_TOKEN";

static FACTS: [Facts; 5] = [
    Facts {
        name: "openai",
        host: "api.openai.com",
        keys: &["OPENAI_API_KEY"],
        auth: ("authorization", "Bearer "),
        url_variables: &["OPENAI_BASE_URL"],
        placeholder_variables: &["OPENAI_API_KEY", "CODEX_API_KEY"],
        placeholder: "sk-placeholder-for-api-proxy",
        models_path: Some("/v1/models"),
    },
    Facts {
        name: "anthropic",
        host: "api.anthropic.com",
        keys: &["ANTHROPIC_API_KEY"],
        auth: ("x-api-key", ""),
        url_variables: &["ANTHROPIC_BASE_URL"],
        placeholder_variables: &["ANTHROPIC_AUTH_TOKEN"],
        placeholder: "sk-ant-placeholder-key-for-credential-isolation",
        models_path: Some("/v1/models"),
    },
    Facts {
        name: "copilot",
        host: "api.githubcopilot.com",
        keys: &[COPILOT_OWN_KEY, COPILOT_GITHUB_TOKEN],
        auth: ("authorization", "Bearer "),
        url_variables: &["COPILOT_PROVIDER_BASE_URL", "COPILOT_API_URL"],
        placeholder_variables: &["COPILOT_TOKEN", COPILOT_OWN_KEY, COPILOT_GITHUB_TOKEN],
        placeholder: "ghu_aaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaaa",
        models_path: Some("/models"),
    },
    Facts {
        name: "gemini",
        host: "generativelanguage.googleapis.com",
        keys: &["GEMINI_API_KEY"],
        auth: ("x-goog-api-key", ""),
        url_variables: &["GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE_URL"],
        placeholder_variables: &["GEMINI_API_KEY"],
        placeholder: "gemini-api-key-placeholder-for-credential-isolation",
        models_path: Some("/v1beta/models"),
    },
    Facts {
        name: "vertex",
        host: "aiplatform.googleapis.com",
        keys: &["GOOGLE_API_KEY"],
        auth: ("x-goog-api-key", ""),
        url_variables: &["GOOGLE_VERTEX_BASE_URL"],
        placeholder_variables: &["GOOGLE_API_KEY"],
        placeholder: "google-api-key-placeholder-for-credential-isolation",
        models_path: None,
    },
];

impl Provider {
    pub(crate) const ALL: [Self; 5] =
        [Self::OpenAi, Self::Anthropic, Self::Copilot, Self::Gemini, Self::Vertex];

    pub(crate) fn at_port(port: u16) -> Option<Self> {
        Self::ALL.into_iter().find(|each| each.port() == port)
    }

    /// Whether the API proxy takes a key from this host variable.
    pub(crate) fn reads_key(variable: &str) -> bool {
        FACTS.iter().any(|facts| facts.keys.contains(&variable))
    }

    pub(crate) fn facts(self) -> &'static Facts {
        &FACTS[self as usize]
    }

    pub(crate) fn name(self) -> &'static str {
        self.facts().name
    }

    pub(crate) fn port(self) -> u16 {
        API_PROXY_PORTS[self as usize]
    }

    pub(crate) fn base_url(self) -> String {
        format!("http://{API_PROXY_ADDRESS}:{}", self.port())
    }

    pub(crate) fn is_google(self) -> bool {
        matches!(self, Self::Gemini | Self::Vertex)
    }
}
