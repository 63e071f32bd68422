//! Each model's share of the API proxy's usage log.

use super::timeline::{Event, Kind, Lane};
use super::{Logs, grouped, omitted, text, unreadable};
use anyhow::{Context, Result};
use awf_credentials::Tokens;
use awf_gateway::logs::Source;
use jiff::Timestamp;
use maud::{Markup, Render, html};
use serde::Deserialize;
use std::collections::BTreeMap;

const LOG: &str = "api-proxy-logs/token-usage.jsonl";
const MAX_MODELS: usize = 100;
const COLUMNS: [&str; 5] = ["Input", "Output", "Cache read", "Cache write", "Reasoning"];

#[derive(Deserialize)]
struct Record {
    timestamp: Timestamp,
    model: String,
    #[serde(flatten)]
    tokens: Tokens,
    #[serde(default)]
    estimated: bool,
    /// Logged only under a limit on credits.
    ai_credits_this_response: Option<f64>,
}

#[derive(Default)]
pub struct Usage {
    models: BTreeMap<String, Model>,
    unreadable: u64,
}

#[derive(Default)]
struct Model {
    events: Vec<Event>,
    estimated: u64,
    /// In the order of [`COLUMNS`].
    tokens: [u128; 5],
    credits: Option<f64>,
}

impl Usage {
    pub fn read(logs: &Logs) -> Result<Self> {
        let mut usage = Self::default();
        let Some(source) = Source::at(&logs.directory.join(LOG)) else { return Ok(usage) };
        let mut lines = source.lines().context("cannot report the run's tokens")?;
        while let Some(line) = lines.next_line(false)? {
            match serde_json::from_str::<Record>(line.trim_start_matches('\u{feff}')) {
                Ok(record) => usage.count(logs, record),
                Err(_) => usage.unreadable += u64::from(!line.is_empty()),
            }
        }
        Ok(usage)
    }

    fn count(&mut self, logs: &Logs, record: Record) {
        let Some(time) = logs.offset(record.timestamp) else { return };
        let (model, used) = (self.models.entry(record.model).or_default(), record.tokens);
        model.events.push((time, Kind::Model));
        model.estimated += u64::from(record.estimated);
        let counts = [
            used.input_tokens,
            used.output_tokens,
            used.cache_read_tokens,
            used.cache_write_tokens,
            used.reasoning_tokens,
        ];
        model.tokens.iter_mut().zip(counts).for_each(|(sum, count)| *sum += u128::from(count));
        if let Some(credits) = record.ai_credits_this_response {
            *model.credits.get_or_insert_default() += credits;
        }
    }

    /// Input and output, over all models.
    pub fn total(&self) -> u128 {
        self.models.values().flat_map(|model| &model.tokens[..2]).sum()
    }

    pub fn lanes(&self) -> impl Iterator<Item = Lane<'_>> {
        self.models.iter().map(|(name, model)| Lane { name, events: &model.events })
    }
}

impl Render for Usage {
    fn render(&self) -> Markup {
        let has_credits = self.models.values().any(|model| model.credits.is_some());
        html! {
            h2 { "Tokens" }
            @if self.models.is_empty() {
                p.quiet { "No use of a model was logged." }
            } @else {
                table {
                    tr {
                        th { "Model" }
                        th.number { "Requests" }
                        @for column in COLUMNS { th.number { (column) } }
                        @if has_credits { th.number { "AI credits" } }
                    }
                    @for (name, model) in self.models.iter().take(MAX_MODELS) {
                        tr {
                            td { code { (text(name)) } }
                            td.number {
                                (grouped(model.events.len()))
                                @if model.estimated > 0 { " (" (model.estimated) " estimated)" }
                            }
                            @for count in model.tokens { td.number { (grouped(count)) } }
                            @if let Some(sum) = model.credits { td.number { (format!("{sum:.2}")) } }
                        }
                    }
                }
                (omitted(self.models.len().saturating_sub(MAX_MODELS), "models", LOG))
            }
            (unreadable(self.unreadable))
        }
    }
}
