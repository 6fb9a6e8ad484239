//! One suite for both backends. The Redis half needs `redis-server`, and runs as the confined user
//! that the issuer would make, so it also proves that user's list of commands.

use std::{
    process::{Child, Command, Stdio},
    time::Duration,
};

use bytes::Bytes;
use http::StatusCode;
use proptest::{collection::vec, prelude::*};

use super::{
    batch::{Op, Test},
    *,
};
use crate::protocol::{ContextId, SessionId};

const MINUTE: Duration = Duration::from_secs(60);

macro_rules! on_both {
    ($($name:ident,)*) => {
        mod in_memory {
            $(#[tokio::test]
            async fn $name() {
                super::$name(super::Store::shared_memory(&super::agent("shop"))).await;
            })*
        }

        mod on_redis {
            $(#[tokio::test]
            async fn $name() {
                let server = super::Server::start().await;
                super::$name(server.store("shop").await).await;
            })*
        }
    };
}

on_both! {
    of_many_racing_duplicates_one_runs_and_the_rest_get_its_answer,
    an_id_belongs_to_one_request_of_one_caller,
    only_a_refusal_or_non_delivery_frees_a_key,
    a_record_is_never_taken_over_but_may_be_finished_late,
    an_unreadable_record_is_not_run_again,
    execute_once_holds_per_caller_context_and_capability,
    a_context_is_locked_until_its_call_ends,
    a_session_counts_past_what_it_keeps,
    a_resend_is_the_same_turn_and_a_hang_up_is_final,
    a_callback_is_sent_by_one_replica_at_a_time,
    a_grant_is_for_one_callee_one_path_and_one_acceptance,
    a_duplicate_that_left_to_poll_hears_that_the_call_was_not_delivered,
    affinity_entries_expire,
    past_a_quota_only_new_keys_and_sessions_are_refused,
    an_unknown_outcome_is_listed_until_it_is_settled,
    a_cancelled_call_stops_and_never_runs_again,
}

struct Server {
    process: Child,
    settings: StoreSettings,
    _folder: tempfile::TempDir,
}

