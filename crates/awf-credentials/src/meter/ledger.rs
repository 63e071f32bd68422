//! Admits requests against the budget, and charges each one exactly once however it ends.

use std::{
    collections::BTreeMap,
    path::Path,
    sync::{Arc, Mutex},
    time::Instant,
};

use http::{HeaderValue, StatusCode};
use serde_json::{Value, json};
use tokio::sync::{Notify, SetOnce};

use super::{
    Event, ModelUsage, Summary, Tariff, Tokens,
    budget::{Budget, Charge},
    lock,
    log::{Credits, EffectiveTokens, Record, UsageLog},
    tariff::Price,
    usage::{Reading, Usage},
};
use crate::{Error, Settings, provider::Provider, proxy::Refusal};

const BYTES_PER_TOKEN: u64 = 4;

/// The output that a request in flight is assumed to produce.
const RESERVED_OUTPUT: u64 = 16_384;

/// Logged for a request that was sent and that the run did not wait for.
const UNANSWERED: u16 = 499;

/// What kind of work a request pays for.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Work {
    Generation,
    Embedding,
    /// Whatever an `allowPaths` endpoint does. It is charged only if it reports usage.
    Unknown,
}

/// A request that is about to be sent.
pub(crate) struct Order {
    pub(crate) work: Work,
    pub(crate) request_id: HeaderValue,
    pub(crate) provider: Provider,
    pub(crate) model: String,
    pub(crate) path: String,
    pub(crate) request_bytes: u64,
    pub(crate) initiator: Option<&'static str>,
}

struct Call {
    id: u64,
    order: Order,
    started: Instant,
    reserved: Charge,
    progress: Mutex<Progress>,
}

#[derive(Default)]
struct Progress {
    /// The provider did no work: it was not reached, or it answered with an error.
    void: bool,
    status: Option<StatusCode>,
    streaming: bool,
    bytes: u64,
    events: u64,
    billing: BTreeMap<String, Value>,
    reading: Reading,
}

/// A request in flight. Dropping it charges for what was seen.
pub(crate) struct Ticket {
    ledger: Arc<Ledger>,
    call: Arc<Call>,
}

pub(crate) struct Ledger {
    pub(crate) tariff: Tariff,
    /// What a request for a model with no price reserves at.
    assumed_price: Option<Price>,
    log: UsageLog,
    accounts: Mutex<Accounts>,
    settled: Notify,
    exhausted: SetOnce<String>,
}

struct Accounts {
    budget: Budget,
    by_model: BTreeMap<String, ModelUsage>,
    in_flight: BTreeMap<u64, Arc<Call>>,
    /// What the calls in flight are expected to cost.
    reserved: Charge,
    next_id: u64,
    saw_unpriced: bool,
}

impl Ledger {
    pub(crate) fn new(
        settings: &Settings,
        tariff: Tariff,
        directory: &Path,
    ) -> Result<Self, Error> {
        Ok(Self {
            tariff,
            assumed_price: settings.api_proxy.max_ai_credits.map(|_| Price::DEAR),
            log: UsageLog::create(directory)?,
            accounts: Mutex::new(Accounts {
                budget: Budget::new(settings),
                by_model: BTreeMap::new(),
                in_flight: BTreeMap::new(),
                reserved: Charge::default(),
                next_id: 0,
                saw_unpriced: false,
            }),
            settled: Notify::new(),
            exhausted: SetOnce::new(),
        })
    }

    /// Refuses once a limit has been reached.
    pub(crate) fn check(&self) -> Result<(), Refusal> {
        self.check_budget(&mut lock(&self.accounts).budget)
    }

    fn check_budget(&self, budget: &mut Budget) -> Result<(), Refusal> {
        let Some(refusal) = budget.spent() else {
            return Ok(());
        };
        if budget.count_refusal(Instant::now()) {
            let reason = format!("the agent keeps retrying, but {}", refusal.message());
            self.exhausted.set(reason).ok();
        }
        Err(refusal)
    }

    /// Under a credit limit, refuses a model whose cost could not be counted. Copilot's `auto`
    /// is priced by the model that answers, for as long as those have prices.
    pub(crate) fn check_priced(&self, provider: Provider, model: &str) -> Result<(), Refusal> {
        let accounts = lock(&self.accounts);
        let is_auto = provider == Provider::Copilot && model == "auto" && !accounts.saw_unpriced;
        if accounts.budget.max_credits.is_none() || is_auto || self.tariff.price(&[model]).is_some()
        {
            return Ok(());
        }
        let message = format!(
            "{model:?} has no known price, so apiProxy.maxAiCredits cannot be enforced; \
             set apiProxy.providers or apiProxy.defaultAiCreditsPricing"
        );
        Err(Refusal::new(400, "unknown_model_ai_credits", message).with(json!({"model": model})))
    }

