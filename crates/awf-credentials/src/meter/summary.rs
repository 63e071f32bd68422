//! What a run used, for its closing report.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize};

use super::Tokens;

/// The whole run's use of models. `Display` gives one line for each.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Summary {
    pub by_model: BTreeMap<String, ModelUsage>,
    pub effective_tokens: f64,
    /// A credit is one US cent at list prices.
    pub ai_credits: f64,
    /// The limit that refused requests, if one did.
    pub limit_reached: Option<String>,
    /// Why `token-usage.jsonl` is incomplete, if it is.
    pub log_error: Option<String>,
}

/// One model's share of a [`Summary`].
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct ModelUsage {
    pub requests: u64,
    /// How many of the requests gave no complete count, and were estimated from their size.
    pub estimated_requests: u64,
    pub tokens: Tokens,
    /// Absent when the model has no price.
    pub ai_credits: Option<f64>,
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (model, usage) in &self.by_model {
            let (requests, tokens) = (usage.requests, usage.tokens);
            write!(out, "{model}: {requests} request{}", if requests == 1 { "" } else { "s" })?;
            if usage.estimated_requests > 0 {
                write!(out, " ({} estimated)", usage.estimated_requests)?;
            }
            write!(out, ", {} tokens in, {} out", tokens.input_tokens, tokens.output_tokens)?;
            if tokens.cache_read_tokens > 0 {
                write!(out, ", {} from cache", tokens.cache_read_tokens)?;
            }
            match usage.ai_credits {
                Some(credits) => writeln!(out, ", {credits:.2} AI credits")?,
                None => writeln!(out, ", no known price")?,
            }
        }
        if let Some(limit) = &self.limit_reached {
            writeln!(out, "Model requests were refused: {limit}")?;
        }
        if let Some(error) = &self.log_error {
            writeln!(out, "token-usage.jsonl is incomplete: {error}")?;
        }
        Ok(())
    }
}
