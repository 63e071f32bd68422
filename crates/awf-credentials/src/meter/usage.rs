//! Token counts, as each provider reports them.

use std::borrow::Cow;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::value::RawValue;

/// Token counts in the provider's own terms: OpenAI's and Google's input includes what was read
/// from the cache and Anthropic's does not; Google's output leaves out reasoning.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, PartialEq, Serialize)]
pub struct Tokens {
    pub input_tokens: u64,
    pub output_tokens: u64,
    pub cache_read_tokens: u64,
    pub cache_write_tokens: u64,
    pub reasoning_tokens: u64,
}

impl Tokens {
    fn combine(self, other: Self, combine: fn(u64, u64) -> u64) -> Self {
        Self {
            input_tokens: combine(self.input_tokens, other.input_tokens),
            output_tokens: combine(self.output_tokens, other.output_tokens),
            cache_read_tokens: combine(self.cache_read_tokens, other.cache_read_tokens),
            cache_write_tokens: combine(self.cache_write_tokens, other.cache_write_tokens),
            reasoning_tokens: combine(self.reasoning_tokens, other.reasoning_tokens),
        }
    }

    pub(super) fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    /// The weighted sum that `maxEffectiveTokens` limits, before the model's multiplier.
    pub(super) fn weighted(self) -> f64 {
        self.input_tokens as f64
            + 0.1 * self.cache_read_tokens as f64
            + 4.0 * (self.output_tokens as f64 + self.reasoning_tokens as f64)
    }
}

/// The class of service, cheapest first.
#[derive(Clone, Copy, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Tier {
    #[default]
    Standard,
    /// Also called priority.
    Fast,
    Ultrafast,
}

impl Tier {
    fn named(name: &Option<Text<'_>>) -> Self {
        match name.as_ref().map(|name| &*name.0) {
            Some("ultrafast") => Self::Ultrafast,
            Some("fast" | "priority" | "ON_DEMAND_PRIORITY") => Self::Fast,
            _ => Self::Standard,
        }
    }
}

/// Counts, with what is needed to price them.
#[derive(Clone, Copy, Default)]
pub(super) struct Usage {
    pub(super) tokens: Tokens,
    /// The cache's tokens are counted in `input_tokens` too.
    pub(super) cache_in_input: bool,
    /// Reasoning is not counted in `output_tokens`.
    pub(super) reasoning_apart: bool,
    /// How many of the cache's new tokens are kept for an hour, at a higher price.
    pub(super) hour_writes: u64,
    pub(super) tier: Tier,
    /// Inference was kept within the US, at a higher price.
    pub(super) us_only: bool,
}

impl Usage {
    pub(super) fn plain(input_tokens: u64, output_tokens: u64) -> Self {
        let tokens = Tokens { input_tokens, output_tokens, ..Tokens::default() };
        Self { tokens, ..Self::default() }
    }

    /// A stream's reports are running totals, and a later one may leave fields out.
    pub(super) fn update(&mut self, later: Self) {
        self.tokens = self.tokens.combine(later.tokens, u64::max);
        self.cache_in_input |= later.cache_in_input;
        self.reasoning_apart |= later.reasoning_apart;
        self.hour_writes = self.hour_writes.max(later.hour_writes);
        self.tier = self.tier.max(later.tier);
        self.us_only |= later.us_only;
    }
}

/// What a response has said of its own cost so far.
#[derive(Default)]
pub(super) struct Reading {
    pub(super) model: Option<String>,
    pub(super) usage: Usage,
    /// Work that Anthropic leaves out of the main counts, and the model that did it.
    pub(super) extras: Vec<(Option<String>, Usage)>,
    /// Counts arrived that cover the output.
    pub(super) complete: bool,
}

