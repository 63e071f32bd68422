//! Reads a request body once, for the models it names and the hosts it would have contacted.
//!
//! Any field named like a URL counts, unless it is known to be only data: so a field that a
//! provider adds later is held to the allowlist too. Names are compared as the most lenient
//! server would, without case or underscores.

use std::fmt;

use serde::{
    Deserialize,
    de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

/// More URLs, domains or models than this in one request are refused.
const MAX_FINDINGS: usize = 4096;

const AMBIGUOUS: &str = "a repeated or misspelled field that servers may read differently";

/// Something that the provider would contact for the guest.
#[derive(Debug, Eq, PartialEq)]
pub(super) enum Reach {
    Url(String),
    /// A domain and its subdomains.
    Domain(String),
    /// A tool, so named, whose hosts the request does not bound.
    Anywhere(&'static str),
    WebSearch,
}

#[derive(Debug, Default)]
pub(super) struct Inspection {
    pub(super) model: Option<String>,
    /// Those of fallbacks and tools.
    pub(super) other_models: Vec<String>,
    /// The provider is asked to choose the fallback models.
    pub(super) open_fallbacks: bool,
    /// The `type` of a WebSocket message.
    pub(super) kind: Option<String>,
    pub(super) stream: bool,
    pub(super) asks_for_usage: bool,
    pub(super) background: bool,
    pub(super) reaches: Vec<Reach>,
}

impl Inspection {
    pub(super) fn of(body: &[u8]) -> serde_json::Result<Self> {
        Self::read(body).or_else(|error| match without_surrogates(body) {
            Some(body) => Self::read(&body),
            None => Err(error),
        })
    }

    fn read(body: &[u8]) -> serde_json::Result<Self> {
        let mut found = Self::default();
        let mut json = serde_json::Deserializer::from_slice(body);
        de::Deserializer::deserialize_map(&mut json, Root(&mut found))?;
        json.end()?;
        Ok(found)
    }
}

/// JavaScript that cuts an emoji in half sends an escape that is no character. Providers may
/// accept that, so the body is read as if every such escape were U+FFFD.
fn without_surrogates(body: &[u8]) -> Option<Vec<u8>> {
    let mut mended = None;
    for start in memchr::memmem::find_iter(body, br"\u") {
        if let [b'd' | b'D', b'8' | b'9' | b'a'..=b'f' | b'A'..=b'F', a, b, ..] = body[start + 2..]
            && a.is_ascii_hexdigit()
            && b.is_ascii_hexdigit()
        {
            mended.get_or_insert_with(|| body.to_vec())[start + 2..][..4].copy_from_slice(b"fffd");
        }
    }
    mended
}

/// What a field's name says of its value.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Key {
    Model,
    Models,
    Type,
    Stream,
    StreamOptions,
    IncludeUsage,
    Background,
    /// Holds objects that may name a model of their own.
    ModelHolder,
    /// A list of such objects, or a word that leaves the choice to the provider.
    Fallbacks,
    Tools,
    /// Exactly `url`.
    BareUrl,
    Url,
    FileData,
    AllowedDomains,
    NetworkPolicy,
    Unbounded(&'static str),
    Search,
    /// Holds citations and the like, whose `url` tells where a past turn went.
    History,
    SearchResults,
    Content,
    /// Holds the guest's own data, which the provider does not act on.
    Data,
    /// Data when it is a tool call's object; the conversation when it is a list.
    Input,
    ToolResponse,
    Response,
    /// Holds inputs under names of the guest's choosing.
    Variables,
    Other,
}

struct Field {
    key: Key,
    /// Spelled as the providers that use snake case document it.
    exact: bool,
}

impl Field {
    fn named(name: &str) -> Self {
        let mut folded = [0; 32];
        let mut start = folded.len();
        // From the end, since a long name is known by its ending.
        for letter in name.chars().rev().filter(|each| *each != '_').take(folded.len()) {
            start -= 1;
            folded[start] = match letter {
                'ſ' => b's',
                '\u{212a}' => b'k',
                _ => u8::try_from(letter).unwrap_or(0).to_ascii_lowercase(),
            };
        }
        let (key, spelling) = match &folded[start..] {
            b"model" => (Key::Model, "model"),
            b"type" => (Key::Type, "type"),
            b"stream" => (Key::Stream, "stream"),
            b"streamoptions" => (Key::StreamOptions, "stream_options"),
            b"includeusage" => (Key::IncludeUsage, "include_usage"),
            b"background" => (Key::Background, "background"),
            b"alloweddomains" => (Key::AllowedDomains, "allowed_domains"),
            other => (Self::role(other), ""),
        };
        let exact = name == spelling;
        Self { key, exact }
    }

    fn role(name: &[u8]) -> Key {
        let ends = |endings: &[&str]| endings.iter().any(|each| name.ends_with(each.as_bytes()));
        match name {
            b"role" | b"text" => Key::Other,
            b"content" => Key::Content,
            b"models" => Key::Models,
            b"fallbacks" => Key::Fallbacks,
            b"session" | b"requests" | b"params" | b"svg" => Key::ModelHolder,
            b"tools" => Key::Tools,
            b"url" => Key::BareUrl,
            b"filedata" => Key::FileData,
            b"networkpolicy" => Key::NetworkPolicy,
            b"urlcontext" => Key::Unbounded("the URL context tool"),
            b"connectorid" | b"tunnelid" => Key::Unbounded("an MCP connector or tunnel"),
            b"websearchoptions"
            | b"googlesearch"
            | b"googlesearchretrieval"
            | b"googlemaps"
            | b"enterprisewebsearch"
            | b"parallelaisearch"
            | b"exaaisearch" => Key::Search,
            b"citations" | b"annotations" | b"urlcitation" | b"action" | b"sources"
            | b"outputs" | b"tabs" | b"statechanges" => Key::History,
            b"results" => Key::SearchResults,
            b"args" | b"arguments" | b"parameters" | b"inputexamples" | b"env" => Key::Data,
            b"input" => Key::Input,
            b"functionresponse" | b"toolresponse" => Key::ToolResponse,
            b"response" => Key::Response,
            b"variables" => Key::Variables,
            _ if ends(&["schema", "metadata"]) => Key::Data,
            _ if ends(&["url", "urls", "uri", "uris", "uriprefix", "endpoint"]) => Key::Url,
            _ => Key::Other,
        }
    }
}

impl<'de> Deserialize<'de> for Field {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Name;
        impl Visitor<'_> for Name {
            type Value = Field;
            fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
                out.write_str("a field's name")
            }
            fn visit_str<E>(self, name: &str) -> Result<Field, E> {
                Ok(Field::named(name))
            }
        }
        deserializer.deserialize_str(Name)
    }
}

