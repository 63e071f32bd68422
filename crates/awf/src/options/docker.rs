//! The original AWF's settings that mean nothing without Docker. None of them restricts the agent.

use super::{Options, section};
use serde_json::Value;

section! {
    pub struct Docker {
        #[arg(short = 'b', long, hide = true)]
        pub build_local: bool,
        #[arg(long, hide = true)]
        pub skip_pull: bool,
        #[arg(long, hide = true)]
        pub agent_image: Option<String>,
        #[arg(long, hide = true)]
        pub image_registry: Option<String>,
        #[arg(long, hide = true)]
        pub image_tag: Option<String>,
        #[arg(long, hide = true)]
        pub docker_host: Option<String>,
        #[arg(skip)]
        pub images: Option<Value>,
        #[arg(skip)]
        pub runner_tool_cache_path: Option<String>,
    }
}

/// The keys that the original has under `container`.
pub const KEYS: [&str; 8] = [
    "buildLocal",
    "skipPull",
    "agentImage",
    "imageRegistry",
    "imageTag",
    "dockerHost",
    "images",
    "runnerToolCachePath",
];

pub fn mention_ignored(options: &Options) {
    let settings = serde_json::to_value(&options.docker).unwrap_or_default();
    let mut given: Vec<_> =
        KEYS.into_iter().filter(|key| !settings[key].is_null() && settings[key] != false).collect();
    given.extend(options.chroot.as_ref().map(|_| "chroot"));
    given.extend(options.logging.session_state_dir.as_ref().map(|_| "sessionStateDir"));
    if !given.is_empty() {
        tracing::debug!("Ignored, since they concern Docker: {}", given.join(", "));
    }
}
