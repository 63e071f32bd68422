//! Finds the manifest's rule behind a logged verdict.

use awf_policy::Ports;
use regex_lite::{Regex, RegexBuilder};
use serde::Serialize;

use super::manifest::ManifestRule;
use super::{Entry, Manifest, printable};

/// How often one rule decided.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RuleHits {
    pub rule_id: String,
    pub description: String,
    pub action: String,
    pub hits: u64,
}

pub(super) struct Attributor<'a> {
    rules: Vec<(&'a ManifestRule, Vec<Regex>)>,
    extra_ports: Ports,
    pub hits: Vec<RuleHits>,
}

impl<'a> Attributor<'a> {
    pub fn new(manifest: &'a Manifest) -> Attributor<'a> {
        let mut rules: Vec<&ManifestRule> = manifest.rules.iter().collect();
        rules.sort_by_key(|rule| rule.order);
        let hits = rules.iter().map(|rule| RuleHits {
            rule_id: printable(&rule.id),
            description: printable(&rule.description),
            action: printable(&rule.action),
            hits: 0,
        });
        let compile = |rule: &'a ManifestRule| {
            let patterns = rule.domains.iter().filter(|domain| domain.starts_with('^'));
            let compiled =
                patterns.flat_map(|p| RegexBuilder::new(p).case_insensitive(true).build());
            (rule, compiled.collect())
        };
        let ports = manifest.allow_host_ports.as_deref().and_then(|ports| ports.parse().ok());
        let (hits, extra_ports) = (hits.collect(), ports.unwrap_or_default());
        Attributor { rules: rules.into_iter().map(compile).collect(), extra_ports, hits }
    }

    /// Counts the entry, and fills in its rule and reason where the log did not record them.
    pub fn attribute(&mut self, entry: &mut Entry) {
        let position = match &entry.rule {
            Some(id) => self.hits.iter().position(|rule| rule.rule_id == *id),
            None => {
                self.rules.iter().position(|(rule, patterns)| self.decides(rule, patterns, entry))
            }
        };
        if let Some(rule) = position.map(|position| &mut self.hits[position]) {
            rule.hits += 1;
            entry.rule.get_or_insert_with(|| rule.rule_id.clone());
            entry.reason.get_or_insert_with(|| rule.description.clone());
        }
    }

    /// Only a rule that agrees with the logged verdict can have caused it.
    fn decides(&self, rule: &ManifestRule, patterns: &[Regex], entry: &Entry) -> bool {
        let Some(target) = entry.target() else {
            return false;
        };
        let other_protocol = if entry.is_https { "http" } else { "https" };
        if (rule.action == "allow") != entry.is_allowed || rule.protocol == other_protocol {
            return false;
        }
        if rule.id.ends_with("unsafe-ports") {
            return ![80, 443].contains(&target.port) && !self.extra_ports.contains(target.port);
        }
        let names = [entry.domain.clone(), target.to_string()];
        let is_listed = |domain: &str, name: &str| match domain.strip_prefix('.') {
            Some(apex) => name == apex || name.ends_with(domain),
            None => name == domain,
        };
        rule.acl_name == "all"
            || names.iter().any(|name| {
                rule.domains.iter().any(|domain| is_listed(domain, name))
                    || patterns.iter().any(|pattern| pattern.is_match(name))
            })
    }
}
