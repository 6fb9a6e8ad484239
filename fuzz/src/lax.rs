//! JSON as a lenient server reads it, written apart from the sidecar's own reader so as to judge it.

use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

/// Every value that some parser finds by following `keys`: it may ignore letter case and
/// underscores, and may take either of two equal keys.
pub fn values<'j>(json: &'j str, keys: &[&str]) -> Vec<&'j str> {
    let Some((key, rest)) = keys.split_first() else { return vec![json] };
    let members = serde_json::Deserializer::from_str(json).deserialize_map(Members);
    let named = members.into_iter().flatten().filter(|(name, _)| is_spelling(name, key));
    named.flat_map(|(_, value)| values(value.get(), rest)).collect()
}

/// Those of [`values`] that are strings.
pub fn texts(json: &str, keys: &[&str]) -> Vec<String> {
    values(json, keys).into_iter().filter_map(|value| serde_json::from_str(value).ok()).collect()
}

pub fn is_spelling(name: &str, of: &str) -> bool {
    name.replace('_', "").to_uppercase() == of.to_uppercase()
}

struct Members;

impl<'j> Visitor<'j> for Members {
    type Value = Vec<(String, &'j RawValue)>;

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'j>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect()
    }
}
