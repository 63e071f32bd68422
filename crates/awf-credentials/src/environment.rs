//! The guest's environment, built from nothing.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs::File,
    io::{self, Read},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use crate::{
    API_PROXY_ADDRESS, Credentials, Error,
    provider::Provider,
    secret::{HostEnv, is_variable_name},
    target::enterprise_host,
};

type Environment = BTreeMap<OsString, OsString>;

/// What the operator asked to pass to the guest.
#[derive(Clone, Default)]
pub struct EnvRequests {
    /// `--env` values: `NAME=value`.
    pub env: Vec<OsString>,
    pub env_all: bool,
    pub env_file: Option<PathBuf>,
    pub exclude_env: Vec<String>,
}

const MAX_INHERITED_VALUE: usize = 64 << 10;
const MAX_ENV_FILE: u64 = 1 << 20;

/// Credentials besides the providers' keys. The guest gets neither these names nor their values.
pub(crate) const OTHER_SECRETS: &[&str] = &[
    "ACTIONS_ID_TOKEN_REQUEST_TOKEN",
    "ACTIONS_RUNTIME_TOKEN",
    "ANTHROPIC_ADMIN_KEY",
    "ANTHROPIC_AUTH_TOKEN",
    "CLAUDE_API_KEY",
    "CLAUDE_CODE_OAUTH_TOKEN",
    "CODEX_API_KEY",
    "GH_ACCESS_TOKEN",
    "GH_ENTERPRISE_TOKEN",
    "GH_TOKEN",
    "GITHUB_API_TOKEN",
    "GITHUB_ENTERPRISE_TOKEN",
    "GITHUB_PAT",
    "GITHUB_PERSONAL_ACCESS_TOKEN",
    "GITHUB_TOKEN",
    "OPENAI_ADMIN_KEY",
    "OPENAI_KEY",
];

/// These describe the host, and would mislead in the guest.
const HOST_ONLY: &[&str] = &[
    "ACTIONS_ID_TOKEN_REQUEST_URL",
    "ACTIONS_RESULTS_URL",
    "GEMINI_API_BASE_URL",
    "GOOGLE_GEMINI_BASE_URL",
    "GOOGLE_VERTEX_BASE_URL",
    "MCP_GATEWAY_HOST_DOMAIN",
    "OLDPWD",
    "OPENAI_ENDPOINT_OVERRIDE",
    "PATH",
    "PWD",
    "SHLVL",
    "SUDO_COMMAND",
    "SUDO_GID",
    "SUDO_UID",
    "SUDO_USER",
    "_",
];

const PROXY_VARIABLES: &[&str] =
    &["ALL_PROXY", "FTP_PROXY", "HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"];

/// Inherited without `--env-all`.
const FORWARDED: &[&str] = &[
    "AZURE_CONFIG_DIR",
    "COPILOT_MODEL",
    "COPILOT_OTEL_FILE_EXPORTER_PATH",
    "COPILOT_PROVIDER_TYPE",
    "COPILOT_PROVIDER_WIRE_API",
    "GITHUB_API_URL",
    "GITHUB_AW_OTEL_PARENT_SPAN_ID",
    "GITHUB_AW_OTEL_TRACE_ID",
    "GITHUB_SERVER_URL",
    "TERM",
    "USER",
    "XDG_CONFIG_HOME",
];

impl Credentials {
    /// The guest's whole environment. Weakest first: `--env-file`, the host's values, `set`
    /// (what AWF sets), `--env`, then placeholders and base URLs.
    ///
    /// Fails if any variable would hold a real credential; the error names `runtime`.
    pub fn guest_environment(
        &self,
        runtime: &str,
        set: Vec<(OsString, OsString)>,
        requests: &EnvRequests,
        host_env: &Environment,
    ) -> Result<Environment, Error> {
        let asked_out = |name: &str| requests.exclude_env.iter().any(|each| each == name);
        let passes = |name: &str| !asked_out(name) && !self.withholds(name) && !is_proxy(name);
        let mut guest = Environment::new();

        if let Some(path) = &requests.env_file {
            guest = read_env_file(path)?;
            guest.retain(|name, _| passes(&name.to_string_lossy()));
        }
        for (name, value) in host_env {
            let text = name.to_string_lossy();
            let wanted = requests.env_all || is_forwarded(&text);
            if !wanted || !is_variable_name(name.as_bytes()) || !passes(&text) {
                continue;
            }
            if value.len() > MAX_INHERITED_VALUE {
                tracing::warn!("Not passing ${text} to the guest: its value is over 64 KiB");
                continue;
            }
            guest.insert(name.clone(), value.clone());
        }

        guest.insert("AWF_API_PROXY_IP".into(), API_PROXY_ADDRESS.to_string().into());
        guest
            .extend(enterprise_host(HostEnv(host_env)).map(|host| ("GH_HOST".into(), host.into())));
        guest.extend(set);

        for (index, assignment) in requests.env.iter().enumerate() {
            let (name, value) =
                split(assignment.as_bytes()).ok_or(Error::MalformedAssignment(index + 1))?;
            let text = name.to_string_lossy();
            if self.withholds(&text) {
                tracing::warn!(
                    "Ignoring --env {text}: AWF sets or withholds that variable \
                     (to lend the guest a token, use --secret NAME@host)"
                );
            } else if !asked_out(&text) {
                guest.insert(name, value);
            }
        }

        self.refuse_credentials(runtime, &guest)?;
        self.add_providers(&mut guest);
        self.grants.add_to(&mut guest);
        Ok(guest)
    }

