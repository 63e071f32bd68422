//! Lays the flags over the `--config` file, and that over the user's defaults.

use crate::host::Host;
use crate::options::{Options, docker};
use anyhow::{Context, Result, bail, ensure};
use awf_runtime::Problems;
use serde_json::{Map, Value};
use serde_path_to_error::Segment;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

const MAX_BYTES: u64 = 16 << 20;
const MAX_PROBLEMS: usize = 20;
/// `awf setup` writes the first. Later ones take precedence.
pub const USER_FILES: [&str; 3] = ["config.json", "config.yaml", "config.yml"];

pub fn load(host: &Host, file: Option<&Path>, flags: &Options) -> Result<Options> {
    let defaults = USER_FILES.map(|name| host.config_dir.join(name));
    let mut merged = Value::Object(Map::new());
    for path in defaults.iter().map(AsRef::as_ref).filter(|path: &&Path| path.exists()).chain(file)
    {
        merge(&mut merged, read(path)?);
    }
    if flags.container.host_tools {
        merge(
            &mut merged,
            serde_json::json!({ "container": { "image": null, "noHostTools": false } }),
        );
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
        relocate(&mut value);
        check(value.clone())?;
        Ok(value)
    };
    read().with_context(|| format!("cannot use the config file {}", path.display()))
}

/// Keys that the original AWF has in another place: the object that holds them there, and here.
fn relocations() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    let docker = docker::KEYS.into_iter().map(|key| (key, "/container", "docker"));
    docker.chain([("containerRuntime", "", "container")])
}

fn relocate(config: &mut Value) {
    for (key, from, to) in relocations() {
        let holder = config.pointer_mut(from).and_then(Value::as_object_mut);
        if let Some(value) = holder.and_then(|holder| holder.remove(key)) {
            merge(config, serde_json::json!({ to: { key: value } }));
        }
    }
}

/// Serde stops at the first fault, so each faulty key is taken out and the rest is read again.
fn check(mut config: Value) -> Result<(), Problems> {
    let mut problems = Problems::default();
    for _ in 0..MAX_PROBLEMS {
        let Err(error) = serde_path_to_error::deserialize::<_, Options>(&config) else { break };
        let keys = error.path().iter().map_while(|part| match part {
            Segment::Map { key } => Some(key.as_str()),
            _ => None,
        });
        let keys: Vec<_> = keys.collect();
        problems.add(format!("{}: {}", error.path(), explain(&error.inner().to_string())));
        let Some((key, parents)) = keys.split_last() else { break };
        let holder = parents.iter().try_fold(&mut config, |value, key| value.get_mut(key));
        if holder.and_then(Value::as_object_mut).and_then(|holder| holder.remove(*key)).is_none() {
            break;
        }
    }
    problems.finish()
}

/// Turns serde's list of the expected keys into the likeliest one.
fn explain(message: &str) -> String {
    let mut quoted = message.split('`').skip(1).step_by(2);
    let Some(given) = quoted.next().filter(|_| message.starts_with("unknown field")) else {
        return message.to_owned();
    };
    let likeness = |key: &&str| strsim::jaro_winkler(&given.to_lowercase(), &key.to_lowercase());
    let likeliest =
        quoted.filter(|key| likeness(key) > 0.8).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    likeliest
        .map_or_else(|| "unknown key".to_owned(), |key| format!("unknown key; did you mean {key}?"))
}

/// The JSON Schema of a config file.
pub fn schema() -> Value {
    let inlined =
        schemars::generate::SchemaSettings::draft07().with(|s| s.inline_subschemas = true);
    let mut schema = inlined.into_generator().into_root_schema_for::<Options>().to_value();
    schema["title"] = "AWF settings".into();
    for (key, from, to) in relocations() {
        let property = schema["properties"][to]["properties"][key].clone();
        if let Some(holder) = schema.pointer_mut(&from.replace('/', "/properties/")) {
            holder["properties"][key] = property;
        }
    }
    strip_defaults(&mut schema);
    schema
}

/// An unset option's `null` is not its default, which the description gives.
fn strip_defaults(schema: &mut Value) {
    if let Value::Object(fields) = schema {
        fields.remove("default");
        fields.values_mut().for_each(strip_defaults);
    }
}

fn parse(text: &str, path: &Path) -> Result<Value> {
    ensure!(!text.trim().is_empty(), "it is empty");
    let is_json = path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
    let value = match (serde_json::from_str(text), awf_policy::from_yaml(text)) {
        (Err(error), _) if is_json => {
            return Err(error).context("it must be plain JSON, without comments or a code fence");
        }
        // JSON is YAML too, and only that reader refuses a key that is given twice.
        (_, Err(error @ awf_policy::YamlError::DuplicateMappingKey { .. })) => {
            return Err(error.into());
        }
        (Ok(value), _) => value,
        (Err(_), yaml) => {
            yaml.context("it must be JSON, or YAML indented with spaces and without a code fence")?
        }
    };
    match value {
        Value::Null => Ok(Map::new().into()),
        value @ Value::Object(_) => Ok(value),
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
