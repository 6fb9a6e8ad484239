//! Where a card is served, and how it is told from other pages.

use serde::Deserialize;

use crate::adapters::json::Object;

/// Where a card is served, the current place first.
pub const PATHS: [&str; 2] = ["/.well-known/agent-card.json", "/.well-known/agent.json"];

/// Cards run to a few KiB; one is held in memory while it is read.
pub const LARGEST: usize = 1 << 20;

/// 1.0, as JSON and as protobuf spell it, and 0.3.
pub const INTERFACE_LISTS: [&str; 4] = [
    "supportedInterfaces",
    "supported_interfaces",
    "additionalInterfaces",
    "additional_interfaces",
];

/// Tells a card, even a faulty one, from the page of a server that answers every path.
pub fn is_meant_as_one(page: &[u8]) -> bool {
    let marks = ["skills", "protocolVersion", "preferredTransport", "defaultInputModes"];
    let Ok(card) = parse(page) else { return page.trim_ascii_start().starts_with(b"{") };
    let has = |key: &str| card.raw(key).is_some();
    marks.into_iter().chain(INTERFACE_LISTS).any(has) || (has("name") && has("url"))
}

/// The URLs of its interfaces, if a document that nobody expected to be a card is one.
pub fn urls_if_card(document: &[u8]) -> Vec<String> {
    let is_card = |card: &Object<'_>| {
        card.text(&["name"]).is_some()
            && card.raw("skills").is_some_and(|skills| skills.get().starts_with('['))
    };
    let Some(card) = parse(document).ok().filter(is_card) else { return Vec::new() };
    let listed = INTERFACE_LISTS.iter().flat_map(|key| list(&card, key).unwrap_or_default());
    listed.filter_map(|interface| interface.text(&["url"])).chain(card.text(&["url"])).collect()
}

/// What comes before the card's own place in `path`.
pub fn mount_of(path: &str) -> Option<&str> {
    PATHS.iter().find_map(|page| path.strip_suffix(page))
}

pub fn parse(card: &[u8]) -> Result<Object<'_>, String> {
    let card = crate::protocol::without_bom(card);
    Object::parse(card).map_err(|error| format!("it is not a JSON object: {error}"))
}

pub fn list<'c>(card: &'c Object<'_>, key: &str) -> Result<Vec<Object<'c>>, String> {
    let Some(raw) = card.raw(key) else { return Ok(Vec::new()) };
    let list = Option::<Vec<Object<'c>>>::deserialize(raw);
    list.map(Option::unwrap_or_default).map_err(|_| format!("its {key} is not a list of objects"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_echo_of_the_request_is_no_card() {
        assert!(!is_meant_as_one(br#"{"method": "GET", "url": "/.well-known/agent-card.json"}"#));
        assert!(!is_meant_as_one(b"<html>") && is_meant_as_one(br#"{"name": "cut sh"#));
    }
}
