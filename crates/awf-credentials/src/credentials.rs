//! Reads the host's credentials, once, before the run starts.

use std::{collections::BTreeMap, ffi::OsString, path::Path, sync::Arc};

use crate::{
    ApiProxy, ApiProxySettings, Error, Grants, Secret, Settings,
    environment::OTHER_SECRETS,
    meter::Tariff,
    provider::Provider,
    proxy::Aliases,
    scrub::Scrubber,
    secret::HostEnv,
    target::{Target, settings_of},
};

/// The host's secrets, and the checked settings that say where each may go.
#[derive(Clone, Default)]
pub struct Credentials {
    pub(crate) settings: Settings,
    /// The providers that have a key.
    pub(crate) targets: Vec<Target>,
    pub(crate) grants: Arc<Grants>,
    pub(crate) tariff: Tariff,
    pub(crate) aliases: Aliases,
    /// Every value that must stay out of the guest.
    pub(crate) secrets: Vec<Secret>,
    /// The variables that the settings mark as secret.
    pub(crate) withheld: Vec<String>,
}

impl Credentials {
    pub fn new(settings: Settings, host_env: &BTreeMap<OsString, OsString>) -> Result<Self, Error> {
        let env = HostEnv(host_env);
        refuse_unsupported(&settings.api_proxy, env)?;
        let grants = Grants::new(&settings.secrets, env)?;

        let mut targets = Vec::new();
        let mut withheld = Vec::new();
        let mut secrets = Vec::new();
        for provider in Provider::ALL {
            targets.extend(Target::resolve(provider, &settings, env)?);
            withheld.extend(settings_of(provider, &settings).base_url_env);
        }
        secrets.extend(targets.iter().flat_map(|target| target.secrets.clone()));
        secrets.extend(OTHER_SECRETS.iter().filter_map(|name| Secret::new(env.text(name)?)));
        for (name, secret) in grants.secrets() {
            withheld.push(name.to_owned());
            secrets.push(secret.clone());
        }
        Ok(Self {
            tariff: Tariff::new(&settings.api_proxy)?,
            aliases: Aliases::new(&settings.api_proxy)?,
            settings,
            targets,
            grants: Arc::new(grants),
            secrets,
            withheld,
        })
    }

    /// The `--secret` grants.
    pub fn grants(&self) -> Arc<Grants> {
        Arc::clone(&self.grants)
    }

    /// `text` with every credential starred out, for a command line that is to be recorded.
    pub fn redact(&self, text: &str) -> String {
        if (self.secrets.iter()).any(|secret| secret.occurs_in(text.as_bytes())) {
            return Scrubber::masking(&self.secrets).clean_text(text);
        }
        text.to_owned()
    }

    /// Creates `api-proxy-logs/token-usage.jsonl` under `logs_dir`. Starts no thread or task.
    pub fn open(self, logs_dir: &Path) -> Result<ApiProxy, Error> {
        ApiProxy::new(self, &logs_dir.join("api-proxy-logs"))
    }
}

fn refuse_unsupported(settings: &ApiProxySettings, env: HostEnv<'_>) -> Result<(), Error> {
    if settings.auth.is_some() || env.text("AWF_AUTH_TYPE").is_some() {
        return Err(Error::Unsupported {
            what: "OIDC token exchange (apiProxy.auth, $AWF_AUTH_TYPE)",
            instead: "exchange the token first, and put the result in the provider's key variable",
        });
    }
    if settings.anthropic_auto_cache || settings.anthropic_cache_tail_ttl.is_some() {
        return Err(Error::Unsupported {
            what: "rewriting requests for prompt caching (--anthropic-auto-cache, \
                   --anthropic-cache-tail-ttl)",
            instead: "drop the setting, and let the agent send its own cache_control",
        });
    }
    let inert = [
        ("requestedModel", settings.requested_model.is_some()),
        ("logging", settings.logging.is_some()),
        ("diagnostics", settings.diagnostics.is_some()),
    ];
    for (key, _) in inert.into_iter().filter(|(_, given)| *given) {
        tracing::warn!("Ignoring apiProxy.{key}: the API proxy writes only token-usage.jsonl");
    }
    Ok(())
}