#[derive(Default)]
struct StreamOptions {
    include_usage: Option<bool>,
}

impl<'de> Deserialize<'de> for StreamOptions {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for StreamOptions {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        let mut seen = false;
        while let Some(Field { key, exact }) = fields.next_key()? {
            if key != Key::IncludeUsage {
                fields.next_value::<IgnoredAny>()?;
            } else if std::mem::replace(&mut seen, true) || !exact {
                return Err(de::Error::custom(AMBIGUOUS));
            } else {
                self.include_usage = fields.next_value()?;
            }
        }
        Ok(self)
    }
}

/// Reads the outermost object.
struct Root<'a>(&'a mut Inspection);

impl<'de> Visitor<'de> for Root<'_> {
    type Value = ();

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        const DECISIVE: [Key; 5] =
            [Key::Model, Key::Type, Key::Stream, Key::StreamOptions, Key::Background];

        let Self(found) = self;
        let mut seen = [false; DECISIVE.len()];
        while let Some(Field { key, exact }) = fields.next_key()? {
            if let Some(index) = DECISIVE.iter().position(|each| *each == key)
                && (std::mem::replace(&mut seen[index], true) || !exact)
            {
                return Err(de::Error::custom(AMBIGUOUS));
            }
            match key {
                Key::Model => found.model = fields.next_value()?,
                Key::Type => found.kind = fields.next_value()?,
                Key::Stream => found.stream = fields.next_value::<Option<_>>()? == Some(true),
                Key::Background => {
                    found.background = fields.next_value::<Option<_>>()? == Some(true)
                }
                Key::StreamOptions => {
                    let options: Option<StreamOptions> = fields.next_value()?;
                    found.asks_for_usage =
                        options.and_then(|each| each.include_usage) == Some(true);
                }
                Key::Data => _ = fields.next_value::<IgnoredAny>()?,
                Key::Input => _ = fields.next_value_seed(Walk { found, key: Key::Other })?,
                Key::Response => {
                    _ = fields.next_value_seed(Walk { found, key: Key::ModelHolder })?
                }
                key => _ = fields.next_value_seed(Walk { found, key })?,
            }
        }
        Ok(())
    }
}

/// Reads the value of a field named `key`.
struct Walk<'a> {
    found: &'a mut Inspection,
    key: Key,
}

/// What a walked value means to the object that holds it.
#[derive(Clone, Copy, Eq, PartialEq)]
enum Meaning {
    None,
    FetchTool,
    SearchTool,
    PastResult,
}

impl Walk<'_> {
    fn note_presence(&mut self) {
        match self.key {
            Key::Unbounded(what) => self.found.reaches.push(Reach::Anywhere(what)),
            Key::Search => self.found.reaches.push(Reach::WebSearch),
            _ => {}
        }
    }

    fn within_bounds<E: de::Error>(&self) -> Result<Meaning, E> {
        if self.found.reaches.len() + self.found.other_models.len() > MAX_FINDINGS {
            return Err(E::custom("too many URLs or models"));
        }
        Ok(Meaning::None)
    }
}

