//! `token-usage.jsonl`.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Write,
    path::Path,
    sync::{Arc, Mutex},
    time::Duration,
};

use rustix::fs::{CWD, Mode, OFlags};
use serde::{Serialize, Serializer};
use serde_json::Value;

use super::lock;
use crate::{Error, open_log};

const SCHEMA: &str = concat!("token-usage/v", env!("CARGO_PKG_VERSION"));

/// Records are written together, no later than this after the first.
const FLUSH_DELAY: Duration = Duration::from_millis(20);
const FLUSH_SIZE: usize = 64 << 10;

#[derive(Serialize)]
pub(super) struct Record<'a> {
    pub(super) request_id: &'a str,
    pub(super) provider: &'a str,
    pub(super) model: &'a str,
    pub(super) path: &'a str,
    pub(super) status: u16,
    pub(super) streaming: bool,
    #[serde(flatten)]
    pub(super) tokens: super::Tokens,
    pub(super) duration_ms: u128,
    pub(super) response_bytes: u64,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) estimated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) x_initiator: Option<&'a str>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub(super) billing: &'a BTreeMap<String, Value>,
    #[serde(flatten)]
    pub(super) effective: Option<EffectiveTokens>,
    #[serde(flatten)]
    pub(super) credits: Option<Credits>,
}

#[derive(Serialize)]
pub(super) struct EffectiveTokens {
    pub(super) model_multiplier: f64,
    pub(super) effective_tokens_this_response: f64,
    pub(super) effective_tokens_total: f64,
}

#[derive(Serialize)]
pub(super) struct Credits {
    pub(super) ai_credits_this_response: f64,
    pub(super) ai_credits_total: f64,
}

#[derive(Serialize)]
struct Line<'a> {
    _schema: &'a str,
    #[serde(serialize_with = "now")]
    timestamp: (),
    event: &'a str,
    #[serde(flatten)]
    record: &'a Record<'a>,
}

fn now<S: Serializer>((): &(), serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{:.3}", jiff::Timestamp::now()))
}

#[derive(Clone)]
pub(super) struct UsageLog(Arc<Mutex<Writer>>);

struct Writer {
    file: File,
    unwritten: Vec<u8>,
    flush_is_due: bool,
    error: Option<String>,
}

impl UsageLog {
    /// The directory may lie where others can write, so no link in it is followed.
    pub(super) fn create(directory: &Path) -> Result<Self, Error> {
        const NAME: &str = "token-usage.jsonl";
        let open = || -> std::io::Result<File> {
            fs::create_dir_all(directory)?;
            let flags = OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::DIRECTORY;
            let directory = rustix::fs::openat(CWD, directory, flags, Mode::empty())?;
            open_log(directory, Path::new(NAME))
        };
        let file =
            open().map_err(|source| Error::UsageLog { path: directory.join(NAME), source })?;
        Ok(Self(Arc::new(Mutex::new(Writer {
            file,
            unwritten: Vec::new(),
            flush_is_due: false,
            error: None,
        }))))
    }

    pub(super) fn append(&self, record: &Record<'_>) {
        let line = Line { _schema: SCHEMA, timestamp: (), event: "token_usage", record };
        let mut writer = lock(&self.0);
        serde_json::to_writer(&mut writer.unwritten, &line).expect("a record is plain data");
        writer.unwritten.push(b'\n');
        if writer.unwritten.len() >= FLUSH_SIZE {
            writer.flush();
        } else if !writer.flush_is_due {
            let Ok(runtime) = tokio::runtime::Handle::try_current() else {
                return writer.flush();
            };
            writer.flush_is_due = true;
            let log = self.clone();
            runtime.spawn(async move {
                tokio::time::sleep(FLUSH_DELAY).await;
                log.flush();
            });
        }
    }

    /// Returns the first error that writing has met.
    pub(super) fn flush(&self) -> Option<String> {
        let mut writer = lock(&self.0);
        writer.flush_is_due = false;
        writer.flush();
        writer.error.clone()
    }
}

impl Writer {
    fn flush(&mut self) {
        if let Err(error) = self.file.write_all(&self.unwritten) {
            self.error.get_or_insert_with(|| error.to_string());
        }
        self.unwritten.clear();
    }
}
