//! Lays the flags over the `--config` file, and that over the user's defaults.

use crate::host::Host;
use crate::options::Options;
use anyhow::{Context, Result, bail};
use serde_json::{Map, Value};
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: u64 = 16 << 20;
/// `awf setup` writes the first. Later ones take precedence.
pub const USER_FILES: [&str; 3] = ["config.json", "config.yaml", "config.yml"];

pub fn load(host: &Host, file: Option<&Path>, flags: &Options) -> Result<Options> {
    let defaults = USER_FILES.map(|name| host.config_dir.join(name));
    let mut merged = Value::Object(Map::new());
    for path in defaults.iter().map(AsRef::as_ref).filter(|path: &&Path| path.exists()).chain(file)
    {
        merge(&mut merged, read(path)?);
    }
    let flags = serde_json::to_value(flags).context("cannot read the flags")?;
    merge(&mut merged, given(flags).unwrap_or_else(|| Map::new().into()));
    Ok(serde_path_to_error::deserialize(merged)?)
}

/// Lays a subcommand's own flags over one section of the settings.
pub fn overlay<T: serde::Serialize + serde::de::DeserializeOwned>(
    base: &T,
    flags: &T,
) -> Result<T> {
    let mut merged = serde_json::to_value(base)?;
    merge(&mut merged, given(serde_json::to_value(flags)?).unwrap_or_else(|| Map::new().into()));
    Ok(serde_json::from_value(merged)?)
}

/// Reads one file, and checks its keys and types.
pub fn read(path: &Path) -> Result<Value> {
    let read = || {
        let source: Box<dyn Read> =
            if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
        let mut source = source.take(MAX_BYTES + 1);
        let text = io::read_to_string(&mut source).context("it must be a file of UTF-8 text")?;
        if source.limit() == 0 {
            bail!("it is larger than 16 MiB");
        }
        let mut value = parse(text.trim_start_matches('\u{feff}'), path)?;
        if let Some(runtime) = value.as_object_mut().and_then(|top| top.remove("containerRuntime"))
        {
            merge(&mut value, serde_json::json!({ "container": { "containerRuntime": runtime } }));
        }
        serde_path_to_error::deserialize::<_, Options>(&value)?;
        Ok(value)
    };
    read().with_context(|| format!("cannot use the config file {}", path.display()))
}

fn parse(text: &str, path: &Path) -> Result<Value> {
    let extension = path.extension().map(|extension| extension.to_ascii_lowercase());
    let value = match (serde_json::from_str(text), extension) {
        (Ok(value), _) => value,
        (Err(error), Some(extension)) if extension == "json" => return Err(error.into()),
        _ => serde_norway::from_str(text)?,
    };
    match value {
        Value::Null => Ok(Map::new().into()),
        Value::Object(_) => Ok(value),
        _ => bail!("it must hold a mapping of settings"),
    }
}

/// Mappings merge by key. Anything else, lists included, is replaced.
pub fn merge(base: &mut Value, over: Value) {
    match (base, over) {
        (Value::Object(base), Value::Object(over)) => {
            for (key, value) in over {
                merge(base.entry(key).or_insert(Value::Null), value);
            }
        }
        (base, over) => *base = over,
    }
}

/// Leaves out the flags that were not given: those that are null, false or empty.
fn given(value: Value) -> Option<Value> {
    match value {
        Value::Null | Value::Bool(false) => None,
        Value::Array(items) if items.is_empty() => None,
        Value::Object(fields) => {
            let fields: Map<_, _> =
                fields.into_iter().filter_map(|(k, v)| Some((k, given(v)?))).collect();
            (!fields.is_empty()).then(|| fields.into())
        }
        other => Some(other),
    }
}
