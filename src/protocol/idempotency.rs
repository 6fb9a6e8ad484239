//! A profile's word on what makes two calls the same, for clients that send no message id.

use std::time::Duration;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::excerpt;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct Idempotency {
    /// JSON pointers into the arguments, `arguments`, `header` or `none`. Default: the message id.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "key_schema")]
    pub key: Option<KeySource>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub scope: Option<KeyScope>,
    /// How long a key is remembered after its call ends. Default: 24h, or 10m for `arguments`.
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub within: Option<Duration>,
    /// How long its answer is kept. Default: 1h.
    #[serde(with = "humantime_serde", skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<String>")]
    pub keep_answer: Option<Duration>,
    /// Answers that mean nothing happened, beside a 4xx: statuses, and `tool_error`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(with = "Option<Vec<Value>>")]
    pub retry_on: Option<Vec<RetryOn>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum KeySource {
    Pointers(Vec<String>),
    Arguments,
    /// The message id, which a call must then have.
    Header,
    /// Not even the message id.
    None,
}

/// Whose calls can be the same.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum KeyScope {
    Caller,
    Agent,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Value", into = "Value")]
pub enum RetryOn {
    Status(u16),
    ToolError,
}

impl Idempotency {
    pub const WITHIN: Duration = Duration::from_secs(24 * 3600);
    pub const KEEP_ANSWER: Duration = Duration::from_secs(3600);

    /// The most for `within` and `keep_answer`. A store's loss can be noticed for that long.
    pub const LONGEST: Duration = Self::WITHIN.saturating_mul(30);

    /// The same arguments may well be meant twice, a while apart.
    const ARGUMENTS_WITHIN: Duration = Duration::from_secs(600);

    /// These settings, with `wider` ones where they are silent.
    pub fn or(&self, wider: &Self) -> Self {
        Self {
            key: self.key.clone().or_else(|| wider.key.clone()),
            scope: self.scope.or(wider.scope),
            within: self.within.or(wider.within),
            keep_answer: self.keep_answer.or(wider.keep_answer),
            retry_on: self.retry_on.clone().or_else(|| wider.retry_on.clone()),
        }
    }

    /// How long a declared key is remembered.
    pub fn key_life(&self) -> Duration {
        let is_arguments = self.key == Some(KeySource::Arguments);
        self.within.unwrap_or(if is_arguments { Self::ARGUMENTS_WITHIN } else { Self::WITHIN })
    }
}

impl KeySource {
    pub fn is_in_body(&self) -> bool {
        matches!(self, Self::Pointers(_) | Self::Arguments)
    }
}

impl TryFrom<Value> for KeySource {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = |item: Value| item.as_str().map_or(item.to_string(), |text| text.trim().into());
        let items: Vec<String> = match value {
            Value::Array(items) => items.into_iter().map(text).collect(),
            one => vec![text(one)],
        };
        match items.as_slice() {
            [] => Err("write arguments, header, none, or pointers as in [/order_id]".to_owned()),
            [word] if word.eq_ignore_ascii_case("arguments") => Ok(Self::Arguments),
            [word] if word.eq_ignore_ascii_case("header") => Ok(Self::Header),
            [word] if word.eq_ignore_ascii_case("none") => Ok(Self::None),
            _ => items
                .iter()
                .try_for_each(|item| check_pointer(item))
                .map(|()| Self::Pointers(items)),
        }
    }
}

fn check_pointer(pointer: &str) -> Result<(), String> {
    let remedy = if !pointer.starts_with('/') {
        "begin it with /, as in [/order_id], or write arguments, header or none"
    } else if pointer.split('~').skip(1).any(|escaped| !escaped.starts_with(['0', '1'])) {
        "write ~ as ~0, and a / within a name as ~1"
    } else {
        return Ok(());
    };
    Err(format!("{} is not a JSON pointer: {remedy}", excerpt(pointer)))
}

impl From<KeySource> for Value {
    fn from(source: KeySource) -> Self {
        match source {
            KeySource::Pointers(pointers) => pointers.into(),
            KeySource::Arguments => "arguments".into(),
            KeySource::Header => "header".into(),
            KeySource::None => "none".into(),
        }
    }
}

fn key_schema(_: &mut SchemaGenerator) -> Schema {
    json_schema!({"anyOf": [
        {"enum": ["arguments", "header", "none"]},
        {"type": "array", "items": {"type": "string", "format": "json-pointer"}},
    ]})
}

impl TryFrom<Value> for RetryOn {
    type Error = String;

    fn try_from(value: Value) -> Result<Self, String> {
        let text = value.as_str().map_or(value.to_string(), str::to_owned);
        match text.parse() {
            Ok(status @ 200..600) => Ok(Self::Status(status)),
            _ if text.replace('-', "_").eq_ignore_ascii_case("tool_error") => Ok(Self::ToolError),
            _ => Err(format!(
                "{} is no answer: write a status, as in 503, or tool_error",
                excerpt(&text)
            )),
        }
    }
}

impl From<RetryOn> for Value {
    fn from(answer: RetryOn) -> Self {
        match answer {
            RetryOn::Status(status) => status.into(),
            RetryOn::ToolError => "tool_error".into(),
        }
    }
}
