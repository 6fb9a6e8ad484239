//! Quotas, budgets and lifetimes.

use super::*;

on_both! {
    past_a_quota_only_new_keys_and_sessions_are_refused,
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
    assert!(!store.callback_permit(&agent("bank"), "m", "/done").open().await.unwrap());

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
