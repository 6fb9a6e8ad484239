//! The tools in an answer to `tools/list`, and that answer without some of them.

use std::collections::HashSet;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::adapters::json::{self, Object};

/// `message` may be a batch.
pub fn names(message: &[u8]) -> Vec<String> {
    let of = |answer: Object<'_>| {
        let result: Object<'_> = answer.get("result")?;
        Some(
            result.get::<Vec<&RawValue>>("tools")?.into_iter().filter_map(name).collect::<Vec<_>>(),
        )
    };
    answers(message).0.into_iter().filter_map(of).flatten().collect()
}

pub fn without(message: &[u8], hidden: &HashSet<String>) -> Option<Bytes> {
    let (mut answers, is_batch) = answers(message);
    for answer in &mut answers {
        if let Some(result) = answer.get("result").and_then(|result| shortened(result, hidden)) {
            answer.replace("result", &result);
        }
    }
    Some(json::into_bytes(if is_batch { json::raw(&answers) } else { json::raw(answers.first()?) }))
}

fn shortened(mut result: Object<'_>, hidden: &HashSet<String>) -> Option<Box<RawValue>> {
    let mut tools: Vec<&RawValue> = result.get("tools")?;
    tools.retain(|tool| name(tool).is_none_or(|name| !hidden.contains(&name)));
    let tools = json::raw(&tools);
    result.replace("tools", &tools);
    // The list is now this caller's alone.
    result.replace("cacheScope", &json::raw(&"private"));
    Some(json::raw(&result))
}

/// And whether they came as a batch.
fn answers(message: &[u8]) -> (Vec<Object<'_>>, bool) {
    match Object::parse(message) {
        Ok(answer) => (vec![answer], false),
        Err(_) => (serde_json::from_slice(message).unwrap_or_default(), true),
    }
}

fn name(tool: &RawValue) -> Option<String> {
    Object::deserialize(tool).ok()?.get("name")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_but_the_hidden_tools_stays_as_written() {
        let page = |tools, scope| {
            format!(
                r#"{{"id":1,"result":{{"tools":[{tools}],"nextCursor":"2","cacheScope":"{scope}"}}}}"#
            )
        };
        let all = page(r#"{"name":"a"},{"name": "b", "n": 1e400},7"#, "public");
        let kept = page(r#"{"name": "b", "n": 1e400},7"#, "private");
        let batch = |page| format!(r#"[{{"id":2,"result":{{}}}},{page}]"#);
        for (given, expected) in [(batch(&all), batch(&kept)), (all.clone(), kept.clone())] {
            assert_eq!(names(given.as_bytes()), ["a", "b"]);
            assert_eq!(without(given.as_bytes(), &["a".to_owned()].into()).unwrap(), expected);
        }
    }
}
