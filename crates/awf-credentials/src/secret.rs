//! The type that holds a credential, and the host environment that credentials come from.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fmt,
};

use http::HeaderValue;

use crate::Error;

/// Shorter values occur in ordinary text by chance, so they are not searched for inside it.
pub(crate) const MIN_SECRET_LEN: usize = 8;

/// A credential: printable ASCII that nothing outside this crate can read, print or serialise.
///
/// ```compile_fail
/// fn print(secret: awf_credentials::Secret) -> String { format!("{secret}") }
/// ```
#[derive(Clone)]
pub struct Secret(Box<str>);

impl Secret {
    /// `None` unless `value` is one non-empty line of printable ASCII.
    pub(crate) fn new(value: &str) -> Option<Self> {
        let printable = value.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        (printable && !value.is_empty()).then(|| Self(value.into()))
    }

    pub(crate) fn expose(&self) -> &str {
        &self.0
    }

    /// `prefix` and the secret as a header value, which its own `Debug` hides.
    pub(crate) fn header(&self, prefix: &str) -> HeaderValue {
        sensitive_header(format!("{prefix}{}", self.0))
    }

    pub(crate) fn occurs_in(&self, text: &[u8]) -> bool {
        if self.0.len() < MIN_SECRET_LEN {
            return text == self.0.as_bytes();
        }
        memchr::memmem::find(text, self.0.as_bytes()).is_some()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Secret(..)")
    }
}

pub(crate) fn sensitive_header(printable: String) -> HeaderValue {
    let mut value = HeaderValue::try_from(printable).expect("printable ASCII is a header value");
    value.set_sensitive(true);
    value
}

/// The environment that `awf` was started with.
#[derive(Clone, Copy)]
pub(crate) struct HostEnv<'a>(pub(crate) &'a BTreeMap<OsString, OsString>);

impl<'a> HostEnv<'a> {
    /// A variable without the white space around it. An empty one counts as unset.
    pub(crate) fn text(self, name: &str) -> Option<&'a str> {
        let value = self.0.get(OsStr::new(name))?.to_str()?.trim();
        (!value.is_empty()).then_some(value)
    }

    pub(crate) fn secret(self, name: &str) -> Result<Option<Secret>, Error> {
        let Some(value) = self.0.get(OsStr::new(name)) else {
            return Ok(None);
        };
        match value.to_string_lossy().trim() {
            "" => Ok(None),
            value => {
                Secret::new(value).map(Some).ok_or_else(|| Error::MalformedSecret(name.to_owned()))
            }
        }
    }
}

/// Whether a shell could name this variable.
pub(crate) fn is_variable_name(name: &[u8]) -> bool {
    name.first().is_some_and(|first| !first.is_ascii_digit())
        && name.iter().all(|byte| byte.is_ascii_alphanumeric() || *byte == b'_')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn debug_output_holds_no_secret() {
        let secret = Secret::new("correct-horse").unwrap();
        assert_eq!(format!("{secret:?} {:?}", secret.header("")), "Secret(..) Sensitive");
    }
}
