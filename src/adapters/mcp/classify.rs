//! Which tool, if any, a request to an MCP endpoint calls. Policy rests on this answer, so a body
//! that two JSON parsers could read differently is refused rather than guessed at.

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{HeaderMap, Method};
use serde::de::{Deserializer, Error, SeqAccess, Visitor};

use super::references;
use crate::{
    adapters::{
        json::{self, Object, fold},
        jsonrpc,
        operation::{Cancel, Classifier, Endpoint, Operation, Request},
    },
    protocol::{Capability, Code, Problem, Protocol, excerpt, headers},
};

pub const TOOL_CALL: &str = "tools/call";

pub const SESSION_HEADER: http::HeaderName = http::HeaderName::from_static("mcp-session-id");

/// Where a server says how to log in (RFC 9728). Its endpoint's path may come before or after.
const LOGIN_PAGE: &str = "/.well-known/oauth-protected-resource";

/// The requests that change nothing beyond the caller's own session. Notifications do not either.
const READS: [&str; 18] = [
    "initialize",
    "ping",
    "server/discover",
    "logging/setLevel",
    "completion/complete",
    "subscriptions/listen",
    "tools/list",
    "prompts/list",
    "prompts/get",
    "resources/list",
    "resources/templates/list",
    "resources/read",
    "resources/subscribe",
    "resources/unsubscribe",
    "tasks/get",
    "tasks/list",
    "tasks/result",
    // An answer to the server's own question.
    "",
];

/// The requests whose result may be a task, or a state to echo.
const CREATE: [&str; 3] = [TOOL_CALL, "prompts/get", "resources/read"];

/// How a refusal begins if a header does not repeat what the body says.
pub const MISMATCH: &str = "bad MCP request: header ";

pub struct Mcp;

impl Classifier for Mcp {
    /// A server that is mounted at a path also answers below it.
    fn recognises(&self, request: Request<'_>, routed: &Operation) -> bool {
        let is_below = |endpoint: &Capability| {
            endpoint.protocol == Some(Protocol::Mcp) && endpoint.is_above(request.path)
        };
        routed.speaks(request.profile, Protocol::Mcp)
            || is_login_page(request)
            || (routed.endpoint != Endpoint::Unlisted
                && request.profile.listed().iter().any(is_below))
    }

    fn classify(&self, request: Request<'_>, operation: &mut Operation) -> Result<(), Problem> {
        if is_login_page(request) {
            for page in request.profile.listed().iter().flat_map(login_pages) {
                operation.route_page(request, &page, Endpoint::Description);
            }
            operation.translates_answer = true;
        }
        let Some(body) = request.body else {
            let detail = "an MCP request is read whole before it is allowed, and this one is \
                          streamed: send a body within limits.buffered_body, with no upgrade";
            return Err(Problem::refusal(Code::TooLarge, detail));
        };
        operation.only_reads = operation
            .capability(request.profile)
            .is_some_and(|at| at.protocol == Some(Protocol::Mcp));
        read(request, body, operation)
            .map_err(|why| Problem::refusal(Code::BadRequest, format!("bad MCP request: {why}")))?;
        operation.is_inert = operation.tool.is_none();
        if request.method == Method::DELETE && operation.is_inert {
            operation.cancels = Some(Cancel::Session);
        }
        if let Some(ids) = &mut operation.references
            && request.fields.contains_key(SESSION_HEADER)
        {
            // The session says which replica it is.
            ids.follows = None;
        }
        let Some(name) = operation.tool.take() else { return Ok(()) };
        (operation.only_reads, operation.creates) = (false, true);
        operation.route_tool(request.profile, &name)
    }
}

fn is_login_page(request: Request<'_>) -> bool {
    let path = request.path.as_str();
    request.method == Method::GET
        && (path.starts_with(LOGIN_PAGE) || path.ends_with(LOGIN_PAGE))
        && request.body.is_some_and(|body| body.is_empty())
}

