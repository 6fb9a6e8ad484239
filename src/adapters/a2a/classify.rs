//! What an A2A request asks for. Only known methods have a known reach, so that what a gateway's
//! subject may do never rests on recognising what it may not.

use std::sync::LazyLock;

use http::{HeaderName, Method};
use memchr::memmem::Finder;
use serde_json::Value;

use super::{
    card,
    references::{CONTEXT_ID, TASK_ID, context, sha256, task},
};
use crate::{
    adapters::{
        json::{self, Object, fold},
        jsonrpc,
        operation::{Cancel, Classifier, Endpoint, Operation, References, Request},
    },
    protocol::{Code, MessageId, Problem, Protocol, RoutePath, excerpt},
};

const MESSAGE_ID: [&str; 2] = ["messageId", "message_id"];

/// Where a send has its message. The second is 0.3's HTTP+JSON binding.
const MESSAGE: [&str; 2] = ["message", "request"];

/// Clients of 1.0 send it with every request.
pub const VERSION_HEADER: HeaderName = HeaderName::from_static("a2a-version");

/// How the paths of the HTTP+JSON binding end, in matching form.
const SENDS: [&str; 2] = ["/message:send", "/message:stream"];
const EXTENDED_CARDS: [&str; 3] =
    ["/extendedagentcard", "/v1/card", "/agent/authenticatedextendedcard"];

const LISTINGS: [&str; 2] = ["ListTasks", "tasks/list"];
const CANCELS: [&str; 2] = ["CancelTask", "tasks/cancel"];

static JSON_RPC: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(br#""jsonrpc""#));

pub struct A2a;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Send,
    /// On the task in `id`.
    OnTask,
    /// On the task in `taskId`.
    OnPushConfig,
    GetCard,
}

impl Action {
    /// `None` for a listing, and for any method whose reach is not known.
    fn of(method: &str) -> Option<Self> {
        Some(match method {
            "SendMessage" | "SendStreamingMessage" | "message/send" | "message/stream" => {
                Self::Send
            }
            "GetTask" | "CancelTask" | "SubscribeToTask" => Self::OnTask,
            "tasks/get" | "tasks/cancel" | "tasks/resubscribe" => Self::OnTask,
            "tasks/pushNotificationConfig/get"
            | "tasks/pushNotificationConfig/list"
            | "tasks/pushNotificationConfig/delete" => Self::OnTask,
            "tasks/pushNotificationConfig/set"
            | "CreateTaskPushNotificationConfig"
            | "GetTaskPushNotificationConfig"
            | "ListTaskPushNotificationConfigs"
            | "DeleteTaskPushNotificationConfig" => Self::OnPushConfig,
            "GetExtendedAgentCard" | "agent/getAuthenticatedExtendedCard" => Self::GetCard,
            _ => return None,
        })
    }
}

impl Classifier for A2a {
    fn recognises(&self, request: Request<'_>, routed: &Operation) -> bool {
        is_public_card(request)
            || routed.speaks(request.profile, Protocol::A2a)
            || may_be_one(request)
    }

    fn disowns(&self, read: &Operation) -> bool {
        read.references.is_none() && !read.translates_answer
    }

    fn classify(&self, request: Request<'_>, operation: &mut Operation) -> Result<(), Problem> {
        operation.translates_answer |= is_public_card(request);
        for page in card::PATHS {
            operation.route_page(request, page, Endpoint::Description);
        }
        let is_declared = operation.speaks(request.profile, Protocol::A2a);
        let is_from_client = request.fields.contains_key(VERSION_HEADER);
        // A client may have been given any path for the card.
        operation.translates_answer |=
            is_from_client && request.method == Method::GET && !is_route(request.path);
        // Another adapter has read it if it has references.
        if !is_declared && (operation.references.is_some() || !is_one(request)) {
            return Ok(());
        }
        let mut ids = *operation.references.take().unwrap_or_default();
        let read = read(request, operation, &mut ids);
        // A caller's word does not exempt it from the key or the slots of another API's capability.
        operation.is_inert &= is_declared || operation.capability(request.profile).is_none();
        operation.is_inert &= !operation.creates;
        if !is_declared {
            operation.is_long_running = true;
        }
        if !is_declared && !is_from_client {
            // Another API may use these words, so it is refused only what is known to be another's.
            ids.mentioned.append(&mut ids.minted);
            (ids.unbounded, operation.is_inert) = (None, false);
        }
        operation.references = Some(Box::new(ids));
        read.map_err(|why| Problem::refusal(Code::BadRequest, format!("bad A2A request: {why}")))
    }
}

/// An agent may be mounted below a prefix, with its card.
pub fn is_public_card(request: Request<'_>) -> bool {
    request.method == Method::GET && card::mount_of(request.path.as_str()).is_some()
}

