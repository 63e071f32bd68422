//! Finds a peer that is given by a container's name.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::Ipv4Addr;
use std::process::{Command, Stdio};

use awf_policy::Peer;
use serde::Deserialize;

use crate::Error;
use crate::logs::printable;

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Container {
    network_settings: NetworkSettings,
    config: ContainerConfig,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NetworkSettings {
    networks: Option<BTreeMap<String, Network>>,
}

#[derive(Deserialize)]
struct Network {
    #[serde(rename = "IPAddress")]
    address: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct ContainerConfig {
    /// Keyed as `8080/tcp`.
    exposed_ports: Option<BTreeMap<String, serde::de::IgnoredAny>>,
}

/// Reads one value of `--topology-attach`. Docker is asked only if it gives no address.
pub fn find_peer(value: &str) -> Result<Vec<Peer>, Error> {
    if value.contains('=') {
        return Ok(vec![value.parse()?]);
    }
    value.parse::<awf_policy::Host>()?;
    let unknown = |why: String| Error::Container { name: value.into(), why };
    let mut docker = docker(std::env::vars_os());
    docker.args(["container", "inspect", "--", value]).stdin(Stdio::null());
    let output = docker.output().map_err(|error| unknown(format!("cannot run docker: {error}")))?;
    if !output.status.success() {
        return Err(unknown(printable(String::from_utf8_lossy(&output.stderr).trim())));
    }
    let [container] = serde_json::from_slice(&output.stdout)
        .map_err(|error| unknown(format!("docker's answer is unreadable: {error}")))?;
    let places = places(container);
    if places.is_empty() {
        return Err(unknown("it has no address, and exposes no port on the host's network".into()));
    }
    places.iter().map(|place| Ok(format!("{value}={place}").parse()?)).collect()
}

/// Docker gets only the variables that lead it to its daemon, and so none of the host's keys.
fn docker(variables: impl IntoIterator<Item = (OsString, OsString)>) -> Command {
    let is_needed = |name: &str| {
        matches!(name, "PATH" | "HOME" | "XDG_RUNTIME_DIR") || name.starts_with("DOCKER_")
    };
    let needed = variables.into_iter().filter(|(name, _)| name.to_str().is_some_and(is_needed));
    let mut docker = Command::new("docker");
    docker.env_clear().envs(needed);
    docker
}

fn places(container: Container) -> Vec<String> {
    let networks = container.network_settings.networks.unwrap_or_default();
    if let Some(address) = networks.values().find_map(|n| n.address.parse::<Ipv4Addr>().ok()) {
        return vec![address.to_string()];
    }
    // It shares the host's loopback with every other service, so only its own ports are granted.
    let exposed = container.config.exposed_ports.filter(|_| networks.contains_key("host"));
    let ports = exposed.iter().flat_map(BTreeMap::keys).filter_map(|key| key.strip_suffix("/tcp"));
    ports.map(|port| format!("127.0.0.1:{port}")).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    #[test]
    fn a_container_is_at_its_address_or_on_its_own_ports_of_the_host() {
        let places = |network: &str, address: &str| {
            let container = json!({
                "NetworkSettings": {"Networks": {network: {"IPAddress": address}}},
                "Config": {"ExposedPorts": {"8080/tcp": {}, "53/udp": {}}},
            });
            super::places(serde_json::from_value(container).unwrap())
        };
        assert_eq!(places("bridge", "172.17.0.2"), ["172.17.0.2"]);
        assert_eq!(places("host", ""), ["127.0.0.1:8080"]);
        assert!(places("bridge", "").is_empty());
    }

    #[test]
    fn docker_inherits_no_keys() {
        let directory = tempfile::tempdir().unwrap();
        std::os::unix::fs::symlink("/bin/sh", directory.path().join("docker")).unwrap();
        let path = directory.path().to_str().unwrap();
        let variables = [("PATH", path), ("DOCKER_CONTEXT", "kept"), ("OPENAI_API_KEY", "real")];
        let mut docker = super::docker(variables.map(|(name, value)| (name.into(), value.into())));
        docker.args(["-c", "echo $DOCKER_CONTEXT $OPENAI_API_KEY $CARGO_PKG_NAME"]);
        assert_eq!(docker.output().unwrap().stdout, b"kept\n");
    }
}
