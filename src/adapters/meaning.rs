//! What a request means, as a digest that every resend of it shares however a client writes it out;
//! and the key that a profile declares for it.

use aws_lc_rs::digest::{Context, SHA256};
use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, header};
use percent_encoding::percent_decode;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    adapter::Adapter,
    canonical::{self, MOST_MEMBERS, Members, write},
    coding,
    json::{Object, fold},
    jsonrpc,
    operation::{Key, Operation, Request},
};
use crate::protocol::{Code, KeySource, Problem, excerpt, headers};

/// What a JSON-RPC client writes anew for each try.
const PER_TRY: Members<'_> = &[&["id"], &["params", "_meta"]];

/// Sets [`Operation::key`], and the request's id if only now the body shows that it has one.
pub fn derive_key(
    adapter: &dyn Adapter,
    request: Request<'_>,
    operation: &mut Operation,
    source: Option<&KeySource>,
) -> Result<(), Problem> {
    let body =
        request.body.map(|body| json_without_bom(coding::decoded_request(request.fields, body)));
    let mut out = Context::new(&SHA256);
    write_fields(&mut out, request.target.query().unwrap_or_default().as_bytes());
    // Classified as it came, so that is where its arguments are.
    let arguments = match (&operation.tool, request.body) {
        (Some(tool), Some(message)) => {
            let arguments = Some(operation.arguments_in(message));
            let arguments = arguments.filter(|given| !matches!(&given[..], b"" | b"null"));
            let arguments = arguments.unwrap_or(Bytes::from_static(b"{}"));
            [request.path.as_str(), tool].iter().for_each(|part| write(&mut out, part.as_bytes()));
            write_json(&mut out, &arguments, &[]).unwrap_or_else(|| write(&mut out, &arguments));
            Some(arguments)
        }
        _ => {
            write(&mut out, request.method.as_str().as_bytes());
            for segment in request.target.path().split('/') {
                write(&mut out, &Vec::from_iter(percent_decode(segment.as_bytes())));
            }
            if let Some(body) = &body {
                let message = Object::parse(body).ok().filter(|body| body.raw("jsonrpc").is_some());
                operation.request_id = message.as_ref().and_then(jsonrpc::id);
                let ignored =
                    [message.map_or(&[][..], |_| PER_TRY), adapter.message_ids()].concat();
                write_body(&mut out, request.fields, body, &ignored);
            }
            body
        }
    };
    let fingerprint = hex::encode(&out.finish().as_ref()[..16]);
    let declared = match (source.filter(|source| source.is_in_body()), arguments) {
        (None, _) => None,
        (Some(_), None) => return Err(streamed()),
        (Some(KeySource::Pointers(pointers)), Some(arguments)) => {
            Some(pointed(pointers, &arguments)?)
        }
        (Some(_), Some(_)) => Some(fingerprint.clone()),
    };
    let format_1 = request.body.and_then(|body| adapter.format_1_digest(operation, body));
    operation.key = Some(Box::new(Key { fingerprint, declared, format_1 }));
    Ok(())
}

fn json_without_bom(body: Bytes) -> Bytes {
    if body.starts_with("\u{feff}{".as_bytes()) { body.slice(3..) } else { body }
}

/// By its meaning if it is of a kind that can be read, and else by its bytes.
fn write_body(out: &mut Context, fields: &HeaderMap, body: &Bytes, ignored: Members<'_>) {
    let kind = headers::media_type(fields);
    let is_form = kind == "application/x-www-form-urlencoded";
    // Unless they are told, curl sends JSON as a form, and fetch as plain text.
    let may_be_json = is_form || matches!(&*kind, "" | "text/plain") || kind.ends_with("json");
    if may_be_json && write_json(out, body, ignored).is_some() {
    } else if is_form && body.iter().filter(|byte| **byte == b'&').count() < MOST_MEMBERS {
        out.update(b"form");
        write_fields(out, body);
    } else if let Some(parts) = parts(fields, body).now_or_never().flatten() {
        out.update(b"parts");
        parts.iter().for_each(|(_, part)| out.update(part));
    } else {
        out.update(b"bytes");
        write(out, body);
    }
}

fn write_json(out: &mut Context, json: &[u8], ignored: Members<'_>) -> Option<()> {
    let digest = canonical::digest(json, ignored)?;
    out.update(b"json");
    out.update(digest.as_ref());
    Some(())
}

