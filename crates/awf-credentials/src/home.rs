//! Configuration for the agents that variables alone do not point at the API proxy.

use std::path::PathBuf;

use serde_json::json;

use crate::{Credentials, provider::Provider, target::Target};

/// A file to put in the guest's private home. It holds no secret.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct HomeFile {
    /// Relative to the home.
    pub path: PathBuf,
    pub mode: u32,
    pub bytes: Vec<u8>,
}

impl Credentials {
    /// The files that Codex and Gemini CLI need, for the providers that have a key.
    pub fn home_files(&self) -> Vec<HomeFile> {
        let target = |provider| self.targets.iter().find(|each| each.provider == provider);
        let google = target(Provider::Gemini).or(target(Provider::Vertex));
        let files = [
            (".codex/config.toml", target(Provider::OpenAi).map(codex)),
            (".gemini/settings.json", google.map(gemini)),
        ];
        let files = files.into_iter().filter_map(|(path, text)| {
            Some(HomeFile { path: path.into(), mode: 0o600, bytes: text?.into_bytes() })
        });
        files.collect()
    }
}

/// Codex ignores `$OPENAI_BASE_URL`, and adds no `/v1` of its own.
fn codex(target: &Target) -> String {
    let mut url = target.provider.base_url();
    if target.address.base_path.is_empty() {
        url.push_str("/v1");
    }
    format!(
        r#"model_provider = "awf"

[model_providers.awf]
name = "AWF API proxy"
base_url = "{url}"
env_key = "OPENAI_API_KEY"

[features]
plugins = false

[analytics]
enabled = false
"#
    )
}

/// Gemini CLI exits unless a way to authenticate has been chosen.
fn gemini(target: &Target) -> String {
    let method = match target.provider {
        Provider::Vertex => "vertex-ai",
        _ => "gemini-api-key",
    };
    let settings = json!({
        "security": {"auth": {"selectedType": method}},
        "privacy": {"usageStatisticsEnabled": false},
    });
    format!("{settings:#}\n")
}