/// Whether a GET of `path` can be for nothing but a card.
pub fn is_card_route(path: &RoutePath) -> bool {
    card::mount_of(path.as_str()).is_some() || ends_in(path, &EXTENDED_CARDS)
}

/// Whether `path` has the form of a route of the HTTP+JSON binding.
pub fn is_route(path: &RoutePath) -> bool {
    ends_in(path, &SENDS)
        || ends_in(path, &EXTENDED_CARDS)
        || path.as_str().split('/').any(|each| each == "tasks")
}

fn ends_in(path: &RoutePath, ends: &[&str]) -> bool {
    ends.iter().any(|end| path.as_str().ends_with(end))
}

/// A first look, which every plain call gets, at a request to a path that is not known to speak A2A.
fn may_be_one(request: Request<'_>) -> bool {
    if request.method != Method::POST {
        return request.fields.contains_key(VERSION_HEADER);
    }
    let is_rpc =
        |body: &[u8]| body.trim_ascii_start().starts_with(b"{") && JSON_RPC.find(body).is_some();
    names_route(request) || request.body.is_some_and(|body| is_rpc(body))
}

/// Many other APIs have `/tasks` too, so that alone shows nothing.
fn names_route(request: Request<'_>) -> bool {
    let has_verb = || ends_in(request.path, &[":send", ":stream", ":cancel", ":subscribe"]);
    is_route(request.path) && (has_verb() || request.fields.contains_key(VERSION_HEADER))
}

/// Whether a request that may be one shows by itself that it is.
fn is_one(request: Request<'_>) -> bool {
    let body = object(request).unwrap_or_default();
    let method = body.text(&["method"]).filter(|_| body.raw("jsonrpc").is_some());
    let is_known = |method: String| {
        Action::of(&method).is_some() || request.fields.contains_key(VERSION_HEADER)
    };
    names_route(request) || method.is_some_and(is_known)
}

/// A server goes by the path or by the body's method, so both are read.
fn read(
    request: Request<'_>,
    operation: &mut Operation,
    ids: &mut References,
) -> Result<(), String> {
    operation.translates_answer |= ends_in(request.path, &EXTENDED_CARDS);
    ids.in_target(request);
    operation.is_inert = !ids.minted.is_empty();
    if ends_in(request.path, &[":cancel"]) {
        operation.cancels = Some(Cancel::Task);
    }
    if let Err(why) = json::check_encoding(request.fields)
        && request.body.is_some_and(|body| !body.is_empty())
    {
        ids.refuse(Code::BadRequest, format!("bad A2A request: {why}"));
    }
    // A body that cannot be read is the agent's to refuse.
    let Ok(body) = object(request).map_err(|why| ids.unbounded = Some(why)) else { return Ok(()) };
    ids.in_body(&body);
    if ends_in(request.path, &SENDS) {
        read_send(&body, operation, ids)?;
    }
    if !body.members().any(|(key, _)| matches!(&*fold(key), "jsonrpc" | "method")) {
        return Ok(());
    }
    operation.request_id = jsonrpc::id(&body);
    body.check_keys(&["method", "params", "id"])?;
    let method = body.text(&["method"]).unwrap_or_default();
    let params: Object<'_> = body.get("params").unwrap_or_default();
    params.check_keys(&[&["id"][..], &TASK_ID].concat())?;
    let action = Action::of(&method);
    operation.is_inert = action.is_some() || LISTINGS.contains(&&*method);
    if CANCELS.contains(&&*method) {
        operation.cancels = Some(Cancel::Task);
    }
    match action {
        Some(Action::Send) => read_send(&params, operation, ids)?,
        Some(Action::GetCard) => operation.translates_answer = true,
        Some(Action::OnTask) => ids.task(params.text(&["id"])),
        Some(Action::OnPushConfig) => ids.task(params.text(&TASK_ID)),
        None => {
            ids.follows = params.text(&[TASK_ID[0], TASK_ID[1], "id"]).map(|id| task(&id));
            let why = format!("the method {} could show other subjects' tasks", excerpt(&method));
            ids.refuse(Code::Forbidden, why + ": ask for a task by its id");
        }
    }
    Ok(())
}