/// A query or a form. The values of one name keep their order.
fn write_fields<'t>(out: &mut Context, text: &'t [u8]) {
    let decoded = |part: &'t [u8]| {
        let words =
            part.split(|byte| *byte == b'+').map(|word| Vec::from_iter(percent_decode(word)));
        words.collect::<Vec<_>>().join(&b' ')
    };
    let halves = |field: &'t [u8]| field.splitn(2, |byte| *byte == b'=');
    let mut fields: Vec<_> =
        text.split(|byte| *byte == b'&').filter(|each| !each.is_empty()).collect();
    fields.sort_by_cached_key(|field| halves(field).next().map(decoded));
    out.update(&(fields.len() as u64).to_be_bytes());
    for mut field in fields.into_iter().map(halves) {
        (0..2).for_each(|_| write(out, &field.next().map(decoded).unwrap_or_default()));
    }
}

/// The name and a digest of each part of a multipart body, in the order of their names.
async fn parts(fields: &HeaderMap, body: &Bytes) -> Option<Vec<(Option<String>, Vec<u8>)>> {
    // By hand, since mail libraries write boundaries that a strict parser wants in quotes.
    let (kind, parameters) = headers::text(fields, &header::CONTENT_TYPE)?.split_once(';')?;
    let mut parameters = parameters.split(';').filter_map(|each| each.trim().split_once('='));
    let (_, boundary) = parameters.find(|(name, _)| name.eq_ignore_ascii_case("boundary"))?;
    let boundary =
        kind.to_ascii_lowercase().starts_with("multipart/").then(|| boundary.trim_matches('"'))?;
    let whole = stream::iter([Ok::<_, std::io::Error>(body.clone())]);
    let (mut reader, mut parts) = (multer::Multipart::new(whole, boundary), Vec::new());
    while let Some(part) = reader.next_field().await.ok()? {
        let (name, mut out) = (part.name().map(str::to_owned), Context::new(&SHA256));
        let mut head: Vec<_> =
            part.headers().iter().map(|(name, value)| (name.as_str(), value)).collect();
        head.sort();
        for (name, value) in head {
            [name.as_bytes(), value.as_bytes()].iter().for_each(|text| write(&mut out, text));
        }
        write(&mut out, &part.bytes().await.ok()?);
        parts.push((name, out.finish().as_ref().to_vec()));
    }
    parts.sort_by(|one, other| one.0.cmp(&other.0));
    Some(parts)
}

/// A digest of the values at `pointers`.
fn pointed(pointers: &[String], arguments: &[u8]) -> Result<String, Problem> {
    let mut out = Context::new(&SHA256);
    for pointer in pointers {
        let mut steps =
            pointer.split('/').skip(1).map(|step| step.replace("~1", "/").replace("~0", "~"));
        let top = serde_json::from_slice(arguments)
            .map_err(|_| "they are not JSON: send a JSON body".to_owned());
        let value = top.and_then(|top| steps.try_fold(top, |outer, step| inside(outer, &step)));
        let value = value.map_err(|why| {
            let detail = format!(
                "this capability tells calls apart by {} in their arguments, and {why}",
                excerpt(pointer)
            );
            Problem::refusal(Code::IdempotencyKeyRequired, detail)
        })?;
        // A model writes an id now as a number and now as text.
        let digits = value.get().trim_matches('"');
        let value =
            if digits.bytes().all(|byte| byte.is_ascii_digit()) { digits } else { value.get() }
                .as_bytes();
        write_json(&mut out, value, &[]).unwrap_or_else(|| write(&mut out, value));
    }
    Ok(hex::encode(out.finish()))
}

fn inside<'j>(outer: &'j RawValue, step: &str) -> Result<&'j RawValue, String> {
    let found = if outer.get().starts_with('{') {
        let folded = fold(step);
        let object = Object::deserialize(outer).map_err(|error| error.to_string())?;
        let mut named = object
            .into_members()
            .filter(|(key, _)| key == step || (!folded.is_empty() && fold(key) == folded));
        let first = named.next();
        if named.next().is_some() {
            return Err(format!(
                "{} is there twice, in some spelling: send it once",
                excerpt(step)
            ));
        }
        first.filter(|(key, _)| key == step).map(|(_, value)| value)
    } else {
        let items = Vec::<&RawValue>::deserialize(outer).unwrap_or_default();
        step.parse().ok().and_then(|index: usize| items.get(index).copied())
    };
    found
        .filter(|value| !matches!(value.get(), "null" | "\"\""))
        .ok_or_else(|| "this call has none: send it".to_owned())
}

