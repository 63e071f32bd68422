use std::io;

pub(crate) type Result<T> = std::result::Result<T, Error>;

/// Text that came from an image or a registry is quoted with `{:?}`, so it stays text.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{reference:?} is not an image reference: {why}")]
    Reference { reference: String, why: &'static str },
    #[error("the image {0:?} has not been pulled; run: awf image pull {command}", command = quote(.0))]
    NotPulled(String),
    #[error("cannot {what}")]
    Io { what: String, source: io::Error },
    #[error("{what} is not valid")]
    Json { what: String, source: serde_json::Error },
    #[error("{what} does not match its digest {wanted}, so it is damaged or was tampered with")]
    Mismatch { what: String, wanted: crate::Digest },
    #[error("the image cannot be used: {0}")]
    Unusable(String),
    #[error("the image is past the limit of {0}")]
    Limit(&'static str),
    #[error("cannot unpack {path:?}: {why}")]
    Entry { path: String, why: &'static str },
    #[error("{0}")]
    Registry(String),
}

fn quote(word: &str) -> String {
    let plain = word.chars().all(|c| c.is_ascii_alphanumeric() || "/:@._-".contains(c));
    if plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

pub(crate) trait Context<T> {
    /// Completes "cannot ...".
    fn to(self, what: impl std::fmt::Display) -> Result<T>;
}

impl<T> Context<T> for io::Result<T> {
    fn to(self, what: impl std::fmt::Display) -> Result<T> {
        // One of our own errors may have come up through a reader.
        self.map_err(|error| match error.downcast::<Error>() {
            Ok(ours) => ours,
            Err(source) => Error::Io { what: what.to_string(), source },
        })
    }
}

pub(crate) fn parse_json<T: serde::de::DeserializeOwned>(
    bytes: &[u8],
    what: impl std::fmt::Display,
) -> Result<T> {
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
        .map_err(|source| Error::Json { what: what.to_string(), source })
}
