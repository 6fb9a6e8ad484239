//! The member of W3C `baggage` that holds a handle, so that OpenTelemetry carries it through an
//! agent. It goes no further than from a sidecar to its own agent and back.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode;

pub const BAGGAGE: HeaderName = HeaderName::from_static("baggage");

const KEY: &[u8] = b"agent-reach-delegation";

/// What every propagator must carry. Past either, one may drop the whole header.
const LONGEST: usize = 8192;
const MEMBERS: usize = 64;

/// Removes our members, and gives their values.
pub fn take_handles(fields: &mut HeaderMap) -> Vec<Vec<u8>> {
    let handles: Vec<_> = members(fields).filter_map(handle_in).collect();
    if !handles.is_empty() {
        let others: Vec<_> = members(fields).filter(|it| handle_in(it).is_none()).collect();
        set(others.join(&b','), fields);
    }
    handles
}

/// Puts `handle` first. Members that do not fit after it are dropped, or a caller could shed its
/// subject by sending many.
pub fn put_handle(fields: &mut HeaderMap, handle: &HeaderValue) {
    let mut text = [KEY, b"=", handle.as_bytes()].concat();
    for member in members(fields).take(MEMBERS - 1) {
        if text.len() + 1 + member.len() <= LONGEST {
            text.push(b',');
            text.extend_from_slice(member);
        }
    }
    set(text, fields);
}

/// `text` with our members' values masked. MCP clients copy baggage into a request's body too.
pub fn mask_handles(text: &[u8]) -> Cow<'_, [u8]> {
    let mut masked = Cow::Borrowed(text);
    for start in memchr::memmem::find_iter(text, &[KEY, b"="].concat()) {
        let value = masked.to_mut()[start + KEY.len() + 1..].iter_mut();
        let is_of_handle = |byte: &&mut u8| byte.is_ascii_alphanumeric() || b"-_".contains(byte);
        value.take_while(is_of_handle).for_each(|byte| *byte = b'*');
    }
    masked
}

fn members(fields: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let lists = fields.get_all(BAGGAGE).into_iter().map(HeaderValue::as_bytes);
    let members = lists.flat_map(|list| list.split(|byte| *byte == b',')).map(<[u8]>::trim_ascii);
    members.filter(|member| !member.is_empty())
}

/// Propagators decode and trim a key, so whatever could come out of that as ours counts as ours.
fn handle_in(member: &[u8]) -> Option<Vec<u8>> {
    let mut parts = member.split(|byte| matches!(byte, b'=' | b';'));
    let letters = percent_decode(parts.next()?).filter(|it| it.is_ascii_graphic() && *it != b'+');
    let is_ours = letters.map(|letter| letter.to_ascii_lowercase()).eq(KEY.iter().copied());
    is_ours.then(|| percent_decode(parts.next().unwrap_or_default().trim_ascii()).collect())
}

fn set(text: Vec<u8>, fields: &mut HeaderMap) {
    match HeaderValue::try_from(text).ok().filter(|value| !value.is_empty()) {
        Some(value) => fields.insert(BAGGAGE, value),
        None => fields.remove(BAGGAGE),
    };
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of(lines: &[&str]) -> HeaderMap {
        lines.iter().map(|line| (BAGGAGE, line.parse().unwrap())).collect()
    }

    #[test]
    fn every_spelling_of_our_member_is_taken_and_the_rest_stays() {
        let mut fields =
            of(&["a=1;p, agent-reach-delegation = h%2D1;p", "+Agent%2dreach-delegation=2,b=2"]);
        assert_eq!(take_handles(&mut fields), [&b"h-1"[..], b"2"]);
        assert_eq!(fields, of(&["a=1;p,b=2"]));
        let mut untouched = of(&["a = 1 , b=2", "agent-reach-delegations=3"]);
        assert!(take_handles(&mut untouched).is_empty() && untouched.len() == 2);
    }

    #[test]
    fn no_baggage_crowds_the_handle_out() {
        for crowd in ["a=1,".repeat(500), format!("a={}", "x".repeat(LONGEST - 2))] {
            let mut fields = of(&[&crowd]);
            put_handle(&mut fields, &HeaderValue::from_static("h"));
            assert!(fields[BAGGAGE].len() <= LONGEST && members(&fields).count() <= MEMBERS);
            assert_eq!(take_handles(&mut fields), [b"h"]);
        }
    }
}