    /// Admits `order`. While those in flight might reach a limit it waits for them, so that
    /// sending many requests at once gains nothing.
    pub(crate) async fn admit(self: &Arc<Self>, order: Order) -> Result<Ticket, Refusal> {
        let output = if order.work == Work::Generation { RESERVED_OUTPUT } else { 0 };
        let expected = Usage::plain(order.request_bytes / BYTES_PER_TOKEN, output);
        let reserved = Charge {
            runs: 1.0,
            effective_tokens: expected.tokens.weighted() * self.tariff.multiplier(&[&order.model]),
            credits: (self.tariff.price(&[&order.model]).or(self.assumed_price))
                .map_or(0.0, |price| price.credits(&expected)),
        };
        loop {
            let settled = {
                let mut accounts = lock(&self.accounts);
                self.check_budget(&mut accounts.budget)?;
                if accounts.budget.has_room_after(accounts.reserved) {
                    return Ok(self.issue(&mut accounts, order, reserved));
                }
                self.settled.notified()
            };
            settled.await;
            if order.work != Work::Unknown {
                // An answer may have shown meanwhile that `auto` cannot be priced.
                self.check_priced(order.provider, &order.model)?;
            }
        }
    }

    /// A ticket for work that the provider did unasked, as it may on a WebSocket.
    pub(crate) fn acknowledge(self: &Arc<Self>, order: Order) -> Ticket {
        self.issue(&mut lock(&self.accounts), order, Charge::default())
    }

    fn issue(self: &Arc<Self>, accounts: &mut Accounts, order: Order, reserved: Charge) -> Ticket {
        accounts.next_id += 1;
        accounts.reserved = accounts.reserved.plus(reserved);
        let call = Arc::new(Call {
            id: accounts.next_id,
            order,
            started: Instant::now(),
            reserved,
            progress: Mutex::default(),
        });
        accounts.in_flight.insert(call.id, Arc::clone(&call));
        Ticket { ledger: Arc::clone(self), call }
    }

    pub(crate) fn count_denial(&self) {
        lock(&self.accounts).budget.denials += 1;
    }

    pub(crate) fn take_warning(&self) -> Option<String> {
        lock(&self.accounts).budget.take_warning()
    }

    fn settle(&self, call: &Call) {
        let mut accounts = lock(&self.accounts);
        if accounts.in_flight.remove(&call.id).is_none() {
            return;
        }
        // Starting afresh when nothing is in flight keeps rounding errors from adding up.
        accounts.reserved = match accounts.in_flight.is_empty() {
            true => Charge::default(),
            false => accounts.reserved.minus(call.reserved),
        };
        let progress = lock(&call.progress);
        if !progress.void && (progress.reading.complete || call.order.work != Work::Unknown) {
            self.charge(&mut accounts, call, &progress);
        }
        drop((progress, accounts));
        self.settled.notify_waiters();
    }

    fn charge(&self, accounts: &mut Accounts, call: &Call, progress: &Progress) {
        let (order, reading) = (&call.order, &progress.reading);
        let asked = if order.model.is_empty() { "unknown" } else { &order.model };
        let model = reading.model.as_deref().unwrap_or(asked);
        let usage = progress.usage(order);
        let price = self.tariff.price(&[model, asked]);
        let mut tokens = usage.tokens;
        let mut credits = price.map(|price| price.credits(&usage));
        for (helper, extra) in &reading.extras {
            tokens = tokens.plus(extra.tokens);
            let price = helper.as_ref().and_then(|name| self.tariff.listed_price(name)).or(price);
            credits = credits.zip(price).map(|(sum, price)| sum + price.credits(extra));
        }
        let multiplier = self.tariff.multiplier(&[model, asked]);
        let effective_tokens = tokens.weighted() * multiplier;

        accounts.saw_unpriced |= credits.is_none();
        let budget = &mut accounts.budget;
        budget.runs += 1;
        budget.effective_tokens += effective_tokens;
        budget.credits += credits.unwrap_or(0.0);
        if tokens.cache_read_tokens > 0 {
            budget.cache_misses = 0;
        } else if reading.complete && order.work == Work::Generation && tokens.input_tokens > 0 {
            budget.cache_misses += 1;
        }
        let total = match accounts.by_model.get_mut(model) {
            Some(total) => total,
            None => accounts.by_model.entry(model.to_owned()).or_default(),
        };
        total.requests += 1;
        total.estimated_requests += u64::from(!reading.complete);
        total.tokens = total.tokens.plus(tokens);
        if let Some(credits) = credits {
            *total.ai_credits.get_or_insert(0.0) += credits;
        }

        self.log.append(&Record {
            request_id: order.request_id.to_str().unwrap_or_default(),
            // The log's schema has one name for both of Google's APIs.
            provider: if order.provider.is_google() { "gemini" } else { order.provider.name() },
            model,
            path: &order.path,
            status: progress.status.map_or(UNANSWERED, u16::from),
            streaming: progress.streaming,
            tokens,
            duration_ms: call.started.elapsed().as_millis(),
            response_bytes: progress.bytes,
            estimated: !reading.complete,
            x_initiator: order.initiator,
            billing: &progress.billing,
            effective: budget.max_effective_tokens.map(|_| EffectiveTokens {
                model_multiplier: multiplier,
                effective_tokens_this_response: effective_tokens,
                effective_tokens_total: budget.effective_tokens,
            }),
            credits: budget.max_credits.map(|_| Credits {
                ai_credits_this_response: credits.unwrap_or(0.0),
                ai_credits_total: budget.credits,
            }),
        });
    }

