//! What each model costs, and which models may be used.

use std::{
    collections::{BTreeMap, HashMap},
    sync::LazyLock,
};

use serde_json::{Value, json};
use wildmatch::WildMatch;

use super::usage::{Tier, Usage};
use crate::{ApiProxySettings, Error, Pricing, proxy::Refusal};

const DOLLARS_PER_CREDIT: f64 = 0.01;
/// What OpenAI's ultrafast tier multiplies a price by.
const ULTRAFAST_FACTOR: f64 = 6.0;
/// What Anthropic's inference within the US multiplies a price by.
const US_ONLY_FACTOR: f64 = 1.1;

/// Dollars for a million tokens.
#[derive(Clone, Copy)]
pub(crate) struct Price {
    input: f64,
    output: f64,
    cache_read: f64,
    cache_write: f64,
    fast_factor: f64,
    /// A prompt size, and the factors on input and output past it.
    long: Option<[f64; 3]>,
}

static LIST_PRICES: LazyLock<HashMap<String, Price>> = LazyLock::new(|| {
    let rows = include_str!("../../data/prices.txt").lines();
    let rows = rows.filter(|row| !row.starts_with('#')).map(|row| {
        let (model, figures) = row.split_once(' ').expect("a row has a model and figures");
        let figures = figures.split_whitespace().map(|each| each.parse().expect("a number"));
        let figures: Vec<f64> = figures.collect();
        let price = Price {
            input: figures[0],
            output: figures[1],
            cache_read: figures[2],
            cache_write: figures[3],
            fast_factor: figures[4],
            long: (figures.len() > 5).then(|| figures[5..].try_into().expect("three more figures")),
        };
        (canonical(model), price)
    });
    rows.collect()
});

impl Price {
    /// Assumed for a model that has no price, until its answer names one that has.
    pub(super) const DEAR: Self = Self {
        input: 15.0,
        output: 75.0,
        cache_read: 15.0,
        cache_write: 15.0,
        fast_factor: 1.0,
        long: None,
    };

    fn checked(setting: &str, pricing: Pricing) -> Result<Self, Error> {
        let price = Self {
            input: pricing.input,
            output: pricing.output,
            cache_read: pricing.cached_input.unwrap_or(pricing.input / 10.0),
            cache_write: pricing.cache_write.unwrap_or(pricing.input),
            fast_factor: 1.0,
            long: None,
        };
        let rates = [price.input, price.output, price.cache_read, price.cache_write];
        if rates.iter().all(|rate| rate.is_finite() && *rate >= 0.0) {
            return Ok(price);
        }
        Err(Error::setting(setting, "prices must be numbers of zero or more"))
    }

    /// A catalogue gives dollars for a million tokens as numbers, or for one token as strings.
    fn from_catalogue(setting: &str, cost: &Value) -> Result<Self, Error> {
        let rate = |key| match &cost[key] {
            Value::Null => None,
            Value::String(each) => Some(each.trim().parse().unwrap_or(f64::NAN) * 1e6),
            other => Some(other.as_f64().unwrap_or(f64::NAN)),
        };
        let (Some(input), Some(output)) = (rate("input"), rate("output")) else {
            return Err(Error::setting(setting, "give cost.input and cost.output"));
        };
        let pricing = Pricing {
            input,
            output,
            cached_input: rate("cache_read"),
            cache_write: rate("cache_write"),
        };
        Self::checked(setting, pricing)
    }

    pub(super) fn credits(&self, usage: &Usage) -> f64 {
        let tokens = usage.tokens;
        let (read, written) = (tokens.cache_read_tokens as f64, tokens.cache_write_tokens as f64);
        let mut fresh = tokens.input_tokens as f64;
        if usage.cache_in_input {
            fresh = (fresh - read - written).max(0.0);
        }
        let mut output = tokens.output_tokens as f64;
        if usage.reasoning_apart {
            output += tokens.reasoning_tokens as f64;
        }
        let [_, input_factor, output_factor] =
            (self.long).filter(|[above, ..]| fresh + read + written > *above).unwrap_or([1.0; 3]);
        let for_an_hour = written.min(usage.hour_writes as f64);
        let prompt = fresh * self.input
            + read * self.cache_read
            + (written - for_an_hour) * self.cache_write
            + for_an_hour * 2.0 * self.input;
        let microdollars = prompt * input_factor + output * self.output * output_factor;
        let tier = match usage.tier {
            Tier::Standard => 1.0,
            Tier::Fast => self.fast_factor,
            Tier::Ultrafast => ULTRAFAST_FACTOR,
        };
        let place = if usage.us_only { US_ONLY_FACTOR } else { 1.0 };
        microdollars * tier * place / 1e6 / DOLLARS_PER_CREDIT
    }

    /// Orders models by capability, roughly.
    pub(crate) fn rank(&self) -> f64 {
        self.output
    }
}

#[derive(Clone, Default)]
pub(crate) struct Tariff {
    prices: HashMap<String, Price>,
    default_price: Option<Price>,
    multipliers: BTreeMap<String, f64>,
    default_multiplier: Option<f64>,
    multiplier_cap: Option<f64>,
    allowed: Option<Vec<WildMatch>>,
    disallowed: Vec<WildMatch>,
}

