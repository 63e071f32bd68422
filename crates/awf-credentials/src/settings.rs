//! What the operator asked for, in the shape of the config file.

use std::{collections::BTreeMap, num::NonZeroU64, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// Everything that [`Credentials::new`](crate::Credentials::new) needs besides the environment.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    pub api_proxy: ApiProxySettings,
    pub rate_limiting: RateLimiting,
    /// `--secret` values: `NAME@host[:port][,host...]`.
    pub secrets: Vec<String>,
    /// Taken from `$GITHUB_SERVER_URL` when absent.
    pub platform: Option<Platform>,
    /// The run's time limit, which budget warnings count down to.
    pub agent_timeout: Option<Duration>,
}

/// Declares a config section: camelCase keys, all optional, unknown ones refused.
macro_rules! section {
    ($($item:item)*) => {$(
        #[derive(Clone, Debug, Default, Deserialize, Serialize, schemars::JsonSchema)]
        #[serde(default, deny_unknown_fields, rename_all = "camelCase")]
        $item
    )*};
}

section! {
    /// The `apiProxy` section.
    pub struct ApiProxySettings {
        pub enabled: Option<bool>,
        pub targets: Targets,
        pub model_router: ModelRouter,
        /// Globs of paths to forward besides inference, token counts and model lists.
        pub allow_paths: Vec<String>,
        /// Globs of paths never to forward.
        pub block_paths: Vec<String>,
        pub provider_fetch: Option<ProviderFetch>,
        /// Whether the provider's own web search may be used. On unless `false`.
        pub web_search: Option<bool>,

        pub max_turns: Option<NonZeroU64>,
        /// The older name of `max_turns`, which beats it.
        pub max_runs: Option<NonZeroU64>,
        pub max_effective_tokens: Option<NonZeroU64>,
        pub max_ai_credits: Option<f64>,
        pub max_cache_misses: Option<NonZeroU64>,
        pub max_permission_denied: Option<NonZeroU64>,
        pub enable_token_steering: bool,

        pub model_multipliers: BTreeMap<String, f64>,
        pub default_model_multiplier: Option<f64>,
        pub max_model_multiplier_cap: Option<f64>,
        /// Prices, as `<provider>.models.<model>.cost.{input,output,cache_read,cache_write}`.
        pub providers: BTreeMap<String, Value>,
        pub default_ai_credits_pricing: Option<Pricing>,

        pub allowed_models: Option<Vec<String>>,
        pub disallowed_models: Vec<String>,
        /// Aliases: a name, and the `provider/glob` patterns or other aliases it stands for.
        pub models: BTreeMap<String, Vec<String>>,
        pub model_fallback: ModelFallback,
        pub requested_model: Option<String>,

        pub anthropic_auto_cache: bool,
        pub anthropic_cache_tail_ttl: Option<String>,
        pub auth: Option<Value>,
        pub logging: Option<Value>,
        pub diagnostics: Option<Value>,
    }

    /// Where each provider's requests go.
    pub struct Targets {
        pub openai: TargetSettings,
        pub anthropic: TargetSettings,
        pub copilot: TargetSettings,
        pub gemini: TargetSettings,
        pub vertex: TargetSettings,
        /// Another name for `gemini`, whose host and base path it beats.
        pub antigravity: TargetSettings,
    }

    /// One provider's upstream.
    pub struct TargetSettings {
        /// `host`, `host:port` or a URL.
        pub host: Option<String>,
        pub base_path: Option<String>,
        /// A header to carry the bare key, in place of the provider's own.
        pub auth_header: Option<String>,
        /// A host variable that holds the URL, which is then kept out of logs and the guest.
        pub base_url_env: Option<String>,
        pub extra_headers: BTreeMap<String, String>,
        pub extra_body_fields: BTreeMap<String, String>,
        /// Sent as the `x-session-id` header and the `session_id` body field.
        pub session_id: Option<String>,
    }

    /// The upstream of Copilot CLI when it runs on the operator's own key.
    pub struct ModelRouter {
        pub provider_type: Option<String>,
        pub base_url: Option<String>,
    }

    /// What happens to an alias that matches no model.
    pub struct ModelFallback {
        /// On unless `false`.
        pub enabled: Option<bool>,
        pub strategy: Option<FallbackStrategy>,
        pub exclude_engines: Vec<String>,
    }

    /// The `rateLimiting` section. Limits count for each provider apart.
    pub struct RateLimiting {
        /// On once a limit is given, unless `false`.
        pub enabled: Option<bool>,
        pub requests_per_minute: Option<NonZeroU64>,
        pub requests_per_hour: Option<NonZeroU64>,
        pub bytes_per_minute: Option<NonZeroU64>,
    }
}

/// Which hosts a request may have the provider contact.
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize, schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum ProviderFetch {
    /// Those that the guest may reach itself.
    #[default]
    Allowlist,
    Any,
    None,
}

/// How a model is chosen for an alias that matches none.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FallbackStrategy {
    /// The provider's model of median price.
    MiddlePower,
}

/// Dollars for a million tokens.
#[derive(Clone, Copy, Debug, Deserialize, Serialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Pricing {
    pub input: f64,
    pub output: f64,
    /// A tenth of `input` when absent.
    pub cached_input: Option<f64>,
    /// The same as `input` when absent.
    pub cache_write: Option<f64>,
}

/// The kind of GitHub deployment, which decides where Copilot's API is.
#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize, schemars::JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub enum Platform {
    #[serde(rename = "github.com")]
    GitHub,
    Ghes,
    Ghec,
    GhecSelfHosted,
}