/// A response, or one event of a stream, from any provider. Only what is metered is read.
#[derive(Deserialize)]
pub(crate) struct Event<'a> {
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    #[serde(borrow, alias = "modelVersion")]
    model: Option<Text<'a>>,
    #[serde(borrow)]
    service_tier: Option<Text<'a>>,
    #[serde(borrow)]
    usage: Option<Counts<'a>>,
    #[serde(borrow, rename = "usageMetadata")]
    usage_metadata: Option<GoogleCounts<'a>>,
    /// Anthropic's first event and OpenAI's last wrap a whole response.
    #[serde(borrow, default, alias = "message", deserialize_with = "inner_event")]
    response: Option<Box<Event<'a>>>,
    choices: Option<Vec<serde::de::IgnoredAny>>,
}

/// In an error event, `message` is only text.
fn inner_event<'a, D: Deserializer<'a>>(field: D) -> Result<Option<Box<Event<'a>>>, D::Error> {
    Ok(serde_json::from_str(<&RawValue>::deserialize(field)?.get()).ok())
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Text<'_> {
    fn is(text: &Option<Self>, any_of: &[&str]) -> bool {
        text.as_ref().is_some_and(|text| any_of.contains(&&*text.0))
    }

    fn model(text: &Option<Self>) -> Option<String> {
        Some(text.as_ref()?.0.clone().into_owned()).filter(|name| is_model_name(name))
    }
}

#[derive(Deserialize)]
struct Counts<'a> {
    input_tokens: Option<u64>,
    output_tokens: Option<u64>,
    prompt_tokens: Option<u64>,
    completion_tokens: Option<u64>,
    #[serde(alias = "input_token_details")]
    input_tokens_details: Option<Details>,
    output_tokens_details: Option<Details>,
    prompt_tokens_details: Option<Details>,
    completion_tokens_details: Option<Details>,
    cache_read_input_tokens: Option<u64>,
    cache_creation_input_tokens: Option<u64>,
    cache_creation: Option<Details>,
    #[serde(borrow)]
    speed: Option<Text<'a>>,
    #[serde(borrow)]
    inference_geo: Option<Text<'a>>,
    #[serde(borrow)]
    iterations: Option<Vec<Counts<'a>>>,
    #[serde(borrow, rename = "type")]
    kind: Option<Text<'a>>,
    #[serde(borrow)]
    model: Option<Text<'a>>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Details {
    cached_tokens: Option<u64>,
    cache_write_tokens: Option<u64>,
    reasoning_tokens: Option<u64>,
    thinking_tokens: Option<u64>,
    ephemeral_1h_input_tokens: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct GoogleCounts<'a> {
    prompt_token_count: u64,
    tool_use_prompt_token_count: u64,
    candidates_token_count: u64,
    cached_content_token_count: u64,
    thoughts_token_count: u64,
    /// Gemini's name for the tier.
    #[serde(borrow)]
    service_tier: Option<Text<'a>>,
    /// Vertex's.
    #[serde(borrow)]
    traffic_type: Option<Text<'a>>,
}

impl Counts<'_> {
    fn usage(&self) -> Usage {
        let first = |counts: [Option<u64>; 2]| counts[0].or(counts[1]).unwrap_or(0);
        let input = self.prompt_tokens_details.or(self.input_tokens_details);
        let cache_in_input = input.is_some() || self.prompt_tokens.is_some();
        let input = input.unwrap_or_default();
        let output = self.completion_tokens_details.or(self.output_tokens_details);
        let output = output.unwrap_or_default();
        let hour_writes = self.cache_creation.and_then(|each| each.ephemeral_1h_input_tokens);
        Usage {
            tokens: Tokens {
                input_tokens: first([self.prompt_tokens, self.input_tokens]),
                output_tokens: first([self.completion_tokens, self.output_tokens]),
                cache_read_tokens: first([input.cached_tokens, self.cache_read_input_tokens]),
                cache_write_tokens: first([
                    input.cache_write_tokens,
                    self.cache_creation_input_tokens,
                ]),
                reasoning_tokens: first([output.reasoning_tokens, output.thinking_tokens]),
            },
            cache_in_input,
            reasoning_apart: false,
            hour_writes: hour_writes.unwrap_or(0),
            tier: Tier::named(&self.speed),
            us_only: Text::is(&self.inference_geo, &["us"]),
        }
    }
}