fn object(request: Request<'_>) -> Result<Object<'_>, Problem> {
    let body = request.body.ok_or_else(|| {
        let detail = "an A2A request from a gateway is read whole: send JSON within \
                      limits.buffered_body, and large files by URL";
        Problem::refusal(Code::TooLarge, detail)
    })?;
    if body.is_empty() {
        return Ok(Object::default());
    }
    Object::parse(body).map_err(|error| {
        let detail = format!("send an A2A request as one JSON object: {error}");
        Problem::refusal(Code::BadRequest, detail)
    })
}

fn read_send(
    params: &Object<'_>,
    operation: &mut Operation,
    ids: &mut References,
) -> Result<(), String> {
    params.check_keys(&MESSAGE)?;
    operation.creates = true;
    for message in MESSAGE.iter().filter_map(|key| params.get::<Object<'_>>(key)) {
        message.check_keys(&[MESSAGE_ID, TASK_ID, CONTEXT_ID].concat())?;
        let id = message.text(&MESSAGE_ID).and_then(message_id);
        operation.message_id = operation.message_id.take().or(id);
        if let Some(id) = message.text(&TASK_ID) {
            ids.task(Some(id));
        }
        ids.follows = ids.follows.take().or(message.text(&CONTEXT_ID).map(|id| context(&id)));
    }
    Ok(())
}

/// What stands for a message's body in the fingerprint of format 1: the same whatever its
/// JSON-RPC id; and up to 256 KiB, whatever its spacing and order of keys.
pub fn digest(body: &[u8]) -> Option<String> {
    let mut request = Object::parse(body).ok()?;
    request.remove("id");
    let request = json::raw(&request);
    let small = Some(request.get()).filter(|text| text.len() <= 256 << 10);
    let sorted = small.and_then(|text| serde_json::from_str(text).ok()).map(|mut tree: Value| {
        tree.sort_all_objects();
        tree.to_string()
    });
    Some(sha256(sorted.as_deref().unwrap_or(request.get())))
}

/// A2A allows any text. What a header cannot carry, or would read as generated, goes as its digest.
fn message_id(text: String) -> Option<MessageId> {
    let usable = |id: &MessageId| !id.is_generated() && text.trim() == text;
    text.parse().ok().filter(usable).or_else(|| format!("a2a_{}", sha256(&text)).parse().ok())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::{super::references::created, *};
    use crate::adapters::trial;

    fn read(request: &str) -> Result<Operation, Problem> {
        let everything = r#"[{"name": "a2a", "path": "/*", "protocol": "a2a"}]"#;
        trial::classify(&A2a, everything, &trial::request(request).unwrap())
    }

    fn rpc(method: &str, params: Value) -> Operation {
        let body = json!({"jsonrpc": "2.0", "id": "r", "method": method, "params": params});
        read(&format!("POST /\n\n{body}")).unwrap()
    }

    /// Why a subject that holds only the task `own` is refused, if another holds the task `t`.
    fn refusal(request: &str) -> Option<Code> {
        let ids = match read(request) {
            Ok(operation) => operation.references.unwrap(),
            Err(problem) => return Some(problem.code),
        };
        let is_foreign =
            ids.minted.iter().any(|key| *key != task("own")) || ids.mentioned.contains(&task("t"));
        ids.unbounded.map(|why| why.code).or(is_foreign.then_some(Code::NotFound))
    }

    #[test]
    fn every_kind_of_follow_up_names_its_task() {
        for operation in [
            rpc("SendMessage", json!({"message": {"messageId": "m", "taskId": "t/1"}})),
            rpc("tasks/get", json!({"id": "t/1"})),
            rpc("GetTaskPushNotificationConfig", json!({"taskId": "t/1", "id": "config"})),
            read("POST /message:send\n\n{\"message\": {\"task_id\": \"t/1\"}}").unwrap(),
            read("POST /rest/v1/tasks/t%2F1:cancel").unwrap(),
            read("POST /tasks/t%2F1/pushNotificationConfigs/c\n\n{}").unwrap(),
        ] {
            let ids = operation.references.unwrap();
            assert_eq!((ids.follows, ids.minted), (Some(task("t/1")), vec![task("t/1")]));
            assert_eq!(ids.unbounded, None);
        }
    }

    #[test]
    fn every_kind_of_answer_names_its_task() {
        let made = json!({"id": "t", "contextId": "c", "status": {"message": {"taskId": "x"}}});
        let update = json!({"taskId": "t", "contextId": "c"});
        for result in [json!({"task": made}), json!({"statusUpdate": update}), made, update] {
            for answer in [json!({"jsonrpc": "2.0", "id": "r", "result": result}), result] {
                let ids = created(answer.to_string().as_bytes()).unwrap();
                assert_eq!((ids.minted, ids.mentioned), (vec![task("t")], vec![context("c")]));
            }
        }
        let error = br#"{"jsonrpc": "2.0", "id": "r", "error": {}}"#;
        assert_eq!(created(error), Some(References::default()));
    }

    #[test]
    fn no_other_id_or_spelling_hides_a_task() {
        assert_eq!(refusal("GET /v1/tasks/own?historyLength=1"), None);
        for (target, body) in [
            ("/", r#"{"method":"GetTask","params":{"taskId":"own","id":"t"}}"#),
            (
                "/",
                r#"{"method":"SendMessage","params":{"message":{"taskId":"own","task_id":"t"}}}"#,
            ),
            ("/", r#"{"Method":"GetTask","Params":{"id":"t"}}"#),
            ("/", r#"{"method":"GetTask","params":{"id":"own","ID":"t"}}"#),
            ("/", r#"{"method":"GetTask","params":["t"]}"#),
            ("/", r#"{"method":"gettask","params":{"id":"own"}}"#),
            ("/", r#"{"method":"SendMessage","params":{"message":{"taskId":["t"]}}}"#),
            ("/message:send", r#"{"message":{"referenceTaskIds":["own","t"]}}"#),
            ("/MESSAGE:SEND/", r#"{"message":{"TaskID":"t"}}"#),
            ("/tasks/own:cancel", r#"{"name":"tasks/t"}"#),
            ("/tasks/own?task_id=t", ""),
            ("/rest/%74asks/%74:cancel", ""),
            ("/v1/TASKS/t", ""),
            ("/TASKS/t/tasks/own", ""),
            ("/tasks/t:CANCEL", ""),
            ("/tasks/T", ""),
            ("/tasks/t;x", ""),
            ("/tasks%2Ft", ""),
        ] {
            assert!(refusal(&format!("POST {target}\n\n{body}")).is_some(), "{target} {body}");
        }
    }

    #[test]
    fn a_request_whose_tasks_cannot_be_told_is_refused() {
        for (request, code) in [
            ("POST /\n\n{\"method\":\"ListTasks\"}", Code::Forbidden),
            ("GET /rest/tasks/\n\n{}", Code::Forbidden),
            ("GET /v1/TASKS", Code::Forbidden),
            ("GET /tasks:list", Code::Forbidden),
            ("POST /\n\n[{\"method\":\"GetTask\"}]", Code::BadRequest),
            ("POST /\ncontent-type: application/json; charset=utf-7\n\n{}", Code::BadRequest),
        ] {
            assert_eq!(refusal(request), Some(code), "{request}");
        }
    }

    #[test]
    fn a_message_is_known_at_any_path_and_other_apis_are_left_alone() {
        let unlisted =
            |text: &str| trial::classify(&A2a, "null", &trial::request(text).unwrap()).unwrap();
        let send =
            r#"{"params":{"message":{"messageId":"m"}},"method":"message/send","jsonrpc":"2.0"}"#;
        for text in [
            format!("POST /a/b\n\n{send}"),
            "POST /a/v1/message:send\n\n{\"message\":{\"messageId\":\"m\"}}".into(),
        ] {
            assert_eq!(unlisted(&text).message_id.unwrap().as_str(), "m");
        }
        assert_eq!(
            unlisted("GET /a/tasks/t\na2a-version: 1.0").references.unwrap().minted,
            [task("t")]
        );
        for text in [
            "GET /a/tasks/t".to_owned(),
            "POST /tasks\n\n{\"id\": 1}".to_owned(),
            format!("POST /log\n\n{{\"seen\": {send}}}"),
            format!("POST /\n\n{}", send.replace("message/send", "mail/send")),
        ] {
            assert!(A2a.disowns(&unlisted(&text)), "{text}");
        }
    }

    #[test]
    fn only_a_known_question_to_an_a2a_agent_has_no_side_effect() {
        let is_inert = |profile: &str, method: &str| {
            let body = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": {"id": "t"}});
            let request = trial::request(&format!("POST /pay\na2a-version: 1.0\n\n{body}"));
            trial::classify(&A2a, profile, &request.unwrap()).unwrap().is_inert
        };
        for profile in ["null", r#"[{"name": "pay", "protocol": "a2a"}]"#] {
            assert!(is_inert(profile, "GetTask") && is_inert(profile, "ListTasks"));
            assert!(!is_inert(profile, "pay") && !is_inert(profile, "SendMessage"));
        }
        assert!(!is_inert(r#"[{"name": "pay"}]"#, "GetTask"));
    }

    #[test]
    fn a_resend_may_differ_in_its_rpc_id() {
        let first = digest(br#"{"id": 1, "params": {"a": 1, "b": 2}}"#).unwrap();
        assert_eq!(digest(br#"{"params":{"b":2,"a":1},"id":"two"}"#).unwrap(), first);
        assert_ne!(digest(br#"{"id": 1, "params": {"a": 1, "b": 3}}"#).unwrap(), first);
        let large =
            |id| digest(json!({"id": id, "params": "x".repeat(256 << 10)}).to_string().as_bytes());
        assert_eq!(large(1).unwrap(), large(22).unwrap());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_message_id_asks_for_de_duplication(id in "(auto_| )?(.{1,8}|a{300})") {
            let read = |id: &str| rpc("SendMessage", json!({"message": {"messageId": id}})).message_id.unwrap();
            prop_assert!(!read(&id).is_generated());
            prop_assert_ne!(read(&id), read(&format!("{id} ")));
        }
    }
}
