//! AWF's own messages, on standard error.

use std::fmt::{self, Write as _};
use std::io::Write as _;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use tracing::{Event, Metadata, span};

#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    clap::ValueEnum,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Debug,
    #[default]
    Info,
    Warn,
    Error,
}

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    clap::ValueEnum,
    serde::Serialize,
    serde::Deserialize,
    schemars::JsonSchema,
)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    Text,
    Json,
}

static JSON: AtomicBool = AtomicBool::new(false);
static LEVEL: AtomicU8 = AtomicU8::new(Level::Info as u8);

pub fn install() {
    // A program that embeds AWF may have a subscriber of its own.
    let _ = tracing::subscriber::set_global_default(Printer);
}

pub fn configure(logging: &crate::options::logging::Logging) {
    LEVEL.store(logging.log_level.unwrap_or_default() as u8, Ordering::Relaxed);
    JSON.store(logging.log_format == Some(Format::Json), Ordering::Relaxed);
}

/// Whether messages are for a person who wants to hear how things go.
pub fn is_chatty() -> bool {
    LEVEL.load(Ordering::Relaxed) <= Level::Info as u8 && !JSON.load(Ordering::Relaxed)
}

struct Printer;

impl tracing::Subscriber for Printer {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> tracing::subscriber::Interest {
        tracing::subscriber::Interest::sometimes()
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        let level = match *metadata.level() {
            tracing::Level::ERROR => Level::Error,
            tracing::Level::WARN => Level::Warn,
            tracing::Level::INFO => Level::Info,
            _ => Level::Debug,
        };
        // Libraries log what passes through them, and that may be a credential.
        let is_ours = metadata.is_event() && metadata.target().starts_with("awf");
        is_ours && level as u8 >= LEVEL.load(Ordering::Relaxed)
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = String::new();
        event.record(&mut |_: &tracing::field::Field, value: &dyn fmt::Debug| {
            let _ = write!(message, "{value:?}");
        });
        let mut stderr = std::io::stderr().lock();
        crate::progress::erase(&mut stderr);
        let _ = stderr.write_all(render(event.metadata().level().as_str(), &message).as_bytes());
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// Messages quote guests, so every line gets the prefix.
fn render(level: &str, message: &str) -> String {
    if JSON.load(Ordering::Relaxed) && !message.is_empty() {
        let message = message.lines().map(printable).collect::<Vec<_>>().join("\n");
        return format!(
            "{}\n",
            serde_json::json!({ "level": level.to_lowercase(), "message": message })
        );
    }
    message.lines().map(|line| format!("[{level}] {}\n", printable(line))).collect()
}

/// One line of text that can drive neither a terminal nor a CI runner.
pub fn printable(line: &str) -> String {
    let mut text = String::new();
    for character in line.replace("##[", "# #[").chars() {
        match character {
            '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                text.extend(character.escape_default())
            }
            _ if character.is_control() => text.extend(character.escape_default()),
            _ => text.push(character),
        }
    }
    text
}

#[test]
fn quoted_text_stays_text() {
    assert_eq!(render("WARN", "a\x1b[2J\r\n::error::b"), "[WARN] a\\u{1b}[2J\n[WARN] ::error::b\n");
}