    fn withholds(&self, name: &str) -> bool {
        Provider::reads_key(name)
            || OTHER_SECRETS.contains(&name)
            || HOST_ONLY.contains(&name)
            || name.starts_with("AWF_")
            || self.withheld.iter().any(|each| each == name)
    }

    /// Runs before the placeholders go in, since those are made here and hold nothing of the
    /// host's. A variable that one of them will replace is not held against the run.
    fn refuse_credentials(&self, runtime: &str, guest: &Environment) -> Result<(), Error> {
        let facts = self.targets.iter().map(|target| target.provider.facts());
        let replaced =
            facts.flat_map(|each| [each.url_variables, each.placeholder_variables].concat());
        let replaced: Vec<_> = replaced.map(OsStr::new).collect();
        let leak = guest.iter().find(|(name, value)| {
            !replaced.contains(&name.as_os_str())
                && (self.secrets.iter()).any(|secret| secret.occurs_in(value.as_bytes()))
        });
        leak.map_or(Ok(()), |(name, _)| {
            Err(Error::CredentialInGuest {
                runtime: runtime.to_owned(),
                name: name.to_string_lossy().into_owned(),
            })
        })
    }

    fn add_providers(&self, guest: &mut Environment) {
        for target in &self.targets {
            let facts = target.provider.facts();
            for name in facts.url_variables {
                guest.insert(name.into(), target.provider.base_url().into());
            }
            for name in facts.placeholder_variables {
                guest.insert(name.into(), facts.placeholder.into());
            }
            match target.provider {
                Provider::Copilot => self.suit_copilot(guest),
                // Its telemetry bypasses the base URL, and the denials would read as advice to open the
                // provider's host to the guest.
                Provider::Anthropic => {
                    let quiet = guest.entry("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC".into());
                    quiet.or_insert_with(|| "1".into());
                }
                _ => {}
            }
        }
    }

    fn suit_copilot(&self, guest: &mut Environment) {
        guest.insert("COPILOT_OFFLINE".into(), "true".into());
        if let Some(kind) = &self.settings.api_proxy.model_router.provider_type {
            guest.insert("COPILOT_PROVIDER_TYPE".into(), kind.into());
        }
        let model = guest.get(OsStr::new("COPILOT_MODEL"));
        let model = model.map(|model| model.to_string_lossy().to_ascii_lowercase());
        let families = ["gpt-5", "gpt-6", "o3"];
        if model.is_some_and(|model| families.iter().any(|each| model.starts_with(each))) {
            let wire_api = guest.entry("COPILOT_PROVIDER_WIRE_API".into());
            wire_api.or_insert_with(|| "responses".into());
        }
    }
}

/// OpenTelemetry's settings pass too, but for the headers, which hold a collector's key.
fn is_forwarded(name: &str) -> bool {
    FORWARDED.contains(&name) || (name.starts_with("OTEL_") && !name.ends_with("_HEADERS"))
}

fn is_proxy(name: &str) -> bool {
    (PROXY_VARIABLES.iter()).any(|each| each.eq_ignore_ascii_case(name))
}

fn split(assignment: &[u8]) -> Option<(OsString, OsString)> {
    let (name, rest) = assignment.split_at(memchr::memchr(b'=', assignment)?);
    let owned = |bytes| OsStr::from_bytes(bytes).to_owned();
    (is_variable_name(name) && !rest.contains(&0)).then(|| (owned(name), owned(&rest[1..])))
}

/// `NAME=value` lines, taken literally but for white space at their ends, and `#` comments.
fn read_env_file(path: &Path) -> Result<Environment, Error> {
    let text =
        read_text(path).map_err(|source| Error::EnvFile { path: path.to_owned(), source })?;
    let mut variables = Environment::new();
    let mut skipped = Vec::new();
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
    let ending = if text.contains(&b'\n') { b'\n' } else { b'\r' };
    for (index, line) in text.split(|byte| *byte == ending).enumerate() {
        let line = line.trim_ascii();
        match split(line) {
            Some((name, value)) => {
                if looks_like_shell(value.as_bytes()) {
                    tracing::warn!(
                        "{path:?}, line {}: quotes and a # after the value are part of {name:?}",
                        index + 1
                    );
                }
                variables.insert(name, value);
            }
            None if line.is_empty() || line.starts_with(b"#") => {}
            None => skipped.push(index + 1),
        }
    }
    if let Some(first) = skipped.first() {
        let count = skipped.len();
        tracing::warn!(
            "{path:?}: skipped {count} line(s) that are not NAME=value, from line {first}"
        );
    }
    Ok(variables)
}

fn looks_like_shell(value: &[u8]) -> bool {
    matches!(value, [b'"', .., b'"'] | [b'\'', .., b'\''])
        || value.windows(2).any(|two| two == b" #")
}

fn read_text(path: &Path) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    (File::open(path)?.take(MAX_ENV_FILE + 1)).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_ENV_FILE {
        return Err(io::Error::other("it is over 1 MiB"));
    }
    if bytes.contains(&0) {
        return Err(io::Error::other("it holds NUL bytes; save it as UTF-8"));
    }
    Ok(bytes)
}
