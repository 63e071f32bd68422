//! YAML, read one way for rulesets and for settings.

use serde::de::DeserializeOwned;

pub use serde_saphyr::Error as YamlError;

/// Reads plain scalars as YAML 1.2 does, so that `no`, `1_0` and `007` stay text.
pub fn from_yaml<T: DeserializeOwned>(text: &str) -> Result<T, YamlError> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        allow_numeric_underscores: false,
        leading_zero_numbers_as_strings: true,
        with_snippet: false,
    };
    serde_saphyr::from_str_with_options(text, options)
}
