//! What an A2A request asks for. Only known methods have a known reach, so that what a gateway's
//! subject may do never rests on recognising what it may not.

use http::Method;
use serde_json::Value;

use super::{
    card,
    references::{CONTEXT_ID, TASK_ID, context, sha256, task},
};
use crate::{
    adapters::{
        json::{self, Object, fold},
        jsonrpc,
        operation::{Classifier, Endpoint, Operation, References, Request},
    },
    protocol::{Code, MessageId, Problem, Protocol, excerpt},
};

const MESSAGE_ID: [&str; 2] = ["messageId", "message_id"];

/// Where a send has its message. The second is 0.3's HTTP+JSON binding.
const MESSAGE: [&str; 2] = ["message", "request"];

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
        is_public_card(request) || routed.speaks(request.profile, Protocol::A2a)
    }

    fn classify(&self, request: Request<'_>, operation: &mut Operation) -> Result<(), Problem> {
        operation.translates_answer |= is_public_card(request);
        for page in card::PATHS {
            operation.route_page(request, page, Endpoint::Description);
        }
        if !operation.speaks(request.profile, Protocol::A2a) {
            return Ok(());
        }
        let mut ids = References::default();
        let read = read(request, operation, &mut ids);
        let is_own = operation.request_id.is_some() || !ids.minted.is_empty();
        operation.is_inert = is_own && !operation.creates;
        operation.references = Some(Box::new(ids));
        read.map_err(|why| Problem::refusal(Code::BadRequest, format!("bad A2A request: {why}")))
    }
}

/// An agent may be mounted below a prefix, with its card.
fn is_public_card(request: Request<'_>) -> bool {
    request.method == Method::GET
        && card::PATHS.iter().any(|path| request.path.as_str().ends_with(path))
}

/// A server goes by the path or by the body's method, so both are read.
fn read(
    request: Request<'_>,
    operation: &mut Operation,
    ids: &mut References,
) -> Result<(), String> {
    let route = |ends: [&str; 2]| ends.iter().any(|end| request.path.as_str().ends_with(end));
    operation.translates_answer |= route(["/extendedagentcard", "/v1/card"]);
    ids.in_target(request);
    if let Err(why) = json::check_encoding(request.fields)
        && request.body.is_some_and(|body| !body.is_empty())
    {
        ids.refuse(Code::BadRequest, format!("bad A2A request: {why}"));
    }
    // A body that cannot be read is the agent's to refuse.
    let Ok(body) = object(request).map_err(|why| ids.unbounded = Some(why)) else { return Ok(()) };
    ids.in_body(&body);
    if route(["/message:send", "/message:stream"]) {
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
    match Action::of(&method) {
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