impl Server {
    async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let socket = folder.path().join("redis.sock");
        let process = Command::new("redis-server")
            .args(["--port", "0", "--save", "", "--unixsocket"])
            .arg(&socket)
            .current_dir(folder.path())
            .stdout(Stdio::null())
            .spawn()
            .expect("redis-server is installed");
        let redis = Some(format!("unix://{}", socket.display()));
        let settings = StoreSettings { redis, timeout: MINUTE, ..StoreSettings::default() };
        let server = Self { process, settings, _folder: folder };
        until(async || tokio::net::UnixStream::connect(&socket).await.is_ok()).await;
        server
    }

    async fn store(&self, id: &str) -> Store {
        let password = "open sesame".to_owned();
        let passwords = std::slice::from_ref(&password);
        grant(&self.settings, None, Rights::Agent(&agent(id)), id, passwords).await.unwrap();
        let login = RedisLogin { user: id.into(), password, ..RedisLogin::default() };
        Store::start(&self.settings, &agent(id), Some(watch::channel(login).1)).unwrap()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

async fn until(holds: impl AsyncFn() -> bool) {
    let wait = async {
        while !holds().await {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(MINUTE, wait).await.expect("the condition came true");
}

fn agent(id: &str) -> AgentName {
    AgentName::new("demo", id).unwrap()
}

fn key(scope: &str, id: &str, meaning: &str) -> Option<RecordKey> {
    Some(RecordKey {
        name: RecordKey::name_of(scope, id),
        meaning: meaning.into(),
        fingerprint: meaning.into(),
        holder: None,
        target: "/".into(),
        within: 24 * 60 * MINUTE,
        keep_answer: 60 * MINUTE,
        details: Some(Details { scope: scope.into(), message_id: id.into(), ..Details::default() }),
    })
}

fn call(id: &str) -> Entry {
    Entry {
        scope: "demo/buyer".into(),
        context: "7c9e6679-7425-40de-944b-e07fc1f90ae7".parse().unwrap(),
        timeout: MINUTE,
        key: key("demo/buyer", id, "order"),
        once: None,
        exclusive: false,
        session: None,
        callback: None,
        role: Role::Main,
    }
}

fn session() -> SessionId {
    "chat".parse().unwrap()
}

fn turn(id: &str) -> Entry {
    let call = call(id);
    let turn = Turn::begin(&id.parse().unwrap(), call.context, "shop-0", MINUTE);
    Entry { key: None, session: Some((session(), turn)), ..call }
}

fn answer(status: u16) -> Answer {
    let status = StatusCode::from_u16(status).unwrap();
    Answer { status, body: Bytes::from_static(b"\xff\n\0"), ..Answer::default() }
}

fn answered(status: u16) -> Outcome {
    Outcome::Answered { status, answer: Some(answer(status)) }
}

async fn reservation(store: &Store, entry: &Entry) -> Reservation {
    match store.admit(entry).await.unwrap() {
        Admission::Granted(reservation) => *reservation,
        _ => panic!("{entry:?} was refused"),
    }
}

/// `None` if the call is admitted.
async fn duplicate(store: &Store, entry: &Entry) -> Option<CallState> {
    match store.admit(entry).await.unwrap() {
        Admission::Duplicate(state) => Some(state),
        Admission::Granted(_) => None,
        _ => panic!("{entry:?} was refused"),
    }
}

async fn of_many_racing_duplicates_one_runs_and_the_rest_get_its_answer(store: Store) {
    let entry = call("m");
    let all = futures_util::future::join_all((0..300).map(|_| store.admit(&entry))).await;
    let mut winners = Vec::new();
    for admission in all {
        match admission.unwrap() {
            Admission::Granted(reservation) => winners.push(reservation),
            other => assert!(matches!(other, Admission::Duplicate(CallState::Running))),
        }
    }
    assert_eq!(winners.len(), 1);
    winners.remove(0).finish(&answered(201), None).await;
    assert_eq!(duplicate(&store, &entry).await, Some(CallState::Answered(answer(201).into())));
}

async fn an_id_belongs_to_one_request_of_one_caller(store: Store) {
    reservation(&store, &call("m")).await.finish(&answered(200), None).await;
    let changed = Entry { key: key("demo/buyer", "m", "refund"), ..call("m") };
    assert!(matches!(store.admit(&changed).await, Ok(Admission::Reused)));
    assert_eq!(store.call_state("demo/other", &"m".parse().unwrap()).await.unwrap(), None);
    reservation(&store, &Entry { key: key("demo/other", "m", "refund"), ..changed }).await;
}

async fn only_a_refusal_or_non_delivery_frees_a_key(store: Store) {
    let cases = [
        (answered(422), None),
        (Outcome::NotDelivered(None), None),
        (answered(503), Some(CallState::Answered(answer(503).into()))),
        (Outcome::Answered { status: 200, answer: None }, Some(CallState::Executed(200))),
        (Outcome::Unknown, Some(CallState::Unknown)),
    ];
    for (number, (outcome, expected)) in cases.into_iter().enumerate() {
        let entry = call(&number.to_string());
        reservation(&store, &entry).await.finish(&outcome, None).await;
        assert_eq!(duplicate(&store, &entry).await, expected, "after {outcome:?}");
    }
}

async fn a_record_is_never_taken_over_but_may_be_finished_late(store: Store) {
    let entry = Entry { timeout: Duration::ZERO, ..call("m") };
    let slow = reservation(&store, &entry).await;
    until(async || duplicate(&store, &entry).await.unwrap() == CallState::Unknown).await;
    slow.finish(&answered(200), None).await;
    assert_eq!(duplicate(&store, &entry).await, Some(CallState::Answered(answer(200).into())));
}

async fn an_unreadable_record_is_not_run_again(store: Store) {
    let fields = r#""owner":"o","fingerprint":"order","state":"answered","status":204,"more":1"#;
    for (stored, expected) in [
        (format!(r#"{{"format":1,{fields}}}"#), CallState::Executed(204)),
        (format!(r#"{{"format":2,{fields}}}"#), CallState::Unknown),
        ("damaged".to_owned(), CallState::Unknown),
    ] {
        let mut batch = Batch::default();
        batch
            .add(store.key("claim", &digest(&["demo/buyer", "m"])), Op::set(stored.into(), MINUTE));
        store.run(batch).await.unwrap();
        assert_eq!(duplicate(&store, &call("m")).await, Some(expected));
    }
}

async fn execute_once_holds_per_caller_context_and_capability(store: Store) {
    let pay = |id| Entry { once: Some("pay".into()), ..call(id) };
    reservation(&store, &pay("refused")).await.finish(&answered(400), None).await;
    reservation(&store, &pay("first")).await.finish(&answered(200), None).await;
    assert!(matches!(store.admit(&pay("second")).await, Ok(Admission::ExecutedInContext)));
    assert!(matches!(duplicate(&store, &pay("first")).await, Some(CallState::Answered(_))));
    reservation(&store, &Entry { context: ContextId::generate(), ..pay("second") }).await;
    reservation(&store, &Entry { scope: "demo/other".into(), ..pay("third") }).await;
    reservation(&store, &Entry { once: Some("ship".into()), ..pay("fourth") }).await;
}

async fn a_context_is_locked_until_its_call_ends(store: Store) {
    let edit = |id| Entry { exclusive: true, ..call(id) };
    let mut stream = reservation(&store, &edit("first")).await;
    let outcome = Outcome::Answered { status: 200, answer: None };
    stream.settle(&outcome).await;
    assert_eq!(duplicate(&store, &edit("first")).await, Some(CallState::Executed(200)));
    assert!(matches!(store.admit(&edit("second")).await, Ok(Admission::ContextLocked)));
    stream.finish(&outcome, None).await;
    reservation(&store, &edit("second")).await;
}

async fn a_session_counts_past_what_it_keeps(store: Store) {
    for number in 1..=60 {
        let reservation = reservation(&store, &turn(&format!("m{number}"))).await;
        assert_eq!(reservation.turn(), Some(number));
        match number {
            59 => reservation.finish(&Outcome::Unknown, None).await,
            60 => {}
            _ => reservation.finish(&answered(200), Some(Transcript::default())).await,
        }
    }
    let snapshot = store.snapshot("demo/buyer", &session()).await.unwrap().unwrap();
    assert_eq!((snapshot.turn_count, snapshot.last_message_id.as_str()), (60, "m60"));
    let recent: Vec<_> = snapshot.recent_context.iter().map(|t| (t.turn, t.state)).collect();
    use TurnState::{Answered, Interrupted, Running};
    let expected =
        [(56, Answered), (57, Answered), (58, Answered), (59, Interrupted), (60, Running)];
    assert_eq!(recent, expected);
    assert_eq!(store.snapshot("demo/other", &session()).await.unwrap(), None);
}

async fn a_resend_is_the_same_turn_and_a_hang_up_is_final(store: Store) {
    reservation(&store, &turn("m")).await.finish(&Outcome::NotDelivered(None), None).await;
    let resent = reservation(&store, &turn("m")).await;
    assert_eq!(resent.turn(), Some(1));
    assert!(store.hang_up("demo/buyer", &session()).await.unwrap());
    resent.finish(&answered(200), None).await;
    assert!(!store.hang_up("demo/buyer", &session()).await.unwrap());
}

async fn a_callback_is_sent_by_one_replica_at_a_time(store: Store) {
    let callback = Callback {
        caller: agent("buyer"),
        instance: None,
        target: "/done".into(),
        message_id: "m".into(),
        context_id: ContextId::generate().to_string(),
        traceparent: None,
    };
    let reservation =
        reservation(&store, &Entry { callback: Some(callback.clone()), ..call("m") }).await;
    assert_eq!(store.due_callbacks(9).await.unwrap(), (true, vec![]));
    reservation.finish(&answered(404), None).await;
    let owed = async |caller| {
        let ([(tally, _), _], mut batch) =
            (store.room_for_callback(&agent(caller)), Batch::default());
        let count = batch.add(tally, Op::Tallied);
        store.run(batch).await.unwrap().number(count)
    };
    for (attempt, retry_in) in [(1, Some(Duration::ZERO)), (2, None)] {
        let name = store.due_callbacks(9).await.unwrap().1.remove(0);
        let due = store.take_callback(name.clone(), MINUTE).await.unwrap().unwrap();
        assert_eq!((&due.callback, due.attempt), (&callback, attempt));
        assert_eq!(due.state, Some(CallState::Answered(answer(404).into())));
        assert!(store.take_callback(name, MINUTE).await.unwrap().is_none());
        assert_eq!([owed("buyer").await, owed("other").await], [Some(1), Some(0)]);
        store.return_callback(&due, retry_in).await;
    }
    assert_eq!(owed("buyer").await, Some(0));
    assert_eq!(store.due_callbacks(9).await.unwrap(), (false, vec![]));
}

async fn a_grant_is_for_one_callee_one_path_and_one_acceptance(store: Store) {
    let named = || store.callback_grant(&agent("bank"), "m", "/done");
    let (mut grant, context) = (named(), ContextId::generate());
    assert!(grant.open().await.unwrap());
    for (callee, id, path) in [("thief", "m", "/done"), ("bank", "n", "/done"), ("bank", "m", "/")]
    {
        let mut other = store.callback_grant(&agent(callee), id, path);
        assert_eq!(other.take(context, MINUTE).await.unwrap(), GrantState::Missing);
    }
    for accepted in [false, true] {
        let GrantState::Taken(taken) = grant.take(context, MINUTE).await.unwrap() else { panic!() };
        assert_eq!(grant.take(context, MINUTE).await.unwrap(), GrantState::Busy);
        grant.close(taken, accepted).await;
    }
    assert_eq!(grant.take(context, MINUTE).await.unwrap(), GrantState::Spent);

    let subjects = [(); 2].map(|()| ContextId::generate());
    for context in subjects {
        named().in_context(context).open().await.unwrap();
    }
    named().open().await.unwrap();
    for context in subjects.into_iter().chain([context]) {
        let mut grant = named();
        let GrantState::Taken(taken) = grant.take(context, MINUTE).await.unwrap() else { panic!() };
        grant.close(taken, true).await;
        assert_eq!(named().take(context, MINUTE).await.unwrap(), GrantState::Spent);
    }
}

async fn a_duplicate_that_left_to_poll_hears_that_the_call_was_not_delivered(store: Store) {
    for leaves in [true, false] {
        let (entry, owner) = (call("m"), reservation(&store, &call("m")).await);
        let state = store.follow(&entry.key.unwrap().name, leaves).await.unwrap();
        assert_eq!(state, Some(CallState::Running));
        owner.finish(&Outcome::NotDelivered(None), None).await;
        let state = store.call_state(&entry.scope, &"m".parse().unwrap()).await.unwrap();
        let status = state.map(|state| state.into_answer().unwrap().status.as_u16());
        assert_eq!(status, leaves.then_some(503));
    }
}

async fn an_unknown_outcome_is_listed_until_it_is_settled(store: Store) {
    let pay = |id| Entry { once: Some(format!("pay {id}")), ..call(id) };
    reservation(&store, &pay("answered")).await.finish(&answered(200), None).await;
    for (id, ran, expected) in [("a", true, Some(CallState::Executed(0))), ("b", false, None)] {
        reservation(&store, &pay(id)).await.finish(&Outcome::Unknown, None).await;
        let others = Selection { scope: Some("demo/other"), id: None };
        assert!(store.unsettled(others).await.unwrap().is_empty());
        let listed = store.unsettled(Selection::default()).await.unwrap();
        let [call] = &listed[..] else { panic!("{} are listed", listed.len()) };
        assert!(call.details.message_id == id && call.is_over() && !call.is_running);
        assert!(store.settle(call, ran).await.unwrap() && !store.settle(call, !ran).await.unwrap());
        assert_eq!(duplicate(&store, &pay(id)).await, expected);
    }
}

async fn a_cancelled_call_stops_and_never_runs_again(store: Store) {
    let owner = reservation(&store, &call("m")).await;
    let listed =
        async || store.unsettled(Selection { id: Some("m"), scope: None }).await.unwrap().remove(0);
    assert!(listed().await.is_running && store.cancel(&listed().await).await.unwrap());
    assert!(!listed().await.is_over());
    tokio::time::timeout(MINUTE, owner.keep_alive()).await.unwrap();
    owner.finish(&Outcome::NotDelivered(None), None).await;
    assert!(listed().await.is_over());
    assert_eq!(duplicate(&store, &call("m")).await, Some(CallState::Unknown));
}

#[tokio::test(start_paused = true)]
async fn a_call_runs_for_as_long_as_its_owner_renews_its_lease() {
    let (store, entry) =
        (Store::shared_memory(&agent("shop")), Entry { timeout: 15 * MINUTE, ..call("m") });
    let owner = reservation(&store, &entry).await;
    for _ in 0..2 {
        let _ = tokio::time::timeout(MINUTE, owner.keep_alive()).await;
        assert_eq!(duplicate(&store, &entry).await, Some(CallState::Running));
        tokio::time::advance(Duration::from_secs(16)).await;
        assert_eq!(duplicate(&store, &entry).await, Some(CallState::Unknown));
    }
    assert!(!store.unsettled(Selection::default()).await.unwrap()[0].is_over());
}

async fn affinity_entries_expire(store: Store) {
    store.set_affinity(&["a", "bc"], "kept", MINUTE).await.unwrap();
    store.set_affinity(&["ab", "c"], "brief", Duration::from_millis(30)).await.unwrap();
    until(async || store.affinity(&["ab", "c"]).await.unwrap().is_none()).await;
    assert_eq!(store.affinity(&["a", "bc"]).await.unwrap().as_deref(), Some("kept"));
}

#[tokio::test]
async fn an_agents_user_cannot_reach_another_agents_keys() {
    let server = Server::start().await;
    let other = server.store("shop").await.for_agent(&agent("shop-b"));
    assert!(other.affinity(&["a"]).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn full_memory_drops_answers_and_refuses_keyed_calls_but_forgets_none() {
    let settings =
        StoreSettings { memory_limit: bytesize::ByteSize::kib(64), ..Default::default() };
    let store = Store::start(&settings, &agent("shop"), None).unwrap();
    store.bind_affinity(&["provider"], "first", 24 * 60 * MINUTE).await.unwrap();
    let mut made = 0;
    while let Ok(Admission::Granted(reservation)) = store.admit(&call(&made.to_string())).await {
        reservation.finish(&answered(200), None).await;
        made += 1;
        assert!(made < 1000, "the store has no bound");
    }
    assert_eq!(duplicate(&store, &call("0")).await, Some(CallState::Executed(200)));
    for id in 0..made {
        assert!(duplicate(&store, &call(&id.to_string())).await.is_some());
    }
    assert_eq!(store.bind_affinity(&["provider"], "second", MINUTE).await.unwrap(), "first");
    tokio::time::advance(24 * 60 * MINUTE).await;
    reservation(&store, &call("0")).await;
}

#[tokio::test(start_paused = true)]
async fn answers_last_an_hour_sessions_half_of_one_and_locks_as_long_as_their_owner() {
    let store = Store::shared_memory(&agent("shop"));
    let entry = Entry { key: call("m").key, ..turn("m") };
    reservation(&store, &entry).await.finish(&answered(200), None).await;
    let edit = |id| Entry { exclusive: true, ..call(id) };
    let owner = reservation(&store, &edit("long")).await;
    let _ = tokio::time::timeout(31 * MINUTE, owner.keep_alive()).await;
    assert!(matches!(store.admit(&edit("next")).await, Ok(Admission::ContextLocked)));
    assert_eq!(store.snapshot("demo/buyer", &session()).await.unwrap(), None);
    assert!(matches!(duplicate(&store, &entry).await, Some(CallState::Answered(_))));
    tokio::time::advance(30 * MINUTE).await;
    assert_eq!(duplicate(&store, &entry).await, Some(CallState::Executed(200)));
    reservation(&store, &edit("next")).await;
}

async fn past_a_quota_only_new_keys_and_sessions_are_refused(store: Store) {
    let settings =
        StoreSettings { max_keys: Some(3), max_sessions: Some(1), ..store.0.settings.clone() };
    let store = Store::over(store.0.backend.clone(), &agent("shop"), Some(&settings));
    let over = async |entry: Entry| match store.admit(&entry).await.unwrap() {
        Admission::OverQuota(quota) => Some(quota),
        _ => None,
    };
    let mut brief = call("brief");
    brief.key.iter_mut().for_each(|key| key.within = Duration::from_millis(1));
    for (entry, status) in [(brief, 200), (call("freed"), 400), (call("a"), 200), (call("b"), 500)]
    {
        reservation(&store, &entry).await.finish(&answered(status), None).await;
    }
    until(async || store.usage().await.unwrap().count(Quota::Keys) == 2).await;
    reservation(&store, &call("c")).await.finish(&Outcome::Unknown, None).await;
    assert_eq!([over(call("d")).await, over(call("a")).await], [Some(Quota::Keys), None]);
    assert_eq!(store.usage().await.unwrap().near_quota(), Some(Quota::Keys));
    let resent_with_new_id = Entry { role: Role::Preliminary { yields: true }, ..call("e") };
    assert_eq!(over(resent_with_new_id).await, None);
    assert!(!store.callback_grant(&agent("bank"), "m", "/done").open().await.unwrap());

    let elsewhere = || {
        let session = turn("3").session.map(|(_, turn)| ("other".parse().unwrap(), turn));
        Entry { session, ..turn("3") }
    };
    assert_eq!([over(turn("1")).await, over(turn("2")).await], [None, None]);
    assert_eq!(over(elsewhere()).await, Some(Quota::Sessions));
    store.hang_up("demo/buyer", &session()).await.unwrap();
    assert_eq!(over(elsewhere()).await, None);
}

#[tokio::test]
async fn an_answer_too_large_for_the_budget_pushes_out_no_other() {
    let mut server = Server::start().await;
    server.settings.budget = bytesize::ByteSize::kib(40);
    let store = server.store("shop").await;
    let mut batch = Batch::default();
    for (name, size) in [("small", 100), ("large", 50_000)] {
        batch.add(store.key("answer", name), store.keep_answer(vec![0; size].into(), MINUTE));
    }
    let kept = ["small", "large"].map(|name| batch.add(store.key("answer", name), Op::Get));
    let replies = store.run(batch).await.unwrap();
    assert_eq!(kept.map(|slot| replies.value(slot).is_some()), [true, false]);
}

#[tokio::test]
async fn replay_records_keep_to_their_part_of_the_budget_and_the_oldest_turns_go() {
    let mut server = Server::start().await;
    server.settings.budget = bytesize::ByteSize::kib(40);
    let store = server.store("shop").await;
    for number in 0..40 {
        let reservation = reservation(&store, &turn(&number.to_string())).await;
        reservation.finish(&answered(200), Some(Transcript::default())).await;
    }
    let kept = serde_json::json!(store.replay("demo/buyer", &session()).await.unwrap());
    let kept = kept.as_array().unwrap();
    assert!((5..20).contains(&kept.len()) && kept[kept.len() - 1]["turn"] == 40);
    assert!((8000..=10_240).contains(&store.usage().await.unwrap().replay));
}

fn any_step() -> impl Strategy<Value = (String, Op)> {
    (0..16, 0..2, 0..3u8, 1..4usize).prop_map(|(kind, key, value, count)| {
        let (value, life, score) = (Bytes::from(vec![value]), 10 * MINUTE, count as u64);
        let guard = |test| Op::Guard { test, skip: count };
        let (family, op) = match kind {
            0 => ("value", guard(Test::Absent)),
            1 => ("set", guard(Test::Present)),
            2 => ("value", guard(Test::Equals(value))),
            3 => ("value", guard(Test::Differs(value))),
            4 => ("set", guard(Test::Fewer(count))),
            5 => ("value", Op::Get),
            6 => ("value", Op::set(value, life)),
            7 => ("value", Op::Delete),
            8 => ("count", Op::Count { life }),
            9 => ("count", Op::Get),
            10 => ("list", Op::Push { item: value, keep: count, life }),
            11 => ("list", Op::List),
            12 => ("set", Op::Rank { member: value, score, keep: 2, life }),
            13 => ("set", Op::Unrank { member: value }),
            14 => ("count", guard(Test::AtLeast(score))),
            _ => ("set", Op::Ranked { up_to: score, limit: 2 }),
        };
        (format!("{}{family}{key}", key_prefix(&agent("shop"))), op)
    })
}

#[test]
fn both_backends_reply_alike_to_any_batch() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let server = runtime.block_on(Server::start());
    let stores = [runtime.block_on(server.store("shop")), Store::shared_memory(&agent("shop"))];
    proptest!(crate::seeded(), |(mut steps in vec(any_step(), 1..20))| {
        // No guard may reach past the end.
        steps.extend(vec![(stores[0].key("end", ""), Op::Get); 3]);
        let run = |store: &Store| {
            runtime.block_on(store.run(Batch { steps: steps.clone(), durable: true })).unwrap()
        };
        prop_assert_eq!(run(&stores[0]), run(&stores[1]));
    });
}
