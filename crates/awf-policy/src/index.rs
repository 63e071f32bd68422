//! A list of rules, looked up by host in time that does not depend on the list's length.

use std::collections::{HashMap, HashSet};
use std::iter::successors;
use std::sync::Arc;

use crate::glob::GlobSet;
use crate::{Host, Pattern, Rule};

#[derive(Clone, Debug, Default)]
pub(crate) struct RuleIndex {
    rules: Vec<Arc<Rule>>,
    by_name: HashMap<String, Vec<usize>>,
    wildcards: GlobSet,
}

impl RuleIndex {
    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.rules.iter().map(|rule| &**rule)
    }

    /// The rules that cover `host`, the most specific first. An address matches only itself.
    pub fn covering<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = &'a Arc<Rule>> {
        let is_name = host.address().is_none();
        self.covering_text(host.as_str()).filter(move |rule| is_name || rule.host() == Some(host))
    }

    /// The same for a name in which `*` stands for unknown characters.
    pub fn covering_text<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a Arc<Rule>> {
        let suffixes = successors(Some(name), |rest| Some(rest.split_once('.')?.1));
        let named = suffixes.flat_map(move |suffix| {
            let rules = self.by_name.get(suffix).into_iter().flatten().map(|&i| &self.rules[i]);
            rules.filter(move |r| suffix == name || matches!(r.pattern, Pattern::Domain(_)))
        });
        let wildcards = std::iter::once(name).flat_map(|name| self.wildcards.matches(name));
        named.chain(wildcards.map(|i| &self.rules[i]))
    }
}

impl FromIterator<Rule> for RuleIndex {
    fn from_iter<I: IntoIterator<Item = Rule>>(rules: I) -> RuleIndex {
        let mut index = RuleIndex::default();
        let mut seen = HashSet::new();
        for rule in rules.into_iter().map(Arc::new).filter(|rule| seen.insert(rule.clone())) {
            let position = index.rules.len();
            match &rule.pattern {
                Pattern::Exact(host) | Pattern::Domain(host) => {
                    index.by_name.entry(host.as_str().into()).or_default().push(position);
                }
                Pattern::Wildcard(glob) => index.wildcards.insert(glob, position),
            }
            index.rules.push(rule);
        }
        index
    }
}
