//! Turns a batch into one call of `batch.lua`, and its reply back.

use std::{sync::LazyLock, time::Duration};

use bytes::Bytes;
use redis::{Cmd, Script, Value};

use crate::store::{
    batch::{Batch, Op, Replies, Reply, Test},
    millis, now_ms,
};

const SOURCE: &str = include_str!("batch.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// With `load` the script's text goes along, which also leaves it in the server's cache.
pub fn command(batch: &Batch, load: bool, in_cluster: bool) -> Cmd {
    let mut command = Cmd::new();
    // In a script the pattern would count as a key, and belong to one node of a cluster.
    if let [(pattern, Op::Scan { cursor, effort })] = &batch.steps[..] {
        command.arg(("SCAN", cursor, "MATCH", pattern, "COUNT", effort));
        return command;
    }
    if load {
        command.arg("EVAL").arg(SOURCE);
    } else {
        command.arg("EVALSHA").arg(SCRIPT.get_hash());
    }
    // While its slot moves, a node starts a script if it has all the keys, but breaks it off at one
    // that the script has deleted. A key that never exists keeps it from starting.
    let absent = batch.steps.first().filter(|_| in_cluster).map(|(key, _)| format!("{key}:absent"));
    command.arg(batch.steps.len() + usize::from(absent.is_some()));
    for key in batch.steps.iter().map(|(key, _)| key).chain(&absent) {
        command.arg(key);
    }
    // Redis refuses a life of zero.
    let ms = |life: &Duration| millis(*life).max(1);
    for (_, op) in &batch.steps {
        // Each step is the number of its arguments, its verb, and the arguments.
        match op {
            Op::Guard { test, skip } => match test {
                Test::Absent => command.arg((1, "absent", skip)),
                Test::Present => command.arg((1, "present", skip)),
                Test::Equals(value) => command.arg((2, "equals", skip, &value[..])),
                Test::Differs(value) => command.arg((2, "differs", skip, &value[..])),
                Test::Fewer(count) => command.arg((2, "fewer", skip, count)),
                Test::WithinQuota { most, headroom, unless } => {
                    let unless = unless.as_deref().unwrap_or_default();
                    command.arg((5, "within", skip, now_ms(), most, headroom, unless))
                }
                Test::AtLeast(count) => command.arg((2, "atleast", skip, count)),
                Test::AtMost(count) => command.arg((2, "atmost", skip, count)),
            },
            Op::Get => command.arg((0, "get")),
            Op::Set { value, life, .. } => command.arg((2, "set", ms(life), &value[..])),
            Op::Keep { value, life, ledger, budget, items } => {
                command.arg((6, "keep", ms(life), &value[..], ledger, budget, now_ms(), items))
            }
            Op::Tally { name, until, life } => {
                command.arg((4, "tally", ms(life), now_ms(), until, &name[..]))
            }
            Op::Tallied => command.arg((1, "tallied", now_ms())),
            Op::Delete => command.arg((0, "delete")),
            Op::Expire { life } => command.arg((1, "expire", ms(life))),
            Op::Count { life } => command.arg((1, "count", ms(life))),
            Op::Push { item, keep, life } => command.arg((3, "push", ms(life), keep, &item[..])),
            Op::Memory => command.arg((0, "memory")),
            Op::List => command.arg((0, "list")),
            Op::Find { words, skip, count } => {
                command.arg((3, "find", words.join(" "), skip, count))
            }
            Op::Rank { member, score, keep, life } => {
                command.arg((4, "rank", ms(life), keep, score, &member[..]))
            }
            Op::Unrank { member } => command.arg((1, "unrank", &member[..])),
            Op::Ranked { up_to, limit } => command.arg((2, "ranked", up_to, limit)),
            Op::Latest { limit } => command.arg((1, "latest", limit)),
            Op::Scan { .. } => unreachable!("a scan is a batch of its own"),
        };
    }
    command
}

/// `None` unless this is what the script returns for that batch.
pub fn replies(batch: &Batch, value: Value) -> Option<Replies> {
    let bytes = |value| match value {
        Value::BulkString(bytes) => Some(Bytes::from(bytes)),
        _ => None,
    };
    let reply = |value| match value {
        Value::Nil | Value::Boolean(false) => Some(Reply::Nothing),
        Value::Int(1) => Some(Reply::Done),
        Value::Array(items) => items.into_iter().map(bytes).collect::<Option<_>>().map(Reply::List),
        other => bytes(other).map(Reply::Value),
    };
    match value {
        Value::Array(values) if matches!(batch.steps[..], [(_, Op::Scan { .. })]) => {
            let [cursor, Value::Array(mut keys)] = <[Value; 2]>::try_from(values).ok()? else {
                return None;
            };
            keys.insert(0, cursor);
            Some(Replies(vec![reply(Value::Array(keys))?]))
        }
        Value::Array(values) if values.len() == batch.steps.len() => {
            values.into_iter().map(reply).collect::<Option<_>>().map(Replies)
        }
        _ => None,
    }
}
