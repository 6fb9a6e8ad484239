//! The tasks that MCP messages name, and the state that a client echoes to go on with a request.
//! Both live at the replica that made them.

use aws_lc_rs::digest::{SHA256, digest};

use crate::{
    adapters::{
        json::{Object, fold},
        operation::References,
    },
    protocol::{Code, Problem, excerpt},
};

/// In `_meta`, it ties a message to a task.
const RELATED_TASK: &str = "io.modelcontextprotocol/related-task";

/// Each one costs a look at the store.
const MOST_TASKS: usize = 64;

/// Adds what one message of a request names. An answer to a server's question has no `method`.
pub fn named(method: &str, params: &Object<'_>, ids: &mut References) {
    if let Err(why) = tasks(method, params, ids) {
        ids.unbounded.get_or_insert(why);
    }
    let state = || params.text(&["requestState"]).map(|state| key("state", &state));
    ids.follows = ids.follows.take().or_else(|| ids.minted.first().cloned()).or_else(state);
}

fn tasks(method: &str, params: &Object<'_>, ids: &mut References) -> Result<(), Problem> {
    let bad = |why| Problem::refusal(Code::BadRequest, format!("bad MCP request: {why}"));
    params.check_keys(&["taskId", "_meta", "notifications"]).map_err(bad)?;
    let (meta, filter) = (inner(params, "_meta"), inner(params, "notifications"));
    meta.check_keys(&[RELATED_TASK]).map_err(bad)?;
    let related = inner(&meta, RELATED_TASK);
    related.check_keys(&["taskId"]).and(filter.check_keys(&["taskIds"])).map_err(bad)?;
    let is_on_task = fold(method).starts_with("tasks");
    let mut named: Vec<String> = filter.get("taskIds").unwrap_or_default();
    named.extend(related.text(&["taskId"]));
    let own = params.text(&["taskId"]).filter(|_| is_on_task);
    let is_unbounded = is_on_task && (own.is_none() || fold(method) == "taskslist");
    named.extend(own);
    if ids.minted.len() + named.len() > MOST_TASKS {
        let detail = format!("the request names over {MOST_TASKS} tasks: refer to fewer");
        return Err(Problem::refusal(Code::TooLarge, detail));
    }
    ids.minted.extend(named.iter().rev().map(|id| key("task", id)));
    if is_unbounded {
        let why = format!("the method {} could show other subjects' tasks", excerpt(method));
        return Err(Problem::refusal(Code::Forbidden, why + ": ask for a task by its taskId"));
    }
    Ok(())
}

/// What a result has made. The revisions with sessions wrap a task in a member of that name.
pub fn created(result: &Object<'_>) -> References {
    let is_task = result.get::<String>("resultType").is_some_and(|kind| kind == "task");
    let unwrapped = || result.text(&["taskId"]).filter(|_| is_task);
    let task = inner(result, "task").text(&["taskId"]).or_else(unwrapped);
    References {
        minted: Vec::from_iter(task.map(|id| key("task", &id))),
        follows: result.text(&["requestState"]).map(|state| key("state", &state)),
        ..References::default()
    }
}

fn inner<'o>(outer: &'o Object<'_>, name: &str) -> Object<'o> {
    outer.get(name).unwrap_or_default()
}

fn key(kind: &str, id: &str) -> String {
    hex::encode(digest(&SHA256, format!("mcp {kind} {id}").as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(method: &str, params: &str) -> References {
        let mut ids = References::default();
        named(method, &Object::parse(params.as_bytes()).unwrap(), &mut ids);
        ids
    }

    #[test]
    fn a_follow_up_names_what_a_result_made() {
        let made = |result: &str| created(&Object::parse(result.as_bytes()).unwrap());
        let task = made(r#"{"task": {"taskId": "t"}}"#).minted;
        assert_eq!(made(r#"{"resultType": "task", "taskId": "t"}"#).minted, task);
        for (method, params) in [
            ("tasks/get", r#"{"taskId": "t"}"#),
            ("Tasks/Cancel", r#"{"taskId": "t"}"#),
            ("subscriptions/listen", r#"{"notifications": {"taskIds": ["t"]}}"#),
            ("", r#"{"_meta": {"io.modelcontextprotocol/related-task": {"taskId": "t"}}}"#),
        ] {
            let ids = read(method, params);
            assert_eq!((ids.follows.as_ref(), &ids.minted), (task.first(), &task), "{method}");
            assert_eq!(ids.unbounded, None);
        }
        let state = r#"{"requestState": "t"}"#;
        assert_eq!(read("tools/call", state), made(state));
        assert!(made(state).follows.is_some_and(|state| state != task[0]));
    }

    #[test]
    fn a_request_whose_tasks_cannot_be_told_says_so() {
        for (method, params) in [
            ("tasks/list", r#"{"taskId": "own"}"#),
            ("tasks/get", r#"{"taskId": ["t"]}"#),
            ("tasks/get", r#"{"taskId": "own", "task_id": "t"}"#),
            ("tasks/get", r#"{"taskId": "t", "taskId": "own"}"#),
        ] {
            assert!(read(method, params).unbounded.is_some(), "{method} {params}");
        }
    }
}
