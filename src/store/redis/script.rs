//! Turns a batch into one call of `batch.lua`, and its reply back.
//!
//! Most of what a script costs Redis is taking in its arguments. So a key goes once, and the steps
//! are listed in one text.

use std::{fmt::Write, sync::LazyLock, time::Duration};

use bytes::Bytes;
use redis::{Cmd, Script, Value};
use tokio::time::Instant;

use crate::{
    protocol::now_ms,
    store::{
        batch::{Batch, Op, Replies, Reply, Test},
        millis,
    },
};

const SOURCE: &str = include_str!("batch.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// How many of a batch's latest keys are searched for a step's, so that a long batch stays cheap.
const KEYS_SEARCHED: usize = 32;

/// A reading of Redis's memory serves for this long, and for batches of this many bytes in all: half
/// of the largest answer that is kept.
const READING_SERVES: (Duration, usize) = (Duration::from_millis(100), 512 << 10);

/// What is known of the primary: whether it has the script, and how full it is.
#[derive(Default)]
pub struct Scripts {
    /// The script is in its cache.
    pub is_loaded: bool,
    reading: Option<Reading>,
}

/// What a script found with `INFO memory`, which is too dear to ask for every batch.
struct Reading {
    used_and_limit: Vec<Bytes>,
    taken: Instant,
    bytes_since: usize,
    /// A batch has been sent to take the next.
    is_renewed: bool,
}

impl Scripts {
    pub fn command(&mut self, batch: &Batch, in_cluster: bool) -> Cmd {
        // In a script the pattern would count as a key, and belong to one node of a cluster.
        if let [(pattern, Op::Scan { cursor, effort })] = &batch.steps[..] {
            let mut command = Cmd::new();
            command.arg(("SCAN", cursor, "MATCH", pattern, "COUNT", effort));
            return command;
        }
        let (size, steps) = (batch.size(), batch.steps.len());
        let mut command = Cmd::with_capacity(8 + 3 * steps, 1024 + size + 64 * steps);
        match std::mem::replace(&mut self.is_loaded, true) {
            true => command.arg(("EVALSHA", SCRIPT.get_hash())),
            false => command.arg(("EVAL", SOURCE)),
        };
        let (keys, numbers) = distinct_keys(batch);
        // While its slot moves, a node starts a script if it has all the keys, but breaks it off at
        // one that the script has deleted. A key that never exists keeps it from starting.
        let absent = keys.first().filter(|_| in_cluster).map(|key| format!("{key}:absent"));
        command.arg((keys.len() + usize::from(absent.is_some()), keys, absent, now_ms()));
        match self.memory(size) {
            Some([used, limit]) => command.arg((&used[..], &limit[..])),
            _ => command.arg(("", "")),
        };
        let mut list = String::with_capacity(16 * steps);
        for ((_, op), key) in batch.steps.iter().zip(numbers) {
            let before = command.args_iter().len();
            let verb = add_arguments(&mut command, op);
            let takes = command.args_iter().len() - before;
            let skips = if let Op::Guard { skip, .. } = op { *skip } else { 0 };
            let _ = write!(list, "{verb} {key} {takes} {skips} ");
        }
        command.arg(list);
        command
    }

    /// `None` unless this is what the script returns for that batch.
    pub fn replies(&mut self, batch: &Batch, value: Value) -> Option<Replies> {
        let Value::Array(mut values) = value else { return None };
        if matches!(batch.steps[..], [(_, Op::Scan { .. })]) {
            let [cursor, Value::Array(mut keys)] = <[Value; 2]>::try_from(values).ok()? else {
                return None;
            };
            keys.insert(0, cursor);
            return Some(Replies(vec![reply(Value::Array(keys))?]));
        }
        if values.len() == batch.steps.len() + 1 {
            let Reply::List(used_and_limit) = reply(values.pop()?)? else { return None };
            let (taken, bytes_since) = (Instant::now(), batch.size());
            self.reading = Some(Reading { used_and_limit, taken, bytes_since, is_renewed: false });
        }
        let replies: Vec<_> = values.into_iter().map(reply).collect::<Option<_>>()?;
        (replies.len() == batch.steps.len()).then_some(Replies(replies))
    }

    /// The last reading, if it serves for one more batch of this size. Halfway, one batch goes
    /// without, so that a busy sidecar has the next reading before a whole group must ask.
    fn memory(&mut self, size: usize) -> Option<&[Bytes]> {
        let reading = self.reading.as_mut()?;
        reading.bytes_since = reading.bytes_since.saturating_add(size);
        let (age, bytes) = (reading.taken.elapsed(), reading.bytes_since);
        let is_past =
            |part: u32| age >= READING_SERVES.0 / part || bytes >= READING_SERVES.1 / part as usize;
        let renews = is_past(2) && !std::mem::replace(&mut reading.is_renewed, true);
        (!renews && !is_past(1)).then_some(&reading.used_and_limit)
    }
}

/// A write that leaves nothing behind, in the slot of `key`. `WAIT` covers only what came before its
/// own connection's last write, and a batch that is tried again may find all its work done.
pub fn barrier(key: &str) -> Cmd {
    // A Redis that is full lets a script through if it begins by deleting.
    let script = "local key = KEYS[1] redis.call('DEL', key) redis.call('SET', key, '') redis.call('DEL', key)";
    let mut command = Cmd::new();
    command.arg(("EVAL", script, 1, format!("{key}:barrier")));
    command
}

/// The keys, and for each step the number of its own among them, counted from 1.
fn distinct_keys(batch: &Batch) -> (Vec<&str>, Vec<usize>) {
    let (mut keys, mut numbers) = (Vec::new(), Vec::with_capacity(batch.steps.len()));
    for (key, _) in &batch.steps {
        let back = keys.iter().rev().take(KEYS_SEARCHED).position(|known| known == key);
        keys.extend(back.is_none().then_some(key.as_str()));
        numbers.push(keys.len() - back.unwrap_or(0));
    }
    (keys, numbers)
}

/// Returns the step's verb.
fn add_arguments(command: &mut Cmd, op: &Op) -> &'static str {
    // Redis refuses a life of zero.
    let ms = |life: &Duration| millis(*life).max(1);
    let (verb, _) = match op {
        Op::Guard { test, .. } => match test {
            Test::Absent => ("absent", command),
            Test::Present => ("present", command),
            Test::Equals(value) => ("equals", command.arg(&value[..])),
            Test::Differs(value) => ("differs", command.arg(&value[..])),
            Test::Fewer(count) => ("fewer", command.arg(count)),
            Test::WithinQuota { most, headroom, unless } => {
                ("within", command.arg((most, headroom, unless.as_deref().unwrap_or_default())))
            }
            Test::AtLeast(count) => ("atleast", command.arg(count)),
            Test::AtMost(count) => ("atmost", command.arg(count)),
        },
        Op::Get => ("get", command),
        Op::Set { value, life, .. } => ("set", command.arg((ms(life), &value[..]))),
        Op::Keep { value, life, ledger, budget, items } => {
            ("keep", command.arg((ms(life), &value[..], ledger, budget, items)))
        }
        Op::Tally { name, until, life } => ("tally", command.arg((ms(life), until, &name[..]))),
        Op::Tallied => ("tallied", command),
        Op::Delete => ("delete", command),
        Op::Expire { life } => ("expire", command.arg(ms(life))),
        Op::Count { life } => ("count", command.arg(ms(life))),
        Op::Push { item, keep, life } => ("push", command.arg((ms(life), keep, &item[..]))),
        Op::Memory => ("memory", command),
        Op::List => ("list", command),
        Op::Find { words, skip, count } => ("find", command.arg((words.join(" "), skip, count))),
        Op::Rank { member, score, keep, life } => {
            ("rank", command.arg((ms(life), keep, score, &member[..])))
        }
        Op::Unrank { member } => ("unrank", command.arg(&member[..])),
        Op::Ranked { up_to, limit } => ("ranked", command.arg((up_to, limit))),
        Op::Latest { limit } => ("latest", command.arg(limit)),
        Op::Scan { .. } => unreachable!("a scan is a batch of its own"),
    };
    verb
}

