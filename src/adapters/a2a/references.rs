//! Every task and conversation that a request may touch. Access rests on this answer, so it errs
//! towards too many: each place where some server looks for an id counts, whatever the method.

use http::Method;
use percent_encoding::percent_decode_str;

use super::message::{CONTEXT_ID, TASK_ID, Thread};
use crate::{
    adapters::json::Object,
    protocol::{Code, Problem},
};

/// Each one costs a look at the store.
const MOST: usize = 64;

const LISTINGS: [&str; 2] = ["ListTasks", "tasks/list"];

/// Their keys, as [`Thread::keys`] gives them. `body` is `None` when it is streamed.
pub fn references(
    method: &Method,
    path: &str,
    body: Option<&[u8]>,
) -> Result<Vec<String>, Problem> {
    let body = body.ok_or_else(|| {
        let detail = "an A2A request from a gateway is read whole: send a body within \
                      limits.buffered_body, and large files by URL";
        Problem::refusal(Code::TooLarge, detail)
    })?;
    let request = Object::parse(if body.is_empty() { b"{}" } else { body }).map_err(|error| {
        Problem::refusal(
            Code::BadRequest,
            format!("send an A2A request as one JSON object: {error}"),
        )
    })?;
    let path = percent_decode_str(path).decode_utf8_lossy();
    if request.text(&["method"]).is_some_and(|name| LISTINGS.contains(&name.as_str()))
        || (method != Method::POST && path.trim_end_matches('/').ends_with("/tasks"))
    {
        let detail = "a list of tasks would show other subjects' too: ask for a task by its id";
        return Err(Problem::refusal(Code::Forbidden, detail));
    }
    let params: Object<'_> = request.get("params").unwrap_or_default();
    let messages = [&request, &params]
        .map(|outer| ["message", "request"].map(|key| outer.get::<Object<'_>>(key)));
    let (mut tasks, mut contexts) = (tasks_in(&path), Vec::new());
    tasks.extend(params.text(&["id"]));
    for object in [&request, &params].into_iter().chain(messages.iter().flatten().flatten()) {
        tasks.extend(TASK_ID.iter().filter_map(|key| object.text(&[key])));
        contexts.extend(CONTEXT_ID.iter().filter_map(|key| object.text(&[key])));
        for key in ["referenceTaskIds", "reference_task_ids"] {
            tasks.extend(object.get::<Vec<String>>(key).unwrap_or_default());
        }
    }
    if tasks.len() > MOST {
        let detail = format!("the request names over {MOST} tasks: refer to fewer");
        return Err(Problem::refusal(Code::TooLarge, detail));
    }
    let tasks = tasks.into_iter().map(|id| Thread { task: Some(id), context: None });
    let contexts = contexts.into_iter().map(|id| Thread { task: None, context: Some(id) });
    Ok(tasks.chain(contexts).flat_map(|thread| thread.keys()).collect())
}

fn tasks_in(path: &str) -> Vec<String> {
    let segments = || path.split('/').filter(|segment| !segment.is_empty());
    let ids = segments().zip(segments().skip(1)).filter(|(kind, _)| *kind == "tasks");
    ids.map(|(_, segment)| Thread::without_verb(segment).to_owned()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_other_id_hides_a_task() {
        let key = Thread { task: Some("t".into()), context: None }.keys().next().unwrap();
        for (path, body) in [
            ("/", r#"{"method":"GetTask","params":{"taskId":"own","id":"t"}}"#),
            (
                "/",
                r#"{"method":"SendMessage","params":{"message":{"taskId":"own","task_id":"t"}}}"#,
            ),
            ("/message:send", r#"{"method":"x","message":{"referenceTaskIds":["own","t"]}}"#),
            ("/rest/%74asks/%74:cancel", r#"{"method":"x"}"#),
        ] {
            assert!(
                references(&Method::POST, path, Some(body.as_bytes())).unwrap().contains(&key),
                "{body}"
            );
        }
    }

    #[test]
    fn a_request_whose_tasks_cannot_be_told_is_refused() {
        for (path, body, code) in [
            ("/", Some(r#"{"method":"ListTasks"}"#), Code::Forbidden),
            ("/rest/tasks/", Some("{}"), Code::Forbidden),
            ("/", Some(r#"[{"method":"GetTask"}]"#), Code::BadRequest),
            ("/", None, Code::TooLarge),
        ] {
            assert_eq!(
                references(&Method::GET, path, body.map(str::as_bytes)).unwrap_err().code,
                code
            );
        }
    }
}
