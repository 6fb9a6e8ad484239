//! The store of a laptop or a single instance. Short of room, it drops what is safe to lose,
//! oldest first, and then refuses keyed calls: it never forgets an idempotency record early.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use bytesize::ByteSize;
use futures_util::future::BoxFuture;
use memchr::memmem;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    StoreError,
    batch::{Backend, Batch, Op, Replies, Reply, Test},
};
use crate::{
    protocol::now_ms,
    transport::{self, FREE},
};

/// What the maps and the allocator add to a key, and to an item of a list or set.
const KEY_OVERHEAD: usize = 256;
const ITEM_OVERHEAD: usize = 96;

pub struct Memory {
    keys: Mutex<Keys>,
    limit: usize,
    id: Option<&'static str>,
}

#[derive(Default)]
struct Keys {
    entries: HashMap<Arc<str>, Entry>,
    by_expiry: BTreeMap<(Instant, u64), Arc<str>>,
    /// The keys that may be dropped, in the order of their last write.
    loose: BTreeMap<u64, Arc<str>>,
    writes: u64,
    size: usize,
    firm_size: usize,
}

struct Entry {
    data: Data,
    expires: Instant,
    write: u64,
    size: usize,
    firm: bool,
}

enum Data {
    Value(Bytes),
    List(VecDeque<Bytes>),
    /// In ascending order.
    Ranks(VecDeque<(u64, Bytes)>),
}

impl Memory {
    pub fn new(limit: ByteSize, id: Option<&'static str>) -> Self {
        let limit = usize::try_from(limit.as_u64()).unwrap_or(usize::MAX);
        Self { keys: Mutex::default(), limit, id }
    }

    fn apply(&self, batch: &Batch) -> Result<Replies, StoreError> {
        let mut keys = self.keys.lock();
        keys.drop_expired();
        let writes_before = keys.writes;
        let mut replies = Vec::with_capacity(batch.steps.len());
        while let Some((key, op)) = batch.steps.get(replies.len()) {
            // As in Redis, only a batch's first write can be refused, so none is left half done.
            let opens = keys.writes == writes_before && matches!(op, Op::Set { firm: true, .. });
            if opens && keys.firm_size >= self.limit {
                return Err(StoreError::unsent(
                    "the memory store is full of idempotency records: raise store.memory_limit, or use Redis",
                ));
            }
            let reply = match op {
                Op::Memory => {
                    Reply::List([keys.firm_size, self.limit].map(|n| n.to_string().into()).into())
                }
                op => keys.step(key, op),
            };
            let skipped = match (op, &reply) {
                (Op::Guard { skip, .. }, Reply::Nothing) => *skip,
                _ => 0,
            };
            replies.push(reply);
            replies.resize(replies.len() + skipped, Reply::Nothing);
        }
        while keys.size > self.limit
            && let Some((_, key)) = keys.loose.pop_first()
        {
            keys.take(&key);
        }
        Ok(Replies(replies))
    }
}

impl Backend for Memory {
    fn run(&self, batch: Arc<Batch>) -> BoxFuture<'_, Result<Replies, StoreError>> {
        Box::pin(async move { self.apply(&batch) })
    }

    fn id(&self) -> Option<String> {
        self.id.map(str::to_owned)
    }
}

