//! Keeps a secret that an upstream echoes from reaching the guest.

mod body;

use base64::{
    Engine,
    prelude::{BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD},
};
use bytes::{Bytes, BytesMut};
use http::{HeaderMap, HeaderValue};
use memchr::memmem::Finder;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

pub use self::body::{Scrubbed, UnreadableEncoding, UpstreamBody};
pub(crate) use self::body::{ask_for_readable_response, response};
use crate::{Secret, secret::MIN_SECRET_LEN};

/// Finds whole secrets, in each spelling that servers give them, and overwrites them in place.
///
/// A part of a secret is left alone: replacing it would let a guest that can get text echoed
/// confirm a guess one character at a time.
pub(crate) struct Scrubber {
    spellings: Vec<Spelling>,
    shortest: usize,
    longest: usize,
    /// The bytes that any token might hold, and any others in these secrets.
    alphabet: [bool; 256],
}

struct Spelling {
    finder: Finder<'static>,
    /// As long as what it replaces, so that lengths and offsets in the response stay true.
    stand_in: Vec<u8>,
}

impl Scrubber {
    /// Takes each secret with the text to show in its place, which is padded with stars.
    pub(crate) fn new<'a>(pairs: impl IntoIterator<Item = (&'a Secret, &'a str)>) -> Self {
        let mut spellings: Vec<Spelling> = Vec::new();
        for (secret, stand_in) in pairs {
            if secret.expose().len() < MIN_SECRET_LEN {
                continue;
            }
            for (real, stand_in) in spell(secret.expose()).into_iter().zip(spell(stand_in)) {
                let real = real.into_bytes();
                if spellings.iter().all(|known| known.finder.needle() != real) {
                    let mut stand_in = stand_in.into_bytes();
                    stand_in.resize(real.len(), b'*');
                    let finder = Finder::new(&real).into_owned();
                    spellings.push(Spelling { finder, stand_in });
                }
            }
        }
        // Longest first, so that a secret inside another does not break the outer one's match.
        spellings.sort_by_key(|each| std::cmp::Reverse(each.stand_in.len()));
        let mut alphabet = [false; 256];
        let tokens = (b'0'..=b'9').chain(b'A'..=b'Z').chain(b'a'..=b'z').chain(*b"+/=_-.%");
        let needles = spellings.iter().flat_map(|each| each.finder.needle());
        for byte in tokens.chain(needles.copied()) {
            alphabet[usize::from(byte)] = true;
        }
        Self {
            shortest: spellings.last().map_or(usize::MAX, |each| each.stand_in.len()),
            longest: spellings.first().map_or(0, |each| each.stand_in.len()),
            spellings,
            alphabet,
        }
    }

    /// Overwrites each secret with stars.
    pub(crate) fn masking(secrets: &[Secret]) -> Self {
        Self::new(secrets.iter().map(|secret| (secret, "")))
    }

    fn finds(&self, text: &[u8]) -> bool {
        text.len() >= self.shortest
            && (self.spellings.iter()).any(|each| each.finder.find(text).is_some())
    }

    pub(crate) fn clean(&self, text: Bytes) -> Bytes {
        if !self.finds(&text) {
            return text;
        }
        let mut text = BytesMut::from(text);
        for Spelling { finder, stand_in } in &self.spellings {
            let mut rest = &mut text[..];
            while let Some(start) = finder.find(rest) {
                let (found, after) = rest[start..].split_at_mut(stand_in.len());
                found.copy_from_slice(stand_in);
                rest = after;
            }
        }
        text.freeze()
    }

    pub(crate) fn clean_text(&self, text: &str) -> String {
        let clean = self.clean(Bytes::copy_from_slice(text.as_bytes()));
        String::from_utf8_lossy(&clean).into_owned()
    }

    fn clean_headers(&self, headers: &mut HeaderMap) {
        // Names arrive in lower case, which hides little of a secret.
        let telling = |name: &&http::HeaderName| {
            let name = name.as_str().as_bytes();
            name.len() >= self.shortest
                && self.spellings.iter().any(|each| {
                    let real = each.finder.needle();
                    (name.windows(real.len())).any(|part| part.eq_ignore_ascii_case(real))
                })
        };
        for name in headers.keys().filter(telling).cloned().collect::<Vec<_>>() {
            headers.remove(name);
        }
        for value in headers.values_mut() {
            if self.finds(value.as_bytes()) {
                let clean = self.clean(Bytes::copy_from_slice(value.as_bytes()));
                *value = HeaderValue::from_maybe_shared(clean)
                    .expect("printable ASCII in a header value leaves it valid");
            }
        }
    }

    /// How many bytes at the end of `text` could be the start of a secret.
    ///
    /// This is the whole trailing word, whether or not a secret begins that way: otherwise the
    /// delay would tell the guest that its guess was right. An event or a line ends in a
    /// newline, so streams are not held up.
    fn undecided(&self, text: &[u8]) -> usize {
        let tail = text.iter().rev().take(self.longest.saturating_sub(1));
        tail.take_while(|byte| self.alphabet[usize::from(**byte)]).count()
    }
}

/// `text` as it is, and as it appears in URLs, JSON, HTML and base64.
fn spell(text: &str) -> Vec<String> {
    const RESERVED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.').remove(b'~');
    const RESERVED_IN_PATH: &AsciiSet = &RESERVED.remove(b'/');
    let in_url = utf8_percent_encode(text, RESERVED);
    let lower_hex = |part: &str| match part.starts_with('%') {
        true => part.to_ascii_lowercase(),
        false => part.to_owned(),
    };
    let in_json = text.replace('\\', r"\\").replace('"', r#"\""#);
    let escaped = |special: &str, escape: fn(u32) -> String| {
        let letters = text.chars().map(|letter| match letter {
            _ if special.contains(letter) => escape(letter.into()),
            '"' | '\\' => format!(r"\{letter}"),
            _ => letter.to_string(),
        });
        letters.collect()
    };
    let in_html = text.replace('&', "&amp;").replace('"', "&quot;");
    let mut spellings = vec![
        text.to_owned(),
        in_url.to_string(),
        in_url.map(lower_hex).collect(),
        utf8_percent_encode(text, RESERVED_IN_PATH).to_string(),
        in_json.replace('/', r"\/"),
        in_json,
        // As Go, Gson and .NET write JSON.
        escaped("<>&", |code| format!(r"\u{code:04x}")),
        escaped("<>&='", |code| format!(r"\u{code:04x}")),
        escaped("<>&+'`\"", |code| format!(r"\u{code:04X}")),
        in_html.replace('<', "&lt;").replace('>', "&gt;"),
    ];
    // Inside longer base64 the text starts at one of three offsets. The characters at either
    // edge depend on its neighbours, and are left out.
    for engine in [BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE_NO_PAD] {
        for offset in 0..3 {
            let encoded = engine.encode(" ".repeat(offset) + text);
            let inner = (offset * 8).div_ceil(6)..(offset + text.len()) * 8 / 6;
            spellings.push(encoded.get(inner).unwrap_or_default().to_owned());
        }
    }
    spellings
}