fn reply(value: Value) -> Option<Reply> {
    let bytes = |value| match value {
        Value::BulkString(bytes) => Some(Bytes::from(bytes)),
        _ => None,
    };
    match value {
        Value::Nil | Value::Boolean(false) => Some(Reply::Nothing),
        Value::Int(1) => Some(Reply::Done),
        Value::Array(items) => items.into_iter().map(bytes).collect::<Option<_>>().map(Reply::List),
        other => bytes(other).map(Reply::Value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_reading_of_memory_serves_briefly_and_for_few_bytes() {
        let after_reading = || {
            let text = |text: &str| Value::BulkString(text.into());
            let reading = Value::Array(vec![text("1"), text("9")]);
            let mut scripts = Scripts::default();
            scripts.replies(&Batch::default(), Value::Array(vec![reading])).unwrap();
            scripts
        };
        let (mut busy, mut idle) = (after_reading(), after_reading());
        assert_eq!(busy.memory(0).unwrap(), ["1", "9"]);
        let served = [(); 6].map(|()| busy.memory(100 << 10).is_some());
        assert_eq!(served, [true, true, false, true, true, false]);
        tokio::time::advance(READING_SERVES.0).await;
        assert!(idle.memory(1).is_none() && idle.memory(1).is_none());
    }
}
