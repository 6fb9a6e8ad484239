//! The queue of callbacks, and the permits that let them in.

use super::*;

on_both! {
    a_callback_is_sent_by_one_replica_at_a_time,
    a_permit_is_for_one_callee_one_path_and_one_acceptance,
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

async fn a_permit_is_for_one_callee_one_path_and_one_acceptance(store: Store) {
    let named = || store.callback_permit(&agent("bank"), "m", "/done");
    let (mut permit, context) = (named(), ContextId::generate());
    assert!(permit.open().await.unwrap());
    for (callee, id, path) in [("thief", "m", "/done"), ("bank", "n", "/done"), ("bank", "m", "/")]
    {
        let mut other = store.callback_permit(&agent(callee), id, path);
        assert_eq!(other.take(context, MINUTE).await.unwrap(), PermitState::Missing);
    }
    for accepted in [false, true] {
        let PermitState::Taken(taken) = permit.take(context, MINUTE).await.unwrap() else {
            panic!()
        };
        assert_eq!(permit.take(context, MINUTE).await.unwrap(), PermitState::Busy);
        permit.close(taken, accepted).await;
    }
    assert_eq!(permit.take(context, MINUTE).await.unwrap(), PermitState::Spent);

    let subjects = [(); 2].map(|()| ContextId::generate());
    for context in subjects {
        named().in_context(context).open().await.unwrap();
    }
    named().open().await.unwrap();
    for context in subjects.into_iter().chain([context]) {
        let mut permit = named();
        let PermitState::Taken(taken) = permit.take(context, MINUTE).await.unwrap() else {
            panic!()
        };
        permit.close(taken, true).await;
        assert_eq!(named().take(context, MINUTE).await.unwrap(), PermitState::Spent);
    }
}
