//! Edits a request's outermost fields. The others keep their order and their bytes.

use std::fmt;

use bytes::Bytes;
use serde::{
    Deserialize, Serialize, Serializer,
    de::{Deserializer, MapAccess, Visitor},
};
use serde_json::{
    Map, Value, json,
    value::{RawValue, to_raw_value},
};

use super::route::Api;

#[derive(Default)]
pub(super) struct Object(Vec<(String, Box<RawValue>)>);

impl Object {
    pub(super) fn parse(json: &[u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json)
    }

    pub(super) fn to_bytes(&self) -> Bytes {
        serde_json::to_vec(self).expect("an object is plain data").into()
    }

    fn raw(&self, name: &str) -> Option<&str> {
        let (_, value) = self.0.iter().rfind(|(each, _)| each == name)?;
        Some(value.get())
    }

    fn get<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Option<T> {
        serde_json::from_str(self.raw(name)?).ok()
    }

    pub(super) fn set(&mut self, name: &str, value: &impl Serialize) {
        let value = to_raw_value(value).expect("a field is plain data");
        match self.0.iter_mut().rfind(|(each, _)| each == name) {
            Some((_, old)) => *old = value,
            None => self.0.push((name.to_owned(), value)),
        }
    }

    pub(super) fn set_default(&mut self, name: &str, value: &str) {
        if self.raw(name).is_none() {
            self.set(name, &value);
        }
    }

    pub(super) fn remove(&mut self, name: &str) {
        self.0.retain(|(each, _)| each != name);
    }

    /// A chat stream reports usage only when asked to.
    pub(super) fn ask_for_usage(&mut self) {
        let mut options: Map<String, Value> = self.get("stream_options").unwrap_or_default();
        options.insert("include_usage".to_owned(), true.into());
        self.set("stream_options", &options);
    }

    /// Adds `text` as a system message, after those that are there.
    pub(super) fn add_system_message(&mut self, api: Api, text: &str) {
        let block = |text: &str| json!({"type": "text", "text": text});
        match api {
            Api::Chat => self.push("messages", &json!({"role": "system", "content": text})),
            Api::Messages => {
                if let Some(system) = self.get::<String>("system") {
                    let blocks = (!system.is_empty()).then(|| block(&system));
                    self.set("system", &blocks.as_slice());
                }
                self.push("system", &block(text));
            }
            Api::Responses => {
                if let Some(prompt) = self.get::<String>("input") {
                    self.set("input", &[json!({"role": "user", "content": prompt})]);
                }
                self.push("input", &json!({"role": "system", "content": text}));
            }
            Api::GenerateContent => {
                let snake_case = Some("system_instruction").filter(|name| self.raw(name).is_some());
                let name = snake_case.unwrap_or("systemInstruction");
                let mut instruction: Self = self.get(name).unwrap_or_default();
                instruction.push("parts", &json!({"text": text}));
                self.set(name, &instruction);
            }
            _ => {}
        }
    }

    /// Appends to the list `name`. A value that is no list becomes its first item.
    fn push(&mut self, name: &str, item: &Value) {
        let single = || self.get::<Option<Box<RawValue>>>(name).flatten().into_iter().collect();
        let mut items: Vec<Box<RawValue>> = self.get(name).unwrap_or_else(single);
        items.push(to_raw_value(item).expect("an item is plain data"));
        self.set(name, &items);
    }
}

impl Serialize for Object {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

impl<'de> Deserialize<'de> for Object {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Object {
    type Value = Self;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some(field) = fields.next_entry()? {
            self.0.push(field);
        }
        Ok(self)
    }
}