impl GoogleCounts<'_> {
    fn usage(&self) -> Usage {
        Usage {
            tokens: Tokens {
                input_tokens: (self.prompt_token_count)
                    .saturating_add(self.tool_use_prompt_token_count),
                output_tokens: self.candidates_token_count,
                cache_read_tokens: self.cached_content_token_count,
                cache_write_tokens: 0,
                reasoning_tokens: self.thoughts_token_count,
            },
            cache_in_input: true,
            reasoning_apart: true,
            tier: Tier::named(&self.service_tier).max(Tier::named(&self.traffic_type)),
            ..Usage::default()
        }
    }
}

impl<'a> Event<'a> {
    pub(crate) fn parse(json: &'a [u8]) -> Option<Self> {
        serde_json::from_slice(json).ok()
    }

    pub(crate) fn has_usage(&self) -> bool {
        self.usage.is_some()
            || self.usage_metadata.is_some()
            || self.response.as_ref().is_some_and(|inner| inner.has_usage())
    }

    /// The chunk that `stream_options.include_usage` adds to a chat stream.
    pub(super) fn is_only_usage(&self) -> bool {
        self.usage.is_some() && self.choices.as_ref().is_some_and(Vec::is_empty)
    }

    /// On a WebSocket, whether this is the last event of a response.
    pub(crate) fn ends_response(&self) -> bool {
        let last =
            ["response.completed", "response.incomplete", "response.failed", "response.done"];
        Text::is(&self.kind, &last)
    }

    pub(crate) fn is_error(&self) -> bool {
        Text::is(&self.kind, &["error"])
    }
}

impl Reading {
    pub(super) fn take_in(&mut self, event: Event<'_>) {
        if let Some(inner) = event.response {
            let was_complete = self.complete;
            self.take_in(*inner);
            if Text::is(&event.kind, &["message_start"]) {
                self.complete = was_complete;
            }
        }
        if let Some(model) = Text::model(&event.model) {
            self.model = Some(model);
        }
        self.usage.tier = self.usage.tier.max(Tier::named(&event.service_tier));
        if let Some(usage) = event.usage_metadata.map(|counts| counts.usage()) {
            self.usage.update(usage);
            self.complete |= usage.tokens != Tokens::default();
        }
        if let Some(counts) = event.usage {
            self.take_in_counts(counts);
        }
    }

    /// When Anthropic falls back, the main counts are those of the last model alone, although a
    /// stream began with the first one's name and prompt.
    fn take_in_counts(&mut self, counts: Counts<'_>) {
        let steps = counts.iterations.iter().flatten();
        let last = steps.clone().rfind(|step| Text::is(&step.kind, &["fallback_message"]));
        let fallback = last.and_then(|step| Text::model(&step.model));
        if fallback.is_some() && counts.input_tokens.is_some() {
            self.usage.tokens = Tokens::default();
        }
        self.usage.update(counts.usage());
        self.complete |= self.usage.tokens != Tokens::default();
        if counts.iterations.is_none() {
            return;
        }
        let extras = steps.filter_map(|step| {
            let model = Text::model(&step.model);
            let was_declined = fallback.is_some() && model.is_some() && model != fallback;
            let is_apart = was_declined || Text::is(&step.kind, &["compaction", "advisor_message"]);
            is_apart.then(|| (model, Usage { us_only: self.usage.us_only, ..step.usage() }))
        });
        self.extras = extras.collect();
        self.model = fallback.or(self.model.take());
    }
}

/// Whether `name` is short and printable enough to be shown in logs and summaries.
pub(crate) fn is_model_name(name: &str) -> bool {
    (1..=256).contains(&name.len()) && name.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}