    pub(crate) async fn exhausted(&self) -> String {
        self.exhausted.wait().await.clone()
    }

    /// Resolves once no request is in flight.
    pub(crate) async fn idle(&self) {
        loop {
            let settled = self.settled.notified();
            if self.in_flight() == 0 {
                return;
            }
            settled.await;
        }
    }

    pub(crate) fn in_flight(&self) -> usize {
        lock(&self.accounts).in_flight.len()
    }

    /// The ledger's part of `/reflect`.
    pub(crate) fn reflect(&self) -> Value {
        let accounts = lock(&self.accounts);
        let by_model = (accounts.by_model.iter()).map(|(model, usage)| (model, usage.ai_credits));
        let mut counters = accounts.budget.reflect();
        counters["ai_credits"]["by_model"] = by_model.collect();
        counters
    }

    /// Charges what is still in flight, and writes out the log.
    pub(crate) fn close(&self) -> Summary {
        let in_flight: Vec<_> = lock(&self.accounts).in_flight.values().cloned().collect();
        in_flight.iter().for_each(|call| self.settle(call));
        let Accounts { budget, by_model, .. } = &*lock(&self.accounts);
        let limit = budget.spent().filter(|_| budget.refused_requests() > 0);
        Summary {
            by_model: by_model.clone(),
            effective_tokens: budget.effective_tokens,
            ai_credits: budget.credits,
            limit_reached: limit.map(|refusal| refusal.message().to_owned()),
            log_error: self.log.flush(),
        }
    }
}

impl Progress {
    /// The provider's counts, made up from sizes where it gave none: a token for each event of
    /// a stream, and otherwise for every four bytes.
    fn usage(&self, order: &Order) -> Usage {
        let mut usage = self.reading.usage;
        if !self.reading.complete {
            let input = match usage.tokens == Tokens::default() {
                true => order.request_bytes.div_ceil(BYTES_PER_TOKEN),
                false => 0,
            };
            let output = match order.work {
                Work::Generation if self.streaming => self.events,
                Work::Generation => self.bytes.div_ceil(BYTES_PER_TOKEN),
                Work::Embedding | Work::Unknown => 0,
            };
            usage.update(Usage::plain(input, output));
        }
        usage
    }
}

impl Ticket {
    /// The provider accepted the request.
    pub(crate) fn answered(
        &self,
        status: StatusCode,
        streaming: bool,
        billing: BTreeMap<String, Value>,
    ) {
        let mut progress = lock(&self.call.progress);
        progress.status = Some(status);
        progress.streaming = streaming;
        progress.billing = billing;
    }

    /// Gives the ticket back unspent.
    pub(crate) fn void(self) {
        lock(&self.call.progress).void = true;
    }

    pub(crate) fn saw(&self, bytes: usize, events: u64) {
        let mut progress = lock(&self.call.progress);
        progress.bytes += bytes as u64;
        progress.events += events;
    }

    pub(crate) fn has_seen_output(&self) -> bool {
        lock(&self.call.progress).events > 0
    }

    pub(crate) fn take_in(&self, event: Event<'_>) {
        lock(&self.call.progress).reading.take_in(event);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.ledger.settle(&self.call);
    }
}
