//! The content codings that a sidecar can undo, to read a body or to hand it to another client.

use std::io::Read;

use bytes::Bytes;
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use http::{HeaderMap, HeaderValue, header};

/// As much as a request body that is buffered by default.
const LARGEST_DECODED: u64 = 16 << 20;

/// Ample for text, and it keeps a tiny request from costing as much as a large one.
const MOST_INFLATION: u64 = 64;

/// A request's body, decoded if that can be done at a cost in proportion to its size.
pub fn decoded_request(fields: &HeaderMap, body: &Bytes) -> Bytes {
    let largest = (body.len() as u64 * MOST_INFLATION).min(LARGEST_DECODED);
    decode(fields, body, largest).unwrap_or_else(|| body.clone())
}

/// `None` if the coding is another, or the body is damaged or too large.
pub fn decoded(fields: &HeaderMap, body: &Bytes) -> Option<Bytes> {
    decode(fields, body, LARGEST_DECODED)
}

fn decode(fields: &HeaderMap, body: &Bytes, largest: u64) -> Option<Bytes> {
    let decoder: Box<dyn Read> = match coding(fields).as_str() {
        "identity" => return Some(body.clone()),
        "gzip" | "x-gzip" => Box::new(MultiGzDecoder::new(&body[..])),
        "deflate" => Box::new(ZlibDecoder::new(&body[..])),
        _ => return None,
    };
    let mut plain = Vec::new();
    let size = decoder.take(largest + 1).read_to_end(&mut plain).ok()?;
    (size as u64 <= largest).then(|| plain.into())
}

/// How much work it may be to decode `body` and read it.
pub fn weight(fields: &HeaderMap, body: &Bytes) -> usize {
    if fields.contains_key(header::CONTENT_ENCODING) { usize::MAX } else { body.len() }
}

/// Whether the client that sent `request` has said that it can read `answer`.
pub fn is_accepted(request: &HeaderMap, answer: &HeaderMap) -> bool {
    let coding = coding(answer);
    coding == "identity" || accepted(request).any(|name| name == coding)
}

/// Leaves in `Accept-Encoding` only what [`decoded`] takes, so that the answer can suit any resend.
pub fn accept_only_known(request: &mut HeaderMap) {
    let is_known = |name: &String| matches!(name.as_str(), "identity" | "gzip" | "deflate");
    if accepted(request).all(|name| is_known(&name)) {
        return;
    }
    let known: Vec<_> = accepted(request).filter(is_known).collect();
    let known = HeaderValue::try_from(known.join(", ")).ok().filter(|list| !list.is_empty());
    request.insert(header::ACCEPT_ENCODING, known.unwrap_or(HeaderValue::from_static("identity")));
}

fn coding(fields: &HeaderMap) -> String {
    let value =
        fields.get(header::CONTENT_ENCODING).map_or(&b"identity"[..], HeaderValue::as_bytes);
    String::from_utf8_lossy(value).trim().to_ascii_lowercase()
}

fn accepted(request: &HeaderMap) -> impl Iterator<Item = String> {
    let lists =
        request.get_all(header::ACCEPT_ENCODING).iter().filter_map(|list| list.to_str().ok());
    lists.flat_map(|list| list.split(',')).filter_map(|item| {
        let item = item.replace([' ', '\t'], "").to_ascii_lowercase();
        let (name, quality) = item.split_once(";q=").unwrap_or((&item, "1"));
        (quality.parse() != Ok(0.0_f32)).then(|| name.to_owned())
    })
}