/// The places of the page that speaks of `capability`, if that is an endpoint.
fn login_pages(capability: &Capability) -> Vec<String> {
    if capability.protocol != Some(Protocol::Mcp) {
        return Vec::new();
    }
    let at = capability.call_path();
    let at = at.trim_end_matches('/');
    vec![LOGIN_PAGE.to_owned(), format!("{LOGIN_PAGE}{at}"), format!("{at}{LOGIN_PAGE}")]
}

fn read(request: Request<'_>, body: &[u8], operation: &mut Operation) -> Result<(), String> {
    let unreadable = |error| format!("send one JSON-RPC message ({error})");
    if body.trim_ascii_start().starts_with(b"[") {
        json::check_encoding(request.fields)?;
        let mut json = serde_json::Deserializer::from_slice(body);
        let batch = json.deserialize_seq(Batch(request.fields, operation));
        return batch.and_then(|()| json.end()).map_err(unreadable);
    }
    let message = if body.is_empty() { Ok(Object::default()) } else { Object::parse(body) };
    // A caller that does not speak MCP names the tool, and sends its arguments alone.
    let named = request.fields.get(headers::CAPABILITY).map(|name| name.as_bytes());
    if let Some(name) = named.and_then(|name| str::from_utf8(name).ok())
        && request.method == Method::POST
        && request.profile.tool_index(name).is_some()
        && message.as_ref().is_ok_and(|message| message.raw("jsonrpc").is_none())
    {
        (operation.tool, operation.translates_request) = (Some(name.to_owned()), true);
        return Ok(());
    }
    if body.is_empty() {
        return Ok(());
    }
    operation.request_id = message.as_ref().ok().and_then(jsonrpc::id);
    json::check_encoding(request.fields)?;
    let message = message.map_err(unreadable)?;
    if message.text(&["method"]).is_some_and(|method| method == "notifications/cancelled") {
        let params: Object<'_> = message.get("params").unwrap_or_default();
        operation.cancels = params.raw("requestId").map(|id| Cancel::Request(id.to_owned()));
    }
    if let Some((name, params)) = read_message(request.fields, &message, operation)? {
        let arguments = params.raw("arguments").map(|raw| raw.get().as_bytes());
        let start = arguments.and_then(|arguments| body.element_offset(arguments.first()?));
        let range = start.zip(arguments).map(|(start, arguments)| start..start + arguments.len());
        (operation.tool, operation.arguments) = (Some(name), Some(range.unwrap_or_default()));
    }
    Ok(())
}

/// For a tool call, gives the tool's name and the call's `params`.
fn read_message<'m>(
    fields: &HeaderMap,
    message: &'m Object<'_>,
    operation: &mut Operation,
) -> Result<Option<(String, Object<'m>)>, String> {
    message.check_keys(&["method", "params"])?;
    let method: String = match message.raw("method") {
        Some(_) => message.get("method").ok_or("its method is not a string")?,
        None => String::new(),
    };
    let params: Option<Object<'_>> = message.get("params");
    operation.only_reads &= READS.contains(&&*method) || method.starts_with("notifications/");
    operation.lists_tools |= method == "tools/list";
    operation.creates |= CREATE.contains(&&*method);
    let ids = operation.references.get_or_insert_default();
    references::named(&method, params.as_ref().unwrap_or(&Object::default()), ids);
    check_mirror(fields, "mcp-method", &method)?;
    if method != TOOL_CALL {
        if fold(&method) == fold(TOOL_CALL) {
            return Err(format!("write the method {} as {TOOL_CALL}", excerpt(&method)));
        }
        return Ok(None);
    }
    let params = params.ok_or("a tool call needs a params object")?;
    params.check_keys(&["name", "arguments"])?;
    let name: String = params.get("name").ok_or("a tool call needs a string in params.name")?;
    check_mirror(fields, "mcp-name", &name)?;
    Ok(Some((name, params)))
}

/// Text as MCP writes it in a header.
pub fn header_text(text: &str) -> String {
    let is_plain = text.bytes().all(|b| (b' '..=b'~').contains(&b)) && text.trim() == text;
    if is_plain && !text.starts_with("=?base64?") {
        return text.to_owned();
    }
    format!("=?base64?{}?=", BASE64_STANDARD.encode(text))
}