impl Keys {
    fn step(&mut self, key: &str, op: &Op) -> Reply {
        match op {
            Op::Guard { test, .. } if self.holds(key, test) => return Reply::Done,
            Op::Guard { .. } | Op::Memory => return Reply::Nothing,
            Op::Get => return self.value(key).cloned().map_or(Reply::Nothing, Reply::Value),
            Op::List => return Reply::List(self.items(key).cloned().collect()),
            Op::Find { words, skip, count } => {
                let items = Vec::from_iter(self.items(key).rev().skip(*skip).take(*count));
                let has =
                    |item: &Bytes, word: &String| memmem::find(item, word.as_bytes()).is_some();
                let looked_at = std::iter::once(items.len().to_string().into());
                let found =
                    items.into_iter().filter(|item| words.iter().any(|word| has(item, word)));
                return Reply::List(looked_at.chain(found.cloned()).collect());
            }
            Op::Ranked { up_to, limit } => {
                let ranks = self.ranks(key).into_iter().flatten();
                let due = ranks.take_while(|(score, _)| score <= up_to).take(*limit);
                return Reply::List(due.map(|(_, member)| member.clone()).collect());
            }
            Op::Latest { limit } => {
                let ranks = self.ranks(key).into_iter().flatten().rev().take(*limit);
                let pair =
                    |(score, member): &(u64, Bytes)| [member.clone(), score.to_string().into()];
                return Reply::List(ranks.flat_map(pair).collect());
            }
            Op::Scan { .. } => {
                let found = self.entries.keys().filter(|found| is_like(found, key));
                let found = found.map(|found| Bytes::copy_from_slice(found.as_bytes()));
                return Reply::List(std::iter::once("0".into()).chain(found).collect());
            }
            Op::Set { value, life, firm } => {
                self.take(key);
                // A copy, because `value` may be a slice that keeps a far larger buffer alive.
                self.put(key, Data::Value(Bytes::copy_from_slice(value)), after(*life), *firm);
            }
            // All agents here share `store.memory_limit`.
            Op::Keep { value, .. }
                if value.len() > FREE && !transport::Memory::now().has_room_for(value.len()) => {}
            Op::Keep { value, life, items: 0, .. } => {
                return self.step(key, &Op::cache(value.clone(), *life));
            }
            Op::Keep { value, life, items, budget, .. } => {
                let mut size = value.len() as u64;
                let fit = self.items(key).rev().take_while(|item| {
                    size += item.len() as u64;
                    size <= *budget
                });
                let keep = (fit.count() + 1).min(*items);
                return self.step(key, &Op::Push { item: value.clone(), keep, life: *life });
            }
            Op::Tally { name, until, life } => {
                let member = Bytes::from([&b"1 "[..], name].concat());
                // No member is empty, so those with no name all stay.
                let same = if name.is_empty() { name } else { &member };
                let (mut ranks, now) =
                    (self.take_ranks_without(key, same).unwrap_or_default(), now_ms());
                ranks.retain(|(end, _)| *end > now);
                ranks.insert(ranks.partition_point(|(end, _)| end < until), (*until, member));
                self.put(key, Data::Ranks(ranks), after(*life), true);
            }
            Op::Tallied => return Reply::Value(self.tallied(key).to_string().into()),
            Op::Delete => drop(self.take(key)),
            Op::Expire { life } => {
                if let Some(entry) = self.take(key) {
                    self.put(key, entry.data, after(*life), entry.firm);
                }
            }
            Op::Count { life } => {
                let count = self.number(key) + 1;
                self.take(key);
                self.put(key, Data::Value(count.to_string().into()), after(*life), false);
            }
            Op::Push { item, keep, life } => {
                let mut items = match self.take(key) {
                    Some(Entry { data: Data::List(items), .. }) => items,
                    _ => VecDeque::new(),
                };
                items.push_back(Bytes::copy_from_slice(item));
                items.drain(..items.len().saturating_sub(*keep));
                self.put(key, Data::List(items), after(*life), false);
            }
            Op::Rank { member, score, keep, life } => {
                let mut ranks = self.take_ranks_without(key, member).unwrap_or_default();
                let rank = (*score, Bytes::copy_from_slice(member));
                ranks.insert(ranks.partition_point(|other| *other < rank), rank);
                ranks.drain(..ranks.len().saturating_sub(*keep));
                self.put(key, Data::Ranks(ranks), after(*life), true);
            }
            Op::Unrank { member } => {
                let expires = self.entries.get(key).map(|entry| entry.expires);
                let rest = self.take_ranks_without(key, member).filter(|rest| !rest.is_empty());
                if let Some((rest, expires)) = rest.zip(expires) {
                    self.put(key, Data::Ranks(rest), expires, true);
                }
            }
        }
        self.writes += 1;
        Reply::Done
    }

