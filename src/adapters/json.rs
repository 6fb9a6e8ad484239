//! JSON objects read one level at a time. Values stay as the sender wrote them, and repeated keys
//! stay visible, neither of which a parsed tree allows.
//!
//! The one rule for bodies is here too: what two servers could read differently is refused.

use std::{borrow::Cow, collections::HashSet, fmt};

use http::{HeaderMap, HeaderValue, header};
use serde::{
    Deserialize, Deserializer, Serialize, Serializer,
    de::{Error, MapAccess, Visitor},
};
use serde_json::value::RawValue;

use crate::protocol::excerpt;

/// No message of ours comes near this, and a body of tiny members must not grow tenfold in memory.
pub const MAX_MEMBERS: usize = 1024;

#[derive(Debug, Default)]
pub struct Object<'j>(Vec<(String, Cow<'j, RawValue>)>);

impl<'j> Object<'j> {
    pub fn parse(json: &'j [u8]) -> serde_json::Result<Self> {
        serde_json::from_slice(json)
    }

    pub fn members(&self) -> impl Iterator<Item = (&str, &RawValue)> {
        self.0.iter().map(|(key, value)| (key.as_str(), &**value))
    }

    /// Those that are as they were read.
    pub fn into_members(self) -> impl Iterator<Item = (String, &'j RawValue)> {
        self.0.into_iter().filter_map(|(key, value)| match value {
            Cow::Borrowed(value) => Some((key, value)),
            Cow::Owned(_) => None,
        })
    }

    /// Parsers differ on which of two equal keys counts, and on which keys are equal. So no key may
    /// be there twice, and the `deciding` ones may have no other spelling than those listed.
    pub fn check_keys(&self, deciding: &[&str]) -> Result<(), String> {
        let (mut seen, folds) =
            (HashSet::new(), Vec::from_iter(deciding.iter().map(|key| fold(key))));
        for (key, _) in self.members() {
            let folded = fold(key);
            if let Some(at) = folds.iter().position(|known| *known == folded)
                && !deciding.contains(&key)
            {
                return Err(format!("write the key {} as {:?}", excerpt(key), deciding[at]));
            }
            if !seen.insert(folded) {
                return Err(format!("the key {} is there twice: send it once", excerpt(key)));
            }
        }
        Ok(())
    }

    /// The last of repeated keys, as most parsers choose.
    pub fn raw(&self, key: &str) -> Option<&RawValue> {
        self.0.iter().rev().find(|(name, _)| name == key).map(|(_, value)| &**value)
    }

    /// A member, if it is there and has the type asked for.
    pub fn get<'o, T: Deserialize<'o>>(&'o self, key: &str) -> Option<T> {
        serde_json::from_str(self.raw(key)?.get()).ok()
    }

    /// The first of `keys` that holds a string that is not empty.
    pub fn text(&self, keys: &[&str]) -> Option<String> {
        keys.iter().filter_map(|key| self.get::<String>(key)).find(|text| !text.is_empty())
    }

    /// Gives a member that exists a new value, in its place. Its repeats go: a copy for each could
    /// make a document a thousand times larger.
    pub fn replace(&mut self, key: &str, value: &RawValue) {
        let Some(place) = self.0.iter().position(|(name, _)| name == key) else { return };
        self.remove(key);
        self.0.insert(place, (key.to_owned(), Cow::Owned(value.to_owned())));
    }

    pub fn remove(&mut self, key: &str) {
        self.0.retain(|(name, _)| name != key);
    }
}

/// A name as the laxest parser sees it. Go's ignores letter case, Unicode's included, and can
/// ignore `_` and `-`; C's stop at a NUL.
pub fn fold(name: &str) -> String {
    let name = name.split('\0').next().unwrap_or_default();
    name.to_uppercase().to_lowercase().replace(|c: char| !c.is_alphanumeric(), "")
}

/// Refuses headers that would make a server read a body as anything but JSON in UTF-8.
pub fn check_encoding(fields: &HeaderMap) -> Result<(), String> {
    let text = |value: &HeaderValue| String::from_utf8_lossy(value.as_bytes()).to_lowercase();
    let values = |name| fields.get_all(name).into_iter().map(text);
    if let Some(coding) = values(header::CONTENT_ENCODING).find(|coding| coding != "identity") {
        return Err(format!("its body is encoded as {}: send it plain", excerpt(&coding)));
    }
    let is_plain_json = |kind: &str| {
        let kind = kind.replace([' ', '\t', '"'], "");
        let (kind, parameters) = kind.split_once(';').unwrap_or((&kind, ""));
        kind.starts_with("application/")
            && (kind == "application/json" || kind.ends_with("+json"))
            && matches!(parameters, "" | "charset=utf-8" | "charset=utf8")
    };
    match values(header::CONTENT_TYPE).find(|kind| !is_plain_json(kind)) {
        Some(kind) => {
            Err(format!("its type is {}: send application/json in UTF-8", excerpt(&kind)))
        }
        None => Ok(()),
    }
}

pub fn raw(value: &impl Serialize) -> Box<RawValue> {
    serde_json::value::to_raw_value(value).expect("keys are strings, so this cannot fail")
}

pub fn into_bytes(value: Box<RawValue>) -> bytes::Bytes {
    String::from(Box::<str>::from(value)).into()
}

impl Serialize for Object<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

impl<'j> Deserialize<'j> for Object<'j> {
    fn deserialize<D: Deserializer<'j>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Members)
    }
}

struct Members;

impl<'j> Visitor<'j> for Members {
    type Value = Object<'j>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON object")
    }

    /// The default would quote the whole string in the error.
    fn visit_str<E: Error>(self, _: &str) -> Result<Object<'j>, E> {
        Err(E::custom("found a string, expected a JSON object"))
    }

    fn visit_map<A: MapAccess<'j>>(self, mut map: A) -> Result<Object<'j>, A::Error> {
        let mut members = Vec::new();
        while let Some((key, value)) = map.next_entry::<String, &RawValue>()? {
            if members.len() == MAX_MEMBERS {
                return Err(A::Error::custom(format!("an object has over {MAX_MEMBERS} members")));
            }
            members.push((key, Cow::Borrowed(value)));
        }
        Ok(Object(members))
    }
}