/// The 2026 revision repeats parts of the body in headers, and a server may route by either.
fn check_mirror(fields: &HeaderMap, name: &str, expected: &str) -> Result<(), String> {
    let encoded = || header_text(expected);
    match fields.get_all(name).iter().find(|value| *value != expected && **value != encoded()) {
        Some(_) => Err(format!("header {name} differs from the body's {}", excerpt(expected))),
        None => Ok(()),
    }
}

/// A call is one capability with one answer, so tool calls come alone. Other messages may share a
/// batch, as the 2025-03-26 revision allows.
struct Batch<'r>(&'r HeaderMap, &'r mut Operation);

impl<'j> Visitor<'j> for Batch<'_> {
    type Value = ();

    fn expecting(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("a batch")
    }

    fn visit_seq<A: SeqAccess<'j>>(self, mut batch: A) -> Result<(), A::Error> {
        while let Some(message) = batch.next_element::<Object<'j>>()? {
            if read_message(self.0, &message, self.1).map_err(A::Error::custom)?.is_some() {
                return Err(A::Error::custom("a batch may not hold a tool call"));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::{adapters::trial, protocol::Profile};

    const CALL: &str = r#"{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"wipe"}}"#;

    const TOOLS: &str = r#"[{"name": "mcp", "protocol": "mcp"}, {"name": "wipe", "protocol": "mcp-tool"},
        {"name": "a", "protocol": "mcp-tool"}, {"name": "b", "protocol": "mcp-tool"}]"#;

    fn classified(header: &str, body: &str) -> Result<Operation, Problem> {
        trial::classify(
            &Mcp,
            TOOLS,
            &trial::request(&format!("POST /mcp{header}\n\n{body}")).unwrap(),
        )
    }

    fn judged(body: &str) -> Result<Option<String>, Problem> {
        classified("", body).map(|operation| operation.tool)
    }

    #[test]
    fn arguments_are_found_in_a_message_or_are_the_body() {
        let message = CALL.replace(r#""wipe""#, r#""wipe","arguments": {"a": 1} "#);
        for body in [message, r#"{"a": 1}"#.to_owned()] {
            let operation = classified("\nagent-reach-capability: wipe", &body).unwrap();
            assert_eq!(operation.endpoint, Endpoint::Capability(1));
            assert_eq!(operation.arguments_in(&body.into()), r#"{"a": 1}"#);
        }
    }

    #[test]
    fn an_unlisted_tool_stays_with_the_endpoint_unless_it_looks_like_a_listed_one() {
        let called = |name: &str| classified("", &CALL.replace("wipe", name));
        assert_eq!(called("sweep").unwrap().endpoint, Endpoint::Capability(0));
        for name in ["Wipe", " wipe", "wi_pe", r"wipe\u0000x", "MCP", "mcp", "", &"x".repeat(129)] {
            assert_eq!(called(name).unwrap_err().code, Code::CapabilityNotFound, "{name}");
        }
    }

    #[test]
    fn no_tool_leaves_the_rules_of_a_second_endpoint_behind() {
        let profile = r#"[{"name": "mcp", "protocol": "mcp"}, {"name": "admin", "protocol": "mcp"},
            {"name": "wipe", "path": "/mcp", "protocol": "mcp-tool"}]"#;
        let readings = |path: &str, tool: &str| {
            let request = format!("POST {path}\n\n{}", CALL.replace("wipe", tool));
            let read = trial::classify(&Mcp, profile, &trial::request(&request).unwrap()).unwrap();
            (read.endpoint, read.other_readings)
        };
        assert_eq!(readings("/admin", "sweep"), (Endpoint::Capability(1), vec![]));
        assert_eq!(readings("/admin", "wipe"), (Endpoint::Capability(2), vec![1]));
        assert_eq!(readings("/mcp", "wipe"), (Endpoint::Capability(2), vec![]));
    }

    #[test]
    fn only_known_methods_are_reads() {
        let reads = |body| classified("", body).unwrap().only_reads;
        assert!(
            ["", r#"{"method":"initialize"}"#, r#"{"id":1,"result":{}}"#].into_iter().all(reads)
        );
        let batch = r#"[{"method":"tasks/cancel"},{"method":"ping"}]"#;
        assert!(![CALL, r#"{"method":"files/erase"}"#, batch].into_iter().any(reads));
    }

    #[test]
    fn escapes_hide_nothing() {
        let body = r#" {"\u006dethod":"tools\/call","params":{"n\u0061me":"w\u0069pe"}} "#;
        assert_eq!(judged(body), Ok(Some("wipe".into())));
    }

    #[test]
    fn messages_that_call_no_tool_pass() {
        for body in
            ["", r#"{"id":1,"result":{}}"#, r#"[{"method":"ping"},{"method":"tools/list"}]"#]
        {
            assert_eq!(judged(body), Ok(None), "{body}");
        }
    }

    #[test]
    fn a_body_with_two_readings_is_refused() {
        for body in [
            format!(r#"[{{"method":"ping"}},{CALL}]"#),
            format!("[[{CALL}]]"),
            format!(r#"{{"method":"ping"}}{CALL}"#),
            format!("[]{CALL}"),
            format!("\u{feff}{CALL}"),
            CALL.replace(r#""id":1"#, r#""method":"ping""#),
            CALL.replace(r#""id":1"#, r#""paramſ":{"name":"add"}"#),
            CALL.replace(r#""name""#, r#""name":"add","name""#),
            CALL.replace(r#""name""#, r#""name":"add","Name""#),
            CALL.replace(r#""name""#, r#""name":"add","name\u0000x""#),
            CALL.replace("method", "METHOD"),
            CALL.replace("tools/call", "Tools/Call "),
            CALL.replace(r#""tools/call""#, r#"["tools/call"]"#),
            CALL.replace(r#"{"name":"wipe"}"#, r#"["wipe"]"#),
        ] {
            assert_eq!(
                judged(&body).map_err(|problem| problem.code),
                Err(Code::BadRequest),
                "{body}"
            );
        }
    }

    #[test]
    fn headers_that_change_the_reading_are_refused() {
        let with = |name: &str, value: &str| classified(&format!("\n{name}: {value}"), CALL);
        assert!(with("content-type", "Application/JSON; charset=\"UTF-8\"").is_ok());
        assert!(with("mcp-name", "wipe").is_ok());
        for (name, value) in [
            ("content-type", "application/json; charset=utf-7"),
            ("content-type", "application/x-www-form-urlencoded"),
            ("content-encoding", "gzip"),
            ("mcp-method", "ping"),
            ("mcp-name", "add"),
        ] {
            let is_mismatch = with(name, value).unwrap_err().detail.starts_with(MISMATCH);
            assert_eq!(is_mismatch, name.starts_with("mcp-"), "{name}: {value}");
        }
        let (target, path) =
            (&"/".parse().unwrap(), &crate::protocol::RoutePath::parse("/").unwrap());
        let (fields, profile) = (&HeaderMap::new(), &Profile::default());
        let streamed = Request { method: &Method::POST, target, path, fields, body: None, profile };
        let refusal = Mcp.classify(streamed, &mut Operation::default());
        assert_eq!(refusal.unwrap_err().code, Code::TooLarge);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn an_accepted_body_calls_what_an_ordinary_parser_sees(members in prop::collection::vec(
            r#""[mM]ethod":"(ping|tools/call)"|"params":\{"name":"[ab]"(,"[nN]ame":"c")?\}|"id":1"#, 0..4,
        )) {
            let body = format!("{{{}}}", members.join(","));
            let seen: Value = serde_json::from_str(&body.to_lowercase()).unwrap();
            match judged(&body) {
                Ok(Some(name)) => prop_assert_eq!(&seen["params"]["name"], &name),
                Ok(None) => prop_assert_ne!(&seen["method"], TOOL_CALL),
                Err(problem) => prop_assert_eq!(problem.code, Code::BadRequest),
            }
        }
    }
}
