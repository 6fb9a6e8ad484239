//! Every task and conversation that a request may touch. A gateway's subjects are kept apart by
//! this answer, so it errs towards too many, and says when it cannot tell.

use aws_lc_rs::digest;
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{
    adapters::{
        json::{Object, fold},
        operation::{References, Request},
    },
    protocol::{Code, Problem},
};

pub const TASK_ID: [&str; 2] = ["taskId", "task_id"];
pub const CONTEXT_ID: [&str; 2] = ["contextId", "context_id"];

/// Folded. The last two hold a task's resource name in 0.3's HTTP+JSON binding.
const ID_KEYS: [&str; 6] = ["id", "taskid", "contextid", "referencetaskids", "name", "parent"];

/// Each one costs a look at the store.
const MOST_IDS: usize = 64;

/// How far down in a body the protocol puts an id.
const DEEPEST_ID: usize = 3;

impl References {
    /// The task that the request acts on.
    pub(super) fn task(&mut self, id: Option<String>) {
        let Some(key) = id.map(|id| task(&id)) else {
            return self.refuse(Code::BadRequest, "give the task's id, as a string".to_owned());
        };
        self.follows.get_or_insert_with(|| key.clone());
        self.minted.push(key);
    }

    pub(super) fn refuse(&mut self, code: Code, detail: String) {
        self.unbounded.get_or_insert_with(|| Problem::refusal(code, detail));
    }

    pub(super) fn in_target(&mut self, request: Request<'_>) {
        let query = request.target.query().unwrap_or_default();
        for (key, value) in form_urlencoded::parse(query.as_bytes()) {
            self.mention(&fold(&key), &value);
        }
        // The laxest reading says whether this is a route of tasks, and the strictest which task.
        let is_tasks =
            |segment: &str| fold(segment.split(':').next().unwrap_or_default()) == "tasks";
        if !request.path.as_str().split('/').any(is_tasks) {
            return;
        }
        let mut segments = request.target.path().split('/').skip_while(|each| *each != "tasks");
        let Some(segment) = segments.nth(1).filter(|segment| !segment.is_empty()) else {
            let why = "a list of tasks would show other subjects' too: ask for one as /tasks/<id>";
            return self.refuse(Code::Forbidden, why.to_owned());
        };
        let segment = percent_decode_str(segment).decode_utf8_lossy();
        let id = [":cancel", ":subscribe"].iter().find_map(|verb| segment.strip_suffix(verb));
        self.task(Some(id.unwrap_or(&segment).to_owned()));
        let (routes, in_id) = (request.path.as_str().split('/'), segment.split(['/', '\\']));
        if routes.filter(|each| is_tasks(each)).count()
            > 1 + in_id.filter(|each| is_tasks(each)).count()
        {
            self.refuse(Code::BadRequest, "the path names tasks twice: name one".to_owned());
        }
    }

    /// Under any spelling of any key that the protocol gives an id. Content is not looked into.
    pub(super) fn in_body(&mut self, body: &Object<'_>) {
        self.mentioned_in(body, 0);
    }

    fn mentioned_in(&mut self, object: &Object<'_>, depth: usize) {
        for (key, value) in object.members() {
            let key = fold(key);
            match value.get().as_bytes().first() {
                _ if matches!(&*key, "parts" | "content" | "metadata") => {}
                Some(b'{') if depth < DEEPEST_ID && !ID_KEYS.contains(&&*key) => {
                    match Object::deserialize(value) {
                        Ok(inner) => self.mentioned_in(&inner, depth + 1),
                        Err(error) => self.refuse(Code::BadRequest, error.to_string()),
                    }
                }
                Some(b'[') if key == "referencetaskids" => {
                    let listed = Vec::<&RawValue>::deserialize(value).unwrap_or_default();
                    listed.into_iter().for_each(|id| self.mention_value("taskid", id));
                }
                _ if ID_KEYS.contains(&&*key) => self.mention_value(&key, value),
                _ => {}
            }
        }
    }

    fn mention_value(&mut self, key: &str, value: &RawValue) {
        match Option::<String>::deserialize(value) {
            Ok(id) => self.mention(key, &id.unwrap_or_default()),
            Err(_) if value.get().bytes().all(|b| b.is_ascii_digit()) => {
                self.mention(key, value.get())
            }
            // A lax server would turn it into one.
            Err(_) => self.refuse(Code::BadRequest, "give every id as a string".to_owned()),
        }
    }

    fn mention(&mut self, key: &str, id: &str) {
        if self.mentioned.len() > MOST_IDS {
            let detail = format!("the request names over {MOST_IDS} tasks: refer to fewer");
            return self.refuse(Code::TooLarge, detail);
        }
        self.mentioned.extend(match key {
            _ if id.is_empty() => None,
            "id" | "taskid" | "referencetaskids" => Some(task(id)),
            "contextid" => Some(context(id)),
            "name" | "parent" => {
                id.strip_prefix("tasks/").and_then(|rest| rest.split('/').next()).map(task)
            }
            _ => None,
        });
    }
}

/// The task and the conversation that one message of an answer belongs to. 1.0 wraps a result in a
/// member that names its kind; 0.3 does not.
pub fn created(answer: &[u8]) -> Option<References> {
    let answer = Object::parse(answer).ok()?;
    let result = answer.get::<Object<'_>>("result");
    let result = result.as_ref().unwrap_or(&answer);
    let kinds = ["task", "message", "msg", "statusUpdate", "artifactUpdate"];
    let wrapped = kinds.iter().find_map(|kind| result.get::<Object<'_>>(kind));
    let event = wrapped.as_ref().unwrap_or(result);
    let own_id = || event.raw("status").and_then(|_| event.text(&["id"]));
    Some(References {
        minted: Vec::from_iter(event.text(&TASK_ID).or_else(own_id).map(|id| task(&id))),
        mentioned: Vec::from_iter(event.text(&CONTEXT_ID).map(|id| context(&id))),
        ..References::default()
    })
}

pub fn task(id: &str) -> String {
    sha256(&format!("task {id}"))
}

pub fn context(id: &str) -> String {
    sha256(&format!("context {id}"))
}

pub fn sha256(text: &str) -> String {
    hex::encode(digest::digest(&digest::SHA256, text.as_bytes()))
}
