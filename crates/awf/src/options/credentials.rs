//! Credentials, the API proxy and the guest's environment.

use super::{Options, section};
use crate::host::Host;
use anyhow::{Context, Result};
use awf_credentials::{
    ApiProxySettings, Credentials, EnvRequests, Settings, TargetSettings, Targets,
};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use serde::{Deserialize, Serialize};
use std::io::Write;
use std::marker::PhantomData;
use std::num::NonZeroU64;
use std::path::PathBuf;
use std::time::Duration;

pub type ApiProxy = Flagged<ApiProxySettings, ApiProxyFlags>;
pub type RateLimiting = Flagged<awf_credentials::RateLimiting, RateFlags>;

/// A config `Section` whose `Flags` have another shape than its keys.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(transparent)]
#[schemars(bound = "Section: schemars::JsonSchema", rename = "{Section}")]
pub struct Flagged<Section, Flags>(pub Section, #[serde(skip)] PhantomData<Flags>);

impl<Section: From<Flags>, Flags: Args> FromArgMatches for Flagged<Section, Flags> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(Flags::from_arg_matches(matches)?.into(), PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|parsed| *self = parsed)
    }
}

impl<Section: From<Flags>, Flags: Args> Args for Flagged<Section, Flags> {
    fn augment_args(command: Command) -> Command {
        Flags::augment_args(command)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Flags::augment_args_for_update(command)
    }
}

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Model providers")]
pub struct ApiProxyFlags {
    /// Send OpenAI requests to this host, host:port or URL
    #[arg(long, value_name = "URL", hide_short_help = true)]
    openai_api_target: Option<String>,

    /// Put this before the path of each OpenAI request
    #[arg(long, value_name = "PATH", hide_short_help = true)]
    openai_api_base_path: Option<String>,

    /// Send the bare OpenAI key in this header
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    openai_api_auth_header: Option<String>,

    /// Take the OpenAI target from this variable, and keep it out of logs and the guest
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    openai_base_url_env: Option<String>,

    /// Send Anthropic requests to this host, host:port or URL
    #[arg(long, value_name = "URL", hide_short_help = true)]
    anthropic_api_target: Option<String>,

    /// Put this before the path of each Anthropic request
    #[arg(long, value_name = "PATH", hide_short_help = true)]
    anthropic_api_base_path: Option<String>,

    /// Send the bare Anthropic key in this header
    #[arg(long, value_name = "NAME", hide_short_help = true)]
    anthropic_api_auth_header: Option<String>,

    /// Send Copilot requests to this host, host:port or URL
    #[arg(long, value_name = "URL", hide_short_help = true)]
    copilot_api_target: Option<String>,

    /// Send Gemini requests to this host, host:port or URL
    #[arg(long, value_name = "URL", hide_short_help = true)]
    gemini_api_target: Option<String>,

    /// Put this before the path of each Gemini request
    #[arg(long, value_name = "PATH", hide_short_help = true)]
    gemini_api_base_path: Option<String>,

    /// Send Vertex requests to this host, host:port or URL
    #[arg(long, value_name = "URL", hide_short_help = true)]
    vertex_api_target: Option<String>,

    /// Put this before the path of each Vertex request
    #[arg(long, value_name = "PATH", hide_short_help = true)]
    vertex_api_base_path: Option<String>,

    /// Refuse model requests once this many US cents are spent, at list prices
    #[arg(long, value_name = "CENTS")]
    max_ai_credits: Option<Weight>,

    /// Refuse model requests after this many
    #[arg(long, value_name = "N")]
    max_turns: Option<NonZeroU64>,

    /// Refuse model requests after this many in a row have missed the prompt cache
    #[arg(long, value_name = "N", hide_short_help = true)]
    max_cache_misses: Option<NonZeroU64>,

    /// Refuse model requests after the provider has denied this many
    #[arg(long, value_name = "N", hide_short_help = true)]
    max_permission_denied: Option<NonZeroU64>,

    /// Weigh each model's tokens
    #[arg(long, value_name = "MODEL:N", hide_short_help = true)]
    #[arg(value_delimiter = ',', value_parser = model_weight)]
    max_model_multiplier: Vec<(String, Weight)>,

    /// Refuse models that weigh more than this
    #[arg(long, value_name = "N", hide_short_help = true)]
    max_model_multiplier_cap: Option<Weight>,

    /// Tell the model when its budget or its time is nearly spent
    #[arg(long, hide_short_help = true)]
    enable_token_steering: bool,

    #[arg(long, hide = true)]
    anthropic_auto_cache: bool,

    #[arg(long, hide = true)]
    anthropic_cache_tail_ttl: Option<String>,
}

/// A finite number above zero. Any other would pass through JSON as if it had not been given.
#[derive(Clone, Copy, Debug)]
struct Weight(f64);

impl std::str::FromStr for Weight {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = text.trim().parse().ok().filter(|n: &f64| n.is_finite() && *n > 0.0);
        number.map(Self).ok_or("give a number above zero")
    }
}

fn model_weight(text: &str) -> Result<(String, Weight), &'static str> {
    let parts = text.trim().rsplit_once(':').filter(|(model, _)| !model.is_empty());
    let (model, weight) = parts.ok_or("write MODEL:NUMBER, as in gpt-5-pro:12")?;
    Ok((model.trim().to_owned(), weight.parse()?))
}

