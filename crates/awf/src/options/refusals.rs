//! Settings that AWF understands and will not run with.

use super::Options;
use super::container::RuntimeName;
use crate::cli::RunArguments;
use awf_runtime::Problems;
use serde_json::Value;

pub fn refuse_unsupported(options: &Options, run: &RunArguments, problems: &mut Problems) {
    let runtime = options.container.container_runtime.unwrap_or_default();
    let machine = options.machine(runtime);
    let title = machine.as_ref().map_or("AWF", |machine| machine.engine.title());
    let opted_in = match runtime {
        RuntimeName::Firecracker => Some(options.firecracker.preview_enabled),
        RuntimeName::CloudHypervisor => Some(options.cloud_hypervisor.preview_enabled),
        _ => None,
    };
    let subject = if opted_in.is_some() { format!("{title} preview") } else { title.to_owned() };
    let mut refuse = |asked: bool, message: String| {
        if asked {
            problems.add(message);
        }
    };

    refuse(opted_in == Some(false), format!("{subject} requires the opt-in --{runtime}-preview"));
    refuse(
        options.enclaves.as_ref().is_some_and(is_in_use),
        format!("{subject} refuses `enclaves`: its topology peers and enclaves are disabled"),
    );
    let container = &options.container;
    refuse(
        container.enable_dind
            || container.docker_host_path_prefix.is_some()
            || options.dind.as_ref().is_some_and(is_in_use)
            || options.runner.as_ref().is_some_and(|runner| runner["topology"] == "arc-dind"),
        format!(
            "{subject} does not support Docker-in-Docker or split filesystems; \
             {title} and Docker-in-Docker are mutually exclusive"
        ),
    );
    refuse(
        container.image.is_some() && machine.is_none(),
        "--image needs a virtual machine; add --container-runtime".to_owned(),
    );
    refuse(run.dns_over_https.is_some(), format!("{subject} does not support DNS-over-HTTPS"));
    refuse(run.no_enable_api_proxy, format!("{subject} requires API proxy credential isolation"));
    let legacy = options.security.legacy_security
        || options.security.security_mode.as_deref() == Some("compat")
        || options.network.isolation == Some(false)
        || run.no_network_isolation;
    refuse(
        legacy && machine.is_some(),
        format!("{subject} requires strict --network-isolation security"),
    );
}

fn is_in_use(section: &Value) -> bool {
    match section {
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty() && section["enabled"] != false,
        other => other == true,
    }
}
