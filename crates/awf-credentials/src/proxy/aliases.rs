//! Model aliases: a name such as `sonnet` that stands for the newest model of a kind.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use wildmatch::WildMatch;

use crate::{ApiProxySettings, Error, meter::Tariff, provider::Provider};

const MAX_DEPTH: usize = 64;

/// Each alias and what it stands for, in lower case.
#[derive(Clone, Default)]
pub(crate) struct Aliases(BTreeMap<String, Vec<String>>);

/// Without options such as `?effort=high`, which are for the program that starts the agent.
fn bare(name: &str) -> String {
    name.split('?').next().unwrap_or(name).trim().to_ascii_lowercase()
}

impl Aliases {
    pub(crate) fn new(settings: &ApiProxySettings) -> Result<Self, Error> {
        let entries = settings.models.iter();
        let entries =
            entries.map(|(name, list)| (bare(name), list.iter().map(|each| bare(each)).collect()));
        let aliases = Self(entries.collect());
        let mut sound = BTreeSet::new();
        for name in aliases.0.keys() {
            aliases.check(name, &mut Vec::new(), &mut sound)?;
        }
        Ok(aliases)
    }

    fn check<'a>(
        &'a self,
        name: &'a str,
        trail: &mut Vec<&'a str>,
        sound: &mut BTreeSet<&'a str>,
    ) -> Result<(), Error> {
        let Some(entries) = self.0.get(name).filter(|_| !sound.contains(name)) else {
            return Ok(());
        };
        let looped = trail.contains(&name);
        trail.push(name);
        if looped || trail.len() > MAX_DEPTH {
            let problem = if looped { "form a loop" } else { "are nested more than 64 deep" };
            return Err(Error::setting(
                "apiProxy.models",
                format!("the aliases {trail:?} {problem}"),
            ));
        }
        // An alias that lists its own name means the model of that name.
        for entry in entries.iter().filter(|entry| *entry != name) {
            self.check(entry, trail, sound)?;
        }
        trail.pop();
        sound.insert(name);
        Ok(())
    }

    pub(super) fn contains(&self, name: &str) -> bool {
        !self.0.is_empty() && self.0.contains_key(&bare(name))
    }

    /// The globs that `alias` comes to for `provider`.
    fn globs(&self, alias: &str, provider: Provider) -> Vec<&str> {
        let mut globs = Vec::new();
        let mut seen = BTreeSet::new();
        let mut pending: Vec<_> = self.0.get_key_value(&bare(alias)).into_iter().collect();
        while let Some((name, entries)) = pending.pop() {
            for entry in entries {
                match (self.0.get_key_value(entry), entry.split_once('/')) {
                    (Some(inner), _) if entry != name => {
                        pending.extend(seen.insert(entry).then_some(inner))
                    }
                    (_, Some((owner, glob))) => {
                        let is_google =
                            provider.is_google() && matches!(owner, "google" | "gemini");
                        globs.extend((is_google || owner == provider.name()).then_some(glob));
                    }
                    (_, None) => globs.push(entry),
                }
            }
        }
        globs
    }

    /// The model that `alias` means, of those in `catalogue` that the tariff permits. With no
    /// catalogue, only a model that the alias names in full can be chosen.
    pub(super) fn resolve<'a>(
        &'a self,
        alias: &str,
        provider: Provider,
        catalogue: &'a [String],
        tariff: &Tariff,
        fall_back: bool,
    ) -> Option<&'a str> {
        let mut listed: Vec<_> = catalogue.iter().map(String::as_str).collect();
        if let Some(exact) = listed.iter().find(|model| model.eq_ignore_ascii_case(alias)) {
            return Some(exact);
        }
        let globs = self.globs(alias, provider);
        if listed.is_empty() {
            listed.extend(globs.iter().filter(|glob| !glob.contains('*')));
        }
        listed.retain(|model| tariff.permit(model).is_ok());
        let globs: Vec<_> = globs.into_iter().map(WildMatch::new_case_insensitive).collect();
        let matching = listed.iter().filter(|model| globs.iter().any(|glob| glob.matches(model)));
        let newest = matching.max_by_key(|model| (version(model), Reverse(model.len()), **model));
        newest.copied().or_else(|| middle_power(&listed, tariff).filter(|_| fall_back))
    }
}

/// The numbers in a name, up to its date or size: `claude-opus-4-5-20251101` is 4, 5.
fn version(model: &str) -> Vec<u32> {
    let mut numbers = Vec::new();
    for word in model.split(|each: char| !each.is_ascii_alphanumeric()) {
        let word = word.trim_start_matches(char::is_alphabetic);
        let digits = word.trim_end_matches(char::is_alphabetic);
        if digits.len() > 2 || matches!(&word[digits.len()..], "b" | "k" | "m") {
            break;
        }
        numbers.extend(digits.parse::<u32>());
    }
    numbers
}

/// The model of median price, among those that generate text.
fn middle_power<'a>(models: &[&'a str], tariff: &Tariff) -> Option<&'a str> {
    let ranked =
        (models.iter()).filter_map(|model| Some((tariff.listed_price(model)?.rank(), *model)));
    let mut ranked: Vec<_> = ranked.filter(|(rank, _)| *rank > 0.0).collect();
    ranked.sort_by(|one, other| one.0.total_cmp(&other.0).then(one.1.cmp(other.1)));
    Some(ranked.get(ranked.len().checked_sub(1)? / 2)?.1)
}