    fn holds(&self, key: &str, test: &Test) -> bool {
        match test {
            Test::Absent => self.data(key).is_none(),
            Test::Present => self.data(key).is_some(),
            Test::Equals(value) => self.value(key) == Some(value),
            Test::Differs(value) => self.value(key) != Some(value),
            Test::Fewer(count) => self.ranks(key).map_or(0, VecDeque::len) < *count,
            Test::WithinQuota { most, unless, .. } => {
                unless.as_ref().is_some_and(|key| self.data(key).is_some())
                    || self.tallied(key) < *most
            }
            Test::AtLeast(count) => self.number(key) >= *count,
            Test::AtMost(count) => self.number(key) <= *count,
        }
    }

    fn tallied(&self, key: &str) -> u64 {
        let now = now_ms();
        let left =
            |ranks: &VecDeque<_>| ranks.len() - ranks.partition_point(|(end, _)| *end <= now);
        self.ranks(key).map_or(0, left) as u64
    }

    fn number(&self, key: &str) -> u64 {
        let text = self.value(key).and_then(|value| std::str::from_utf8(value).ok());
        text.and_then(|text| text.parse().ok()).unwrap_or(0)
    }

    fn data(&self, key: &str) -> Option<&Data> {
        self.entries.get(key).map(|entry| &entry.data)
    }

    fn value(&self, key: &str) -> Option<&Bytes> {
        match self.data(key)? {
            Data::Value(value) => Some(value),
            _ => None,
        }
    }

    fn items(&self, key: &str) -> impl DoubleEndedIterator<Item = &Bytes> {
        let items = match self.data(key) {
            Some(Data::List(items)) => Some(items),
            _ => None,
        };
        items.into_iter().flatten()
    }

    fn ranks(&self, key: &str) -> Option<&VecDeque<(u64, Bytes)>> {
        match self.data(key)? {
            Data::Ranks(ranks) => Some(ranks),
            _ => None,
        }
    }

    fn take_ranks_without(&mut self, key: &str, member: &Bytes) -> Option<VecDeque<(u64, Bytes)>> {
        let Data::Ranks(mut ranks) = self.take(key)?.data else { return None };
        ranks.retain(|(_, other)| other != member);
        Some(ranks)
    }

    fn take(&mut self, key: &str) -> Option<Entry> {
        let entry = self.entries.remove(key)?;
        self.by_expiry.remove(&(entry.expires, entry.write));
        self.loose.remove(&entry.write);
        self.size -= entry.size;
        self.firm_size -= if entry.firm { entry.size } else { 0 };
        Some(entry)
    }

    fn put(&mut self, key: &str, data: Data, expires: Instant, firm: bool) {
        let contents: usize = match &data {
            Data::Value(value) => value.len(),
            Data::List(items) => items.iter().map(|item| item.len() + ITEM_OVERHEAD).sum(),
            Data::Ranks(ranks) => ranks.iter().map(|(_, item)| item.len() + ITEM_OVERHEAD).sum(),
        };
        let size = KEY_OVERHEAD + key.len() + contents;
        let (key, write) = (Arc::<str>::from(key), self.writes);
        self.size += size;
        if firm {
            self.firm_size += size;
        } else {
            self.loose.insert(write, key.clone());
        }
        self.by_expiry.insert((expires, write), key.clone());
        self.entries.insert(key, Entry { data, expires, write, size, firm });
    }

    fn drop_expired(&mut self) {
        let now = Instant::now();
        while let Some(first) = self.by_expiry.first_entry().filter(|first| first.key().0 <= now) {
            let key = first.remove();
            self.take(&key);
        }
    }
}

/// `*` in the pattern stands for any text.
fn is_like(text: &str, pattern: &str) -> bool {
    let Some((head, tail)) = pattern.split_once('*') else { return text == pattern };
    let Some(rest) = text.strip_prefix(head) else { return false };
    (0..=rest.len()).filter_map(|at| rest.get(at..)).any(|rest| is_like(rest, tail))
}

fn after(life: Duration) -> Instant {
    Instant::now() + life
}