impl Tariff {
    pub(crate) fn new(settings: &ApiProxySettings) -> Result<Self, Error> {
        let multipliers =
            (settings.model_multipliers.values()).map(|each| ("modelMultipliers", Some(*each)));
        let scalars = [
            ("defaultModelMultiplier", settings.default_model_multiplier),
            ("maxModelMultiplierCap", settings.max_model_multiplier_cap),
            ("maxAiCredits", settings.max_ai_credits),
        ];
        for (key, value) in multipliers.chain(scalars) {
            if value.is_some_and(|value| !(value.is_finite() && value > 0.0)) {
                return Err(Error::setting(format!("apiProxy.{key}"), "give a number above zero"));
            }
        }

        let mut prices = HashMap::new();
        for (provider, catalogue) in &settings.providers {
            let setting = format!("apiProxy.providers.{}", provider.escape_debug());
            let models = (catalogue["models"].as_object())
                .ok_or_else(|| Error::setting(&setting, "give models.<name>.cost"))?;
            for (model, entry) in models {
                let setting = format!("{setting}.models.{}", model.escape_debug());
                prices.insert(canonical(model), Price::from_catalogue(&setting, &entry["cost"])?);
            }
        }
        let globs = |patterns: &Vec<String>| {
            (patterns.iter().map(|each| WildMatch::new(&each.trim().to_ascii_lowercase())))
                .collect()
        };
        let highest = settings.model_multipliers.values().copied().reduce(f64::max);
        Ok(Self {
            prices,
            default_price: (settings.default_ai_credits_pricing)
                .map(|pricing| Price::checked("apiProxy.defaultAiCreditsPricing", pricing))
                .transpose()?,
            multipliers: (settings.model_multipliers.iter())
                .map(|(model, multiplier)| (model.to_ascii_lowercase(), *multiplier))
                .collect(),
            default_multiplier: settings.default_model_multiplier.or(highest),
            multiplier_cap: settings.max_model_multiplier_cap,
            allowed: settings.allowed_models.as_ref().map(globs),
            disallowed: globs(&settings.disallowed_models),
        })
    }

    /// The price of `model` or of the model that it is a dated release of. Any other longer
    /// name may be a dearer model, and has no price.
    pub(crate) fn listed_price(&self, model: &str) -> Option<Price> {
        let name = canonical(model);
        let undated = undated(&name);
        let find = |table: &HashMap<String, Price>| {
            table.get(&name).or_else(|| table.get(undated?)).copied()
        };
        find(&self.prices).or_else(|| find(&LIST_PRICES))
    }

    /// The price of the first of `models` that has one, or else the default.
    pub(super) fn price(&self, models: &[&str]) -> Option<Price> {
        let listed = models.iter().find_map(|model| self.listed_price(model));
        listed.or(self.default_price)
    }

    /// The multiplier of the first of `models` that has one, or else the default.
    pub(super) fn multiplier(&self, models: &[&str]) -> f64 {
        let mut models = models.iter().filter(|_| !self.multipliers.is_empty());
        let listed = models.find_map(|model| self.listed_multiplier(model));
        listed.or(self.default_multiplier).unwrap_or(1.0)
    }

    /// By exact name, then by the longest prefix that ends at a hyphen.
    fn listed_multiplier(&self, model: &str) -> Option<f64> {
        let model = model.to_ascii_lowercase();
        [&model, unqualified(&model)].into_iter().find_map(|name| {
            std::iter::successors(Some(name), |name| Some(name.rsplit_once('-')?.0))
                .find_map(|prefix| self.multipliers.get(prefix).copied())
        })
    }

    /// Whether [`permit`](Self::permit) could refuse a model.
    pub(crate) fn limits_models(&self) -> bool {
        self.allowed.is_some() || !self.disallowed.is_empty() || self.multiplier_cap.is_some()
    }

    /// Applies the multiplier cap and the lists of models.
    pub(crate) fn permit(&self, model: &str) -> Result<(), Refusal> {
        if let Some(cap) = self.multiplier_cap {
            let multiplier = self.multiplier(&[model]);
            if multiplier > cap {
                let message =
                    format!("{model:?} has multiplier {multiplier}, above the cap of {cap}");
                let extras = json!({
                    "model": model, "model_multiplier": multiplier, "max_model_multiplier": cap,
                });
                return Err(
                    Refusal::new(400, "model_multiplier_cap_exceeded", message).with(extras)
                );
            }
        }
        let any_matches = |globs: &[WildMatch]| {
            globs.iter().any(|glob| {
                let name = model.trim().to_ascii_lowercase();
                glob.matches(&name) || glob.matches(unqualified(&name))
            })
        };
        let problem = if any_matches(&self.disallowed) {
            "is in apiProxy.disallowedModels"
        } else if self.allowed.as_ref().is_some_and(|globs| !any_matches(globs)) {
            "is not in apiProxy.allowedModels"
        } else {
            return Ok(());
        };
        let refusal = Refusal::new(403, "model_policy_violation", format!("{model:?} {problem}"));
        Err(refusal.with(json!({"model": model})))
    }
}

/// Without a prefix such as `models/` or a router's `openai/`.
fn unqualified(model: &str) -> &str {
    model.rsplit('/').next().unwrap_or(model)
}

/// Copilot writes `claude-sonnet-4.5` where Anthropic writes `claude-sonnet-4-5`.
fn canonical(model: &str) -> String {
    let fold =
        |byte| if matches!(byte, b'.' | b'@') { b'-' } else { u8::to_ascii_lowercase(&byte) };
    String::from_utf8(unqualified(model).bytes().map(fold).collect()).expect("only ASCII changed")
}

/// Without `-20250929`, `-2025-04-14`, `-0613`, `-001` or `-latest`.
fn undated(model: &str) -> Option<&str> {
    let shaped = |shape: &str| {
        let (base, suffix) = model.split_at_checked(model.len().checked_sub(shape.len())?)?;
        let fits =
            |(byte, wanted): (u8, u8)| byte == wanted || wanted == b'#' && byte.is_ascii_digit();
        suffix.bytes().zip(shape.bytes()).all(fits).then_some(base)
    };
    ["-########", "-####-##-##", "-####", "-00#", "-latest"].into_iter().find_map(shaped)
}