fn streamed() -> Problem {
    let detail = "this capability tells calls apart by their arguments, which cannot be read from a \
                  stream: send a body within limits.buffered_body, or change its idempotency.key";
    Problem::refusal(Code::TooLarge, detail)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        adapters::{PLAIN, trial},
        protocol::{Profile, RoutePath},
    };

    fn key(text: &str, pointer: Option<&str>) -> Result<Key, Problem> {
        let (head, body) = trial::request(text).unwrap().into_parts();
        let (target, path) = (head.uri.path_and_query().unwrap(), RoutePath::parse("/").unwrap());
        let (method, fields, profile) = (&head.method, &head.headers, &Profile::default());
        let request = Request { method, target, path: &path, fields, body: Some(&body), profile };
        let source = pointer.map(|pointer| KeySource::Pointers(vec![pointer.to_owned()]));
        let mut operation = Operation::default();
        derive_key(PLAIN, request, &mut operation, source.as_ref())
            .map(|()| *operation.key.unwrap())
    }

    fn upload(boundary: &str, parts: [(&str, &str); 2]) -> String {
        let part = |(name, text)| {
            format!(
                "--{boundary}\r\nContent-Disposition: form-data; name=\"{name}\"\r\n\r\n{text}\r\n"
            )
        };
        let head = format!("POST /\ncontent-type: multipart/form-data; boundary=\"{boundary}\"");
        format!("{head}\n\n{}--{boundary}--\r\n", parts.map(part).concat())
    }

    #[test]
    fn a_fingerprint_is_of_the_meaning_of_target_and_body() {
        let form =
            |body| format!("POST /\ncontent-type: application/x-www-form-urlencoded\n\n{body}");
        let rpc = |id| {
            format!("POST /\n\n{{\"jsonrpc\":\"2.0\",\"id\":{id},\"params\":{{\"_meta\":{id}}}}}")
        };
        let first = upload("x", [("a", "1"), ("b", "2")]);
        for (one, other, same) in [
            ("GET /%61?a=1&b=x+y".into(), "GET /a?b=x%20y&a=1".into(), true),
            ("GET /a?a=1&a=2".into(), "GET /a?a=2&a=1".into(), false),
            ("GET /a?a=%FF".into(), "GET /a?a=%FE".into(), false),
            ("GET /a/b".into(), "GET /a%2Fb".into(), false),
            ("GET /a".into(), "GET /A".into(), false),
            ("GET /a".into(), "PUT /a".into(), false),
            (form("a=1&b=2"), form("b=2&a=1"), true),
            (form("a=1&b=2"), form("a=2&b=1"), false),
            (form(r#"{"a":1, "b":2}"#), form(r#"{"b":2,"a":1}"#), true),
            (rpc(1), rpc(2), true),
            ("POST /\n\n{\"id\":1}".into(), "POST /\n\n{\"id\":2}".into(), false),
            (
                "PUT /\ncontent-type: image/png\n\n[1]".into(),
                "PUT /\ncontent-type: image/png\n\n[ 1]".into(),
                false,
            ),
            (first.clone(), upload("y", [("b", "2"), ("a", "1")]), true),
            (first, upload("x", [("a", "2"), ("b", "1")]), false),
        ] {
            let [one, other]: [String; 2] = [one, other];
            let fingerprint = |text| key(text, None).unwrap().fingerprint;
            assert_eq!(fingerprint(&one) == fingerprint(&other), same, "{one} and {other}");
        }
    }

    #[test]
    fn a_pointer_finds_one_value_or_is_named() {
        let declared =
            |body: &str| key(&format!("POST /\n\n{body}"), Some("/a~1b/1")).map(|key| key.declared);
        assert_eq!(declared(r#"{"a/b": [0, 7], "c": 1}"#), declared(r#"{"a/b": [1, 7.0]}"#));
        assert_eq!(declared(r#"{"a/b": [0, 7]}"#), declared(r#"{"a/b": [0, "7"]}"#));
        assert_ne!(declared(r#"{"a/b": [0, 7]}"#), declared(r#"{"a/b": [0, 8]}"#));
        for body in [
            "",
            "{}",
            "[]",
            r#"{"a/b": [0]}"#,
            r#"{"a/b": [0, null]}"#,
            r#"{"a/b": [0, ""]}"#,
            r#"{"a/b": [0, 1], "A/B": [0, 2]}"#,
            r#"{"a/b": [0, 1], "a/b": [0, 2]}"#,
        ] {
            let refusal = declared(body).unwrap_err();
            assert_eq!(refusal.code, Code::IdempotencyKeyRequired, "{body}");
            assert!(refusal.detail.contains("/a~1b/1"), "{refusal}");
        }
    }
}
