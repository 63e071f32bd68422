//! The three ways to write many rules: a flag's value, a list file and a ruleset.

use std::str::FromStr;

use serde::{Deserialize, Deserializer};

use crate::{Error, Pattern, Rule};

/// Parses a comma-separated value. Space around an entry and empty entries are ignored.
pub fn parse_csv<T: FromStr>(text: &str) -> Result<Vec<T>, T::Err> {
    text.split(',').map(str::trim).filter(|entry| !entry.is_empty()).map(str::parse).collect()
}

/// Parses a list file: entries separated by lines or commas, with `#` comments.
pub fn parse_list_file(text: &str) -> Result<Vec<Rule>, Error> {
    let mut rules = Vec::new();
    for (index, line) in without_bom(text).lines().enumerate() {
        // A lone carriage return ends a line too, and with it a comment.
        for part in line.split('\r') {
            let entries = part.split_once('#').map_or(part, |(entries, _)| entries);
            let at_line = |error| Error::Line { line: index + 1, source: Box::new(error) };
            rules.extend(parse_csv::<Rule>(entries).map_err(at_line)?);
        }
    }
    Ok(rules)
}

#[derive(Deserialize)]
struct Ruleset {
    version: String,
    rules: Vec<RulesetEntry>,
}

/// Unknown keys are refused, since a misspelt `subdomains: false` would widen the rule.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RulesetEntry {
    domain: String,
    #[serde(default, deserialize_with = "never_blank")]
    subdomains: Option<bool>,
    #[serde(rename = "description")]
    _description: Option<String>,
}

fn never_blank<'de, D: Deserializer<'de>>(value: D) -> Result<Option<bool>, D::Error> {
    bool::deserialize(value).map(Some)
}

/// Parses a YAML ruleset. `subdomains: false` limits an entry to the name itself.
pub fn parse_ruleset(text: &str) -> Result<Vec<Rule>, Error> {
    let ruleset: Ruleset =
        crate::from_yaml(without_bom(text)).map_err(|error| Error::Ruleset(error.into()))?;
    if ruleset.version != "1" {
        return Err(Error::RulesetVersion(ruleset.version));
    }
    let to_rule = |entry: RulesetEntry| {
        let mut rule: Rule = entry.domain.trim().parse()?;
        rule.pattern = match (entry.subdomains, rule.pattern) {
            (Some(false), Pattern::Domain(host)) => Pattern::Exact(host),
            (Some(true), pattern) => pattern.with_subdomains(),
            (_, pattern) => pattern,
        };
        Ok(rule)
    };
    ruleset.rules.into_iter().map(to_rule).collect()
}

fn without_bom(text: &str) -> &str {
    text.strip_prefix('\u{feff}').unwrap_or(text)
}