fn meaning_of_type(name: &str) -> Meaning {
    let tool = name.rsplit(':').next().unwrap_or(name);
    let versioned = |rest: &str| rest.bytes().all(|byte| byte == b'_' || byte.is_ascii_digit());
    if tool.strip_prefix("web_fetch").is_some_and(versioned) {
        Meaning::FetchTool
    } else if tool.ends_with("_result") {
        Meaning::PastResult
    } else if tool.starts_with("web_search") {
        Meaning::SearchTool
    } else {
        Meaning::None
    }
}

fn starts_with(text: &str, prefix: &str) -> bool {
    (text.trim_start().get(..prefix.len())).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}

impl<'de> DeserializeSeed<'de> for Walk<'_> {
    type Value = Meaning;

    fn deserialize<D: de::Deserializer<'de>>(self, deserializer: D) -> Result<Meaning, D::Error> {
        deserializer.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Walk<'_> {
    type Value = Meaning;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("JSON")
    }

    fn visit_unit<E>(self) -> Result<Meaning, E> {
        Ok(Meaning::None)
    }

    fn visit_bool<E: de::Error>(mut self, _: bool) -> Result<Meaning, E> {
        self.note_presence();
        self.within_bounds()
    }

    fn visit_i64<E: de::Error>(self, _: i64) -> Result<Meaning, E> {
        self.visit_bool(true)
    }

    fn visit_u64<E: de::Error>(self, _: u64) -> Result<Meaning, E> {
        self.visit_bool(true)
    }

    fn visit_f64<E: de::Error>(self, _: f64) -> Result<Meaning, E> {
        self.visit_bool(true)
    }

    fn visit_str<E: de::Error>(mut self, text: &str) -> Result<Meaning, E> {
        let is_url = match self.key {
            Key::Url | Key::BareUrl => !text.is_empty() && !starts_with(text, "data:"),
            Key::FileData => starts_with(text, "http:") || starts_with(text, "https:"),
            _ => false,
        };
        match self.key {
            Key::Type => return Ok(meaning_of_type(text)),
            Key::Model | Key::Models => self.found.other_models.push(text.to_owned()),
            Key::Fallbacks => self.found.open_fallbacks = true,
            _ if is_url => self.found.reaches.push(Reach::Url(text.to_owned())),
            _ => self.note_presence(),
        }
        self.within_bounds()
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Meaning, A::Error> {
        self.note_presence();
        let key = if self.key == Key::Input { Key::Other } else { self.key };
        while (items.next_element_seed(Walk { found: self.found, key })?).is_some() {}
        self.within_bounds()
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Meaning, A::Error> {
        if self.key == Key::Input {
            return IgnoredAny.visit_map(fields).map(|_| Meaning::None);
        }
        self.note_presence();
        let parent = self.key;
        // Which `type` an object has may be said last, or more than once.
        let (mut fetches, mut searches, mut is_past) = (false, false, None);
        let mut own_urls = Inspection::default();
        let mut domains: Vec<Option<Vec<String>>> = Vec::new();
        while let Some(Field { key, exact }) = fields.next_key()? {
            let key = match (parent, key) {
                (Key::Variables, _) => Key::Other,
                (Key::ToolResponse, Key::Response)
                | (Key::History, Key::BareUrl)
                | (Key::SearchResults, Key::Url | Key::BareUrl) => Key::Data,
                (Key::ModelHolder | Key::Fallbacks | Key::Tools, Key::Model) => Key::Model,
                (_, Key::Model | Key::Models) => Key::Other,
                (_, key) => key,
            };
            match key {
                Key::Data => _ = fields.next_value::<IgnoredAny>()?,
                Key::AllowedDomains => {
                    let listed: Option<Vec<String>> = fields.next_value()?;
                    domains.push(listed.filter(|_| exact));
                }
                Key::BareUrl => _ = fields.next_value_seed(Walk { found: &mut own_urls, key })?,
                key => {
                    let meaning = fields.next_value_seed(Walk { found: self.found, key })?;
                    fetches |= meaning == Meaning::FetchTool;
                    searches |= meaning == Meaning::SearchTool;
                    if key == Key::Type {
                        *is_past.get_or_insert(true) &= exact && meaning == Meaning::PastResult;
                    }
                }
            }
        }

        let reaches = &mut self.found.reaches;
        if is_past != Some(true) || parent != Key::Content {
            reaches.append(&mut own_urls.reaches);
        }
        if searches && parent == Key::Tools {
            reaches.push(Reach::WebSearch);
        }
        if fetches && domains.is_empty() {
            domains.push(None);
        }
        if fetches || parent == Key::NetworkPolicy {
            for listed in domains {
                match listed.filter(|listed| !fetches || !listed.is_empty()) {
                    Some(listed) => reaches.extend(listed.into_iter().map(Reach::Domain)),
                    None => reaches.push(Reach::Anywhere("a tool with no allowed_domains")),
                }
            }
        }
        self.within_bounds()
    }
}