impl From<ApiProxyFlags> for ApiProxySettings {
    fn from(flags: ApiProxyFlags) -> Self {
        let target = |host, base_path, auth_header| TargetSettings {
            host,
            base_path,
            auth_header,
            ..TargetSettings::default()
        };
        let openai = target(
            flags.openai_api_target,
            flags.openai_api_base_path,
            flags.openai_api_auth_header,
        );
        let multipliers = flags.max_model_multiplier.into_iter();
        Self {
            targets: Targets {
                openai: TargetSettings { base_url_env: flags.openai_base_url_env, ..openai },
                anthropic: target(
                    flags.anthropic_api_target,
                    flags.anthropic_api_base_path,
                    flags.anthropic_api_auth_header,
                ),
                copilot: target(flags.copilot_api_target, None, None),
                // Of Gemini's two names in a config file this is the stronger, as a flag must be.
                antigravity: target(flags.gemini_api_target, flags.gemini_api_base_path, None),
                gemini: TargetSettings::default(),
                vertex: target(flags.vertex_api_target, flags.vertex_api_base_path, None),
            },
            max_ai_credits: flags.max_ai_credits.map(|credits| credits.0),
            max_turns: flags.max_turns,
            max_cache_misses: flags.max_cache_misses,
            max_permission_denied: flags.max_permission_denied,
            model_multipliers: multipliers.map(|(model, weight)| (model, weight.0)).collect(),
            max_model_multiplier_cap: flags.max_model_multiplier_cap.map(|cap| cap.0),
            enable_token_steering: flags.enable_token_steering,
            anthropic_auto_cache: flags.anthropic_auto_cache,
            anthropic_cache_tail_ttl: flags.anthropic_cache_tail_ttl,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, Default, Args)]
#[command(next_help_heading = "Model providers")]
pub struct RateFlags {
    /// Requests a minute to each provider
    #[arg(long, value_name = "N", hide_short_help = true)]
    rate_limit_rpm: Option<NonZeroU64>,

    /// Requests an hour to each provider
    #[arg(long, value_name = "N", hide_short_help = true)]
    rate_limit_rph: Option<NonZeroU64>,

    /// Request bytes a minute to each provider
    #[arg(long, value_name = "N", hide_short_help = true)]
    rate_limit_bytes_pm: Option<NonZeroU64>,
}

impl From<RateFlags> for awf_credentials::RateLimiting {
    fn from(flags: RateFlags) -> Self {
        let any = flags.rate_limit_rpm.or(flags.rate_limit_rph).or(flags.rate_limit_bytes_pm);
        Self {
            enabled: any.map(|_| true),
            requests_per_minute: flags.rate_limit_rpm,
            requests_per_hour: flags.rate_limit_rph,
            bytes_per_minute: flags.rate_limit_bytes_pm,
        }
    }
}

section! {
    #[command(next_help_heading = "Environment and credentials")]
    pub struct Environment {
        /// Allow HOSTS, and give the guest a placeholder for $NAME that is real only toward them
        #[arg(long = "secret", value_name = "NAME@HOSTS")]
        pub secrets: Vec<String>,

        /// Set a variable in the guest
        #[arg(short, long, value_name = "NAME=VALUE")]
        pub env: Vec<String>,

        /// Pass on this shell's variables, but for the credentials that AWF knows
        #[arg(long)]
        pub env_all: bool,

        /// Set variables from a file of NAME=VALUE lines
        #[arg(long, value_name = "FILE", hide_short_help = true)]
        pub env_file: Option<PathBuf>,

        /// Keep a variable from the guest
        #[arg(long, value_name = "NAME", value_delimiter = ',', hide_short_help = true)]
        pub exclude_env: Vec<String>,
    }
}

/// The `platform` section.
#[derive(Clone, Debug, Default, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Platform {
    r#type: Option<awf_credentials::Platform>,
}

pub fn credentials(options: &Options, host: &Host) -> Result<Credentials> {
    let minutes = options.container.agent_timeout;
    let settings = Settings {
        api_proxy: options.api_proxy.0.clone(),
        rate_limiting: options.rate_limiting.0.clone(),
        secrets: options.environment.secrets.clone(),
        platform: options.platform.r#type,
        agent_timeout: minutes.map(|minutes| Duration::from_mins(minutes.get().into())),
    };
    Ok(Credentials::new(settings, &host.environment)?)
}

pub fn requests(options: &Options) -> EnvRequests {
    let wanted = &options.environment;
    EnvRequests {
        env: wanted.env.iter().map(Into::into).collect(),
        env_all: wanted.env_all,
        env_file: wanted.env_file.clone(),
        exclude_env: wanted.exclude_env.iter().map(|name| name.trim().to_owned()).collect(),
    }
}

/// `--reflect`: prints what `/reflect` would say at the start of a run.
pub fn reflect(options: &Options, host: &Host) -> Result<u8> {
    let logs = tempfile::tempdir().context("cannot create a temporary directory")?;
    let page = credentials(options, host)?.open(logs.path())?.reflect();
    writeln!(std::io::stdout(), "{page:#}")?;
    Ok(0)
}
