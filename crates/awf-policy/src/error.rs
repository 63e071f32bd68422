/// Input that cannot become part of a policy. Offending text is quoted with escapes, so a message
/// is safe to print.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("Invalid host {text:?}: {why}")]
    Host { text: String, why: &'static str },
    #[error("Invalid domain {text:?}: {why}")]
    Rule { text: String, why: &'static str },
    #[error("Invalid URL {text:?}: {why}")]
    Url { text: String, why: &'static str },
    #[error("Invalid URL pattern {text:?}: {why}")]
    UrlRule { text: String, why: &'static str },
    #[error("Invalid peer {text:?}: {why}")]
    Peer { text: String, why: &'static str },
    #[error("Invalid port {0:?}: give a number from 1 to 65535, or a range such as 3000-3010")]
    Port(String),
    #[error("Invalid address range {0:?}: give an address or a CIDR range such as 10.0.0.0/8")]
    Range(String),
    #[error(
        "Port {0} is blocked for security reasons: --allow-host-ports would open it on every \
         allowed domain. Use --allow-host-service-ports {0} for a service on this machine, or \
         --allow-domains HOST:{0} for one remote host"
    )]
    DangerousPort(u16),
    #[error("--allow-host-ports requires --enable-host-access")]
    HostPortsWithoutAccess,
    #[error("--allow-urls requires --ssl-bump: without it the paths of HTTPS requests are hidden")]
    UrlsWithoutInterception,
    #[error("line {line}")]
    Line {
        line: usize,
        #[source]
        source: Box<Error>,
    },
    #[error(
        "a ruleset is YAML, spaced with plain spaces and without a code fence, that has `version: 1` \
         and `rules`, a list of `domain` entries"
    )]
    Ruleset(#[source] Box<crate::YamlError>),
    #[error("ruleset version {0:?} is not supported: use `version: 1`")]
    RulesetVersion(String),
}
