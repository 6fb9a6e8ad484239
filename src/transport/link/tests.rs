//! Links over an in-memory pipe, on paused time.

use std::{future::pending, time::Duration};

use bytes::Bytes;
use futures_util::{future::join_all, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, DuplexStream, copy_bidirectional, duplex, split},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{ERROR_RESETS, Link, STREAMS, serve};
use crate::{
    config::Limits,
    transport::{Body, BoxError, SendError},
};

const SILENCE: Duration = Duration::from_secs(600);

/// A link to a server that answers at once and speaks after ten minutes. After `cut`, no byte
/// crosses, and neither end is told.
async fn link(retire: CancellationToken, cut: CancellationToken) -> Link {
    let ((near, mut left), (mut right, far)) = (duplex(4096), duplex(4096));
    tokio::spawn(async move {
        if cut.run_until_cancelled(copy_bidirectional(&mut left, &mut right)).await.is_none() {
            pending::<()>().await;
        }
    });
    let answer = |_| async {
        let late = async {
            sleep(SILENCE).await;
            Ok::<_, BoxError>(Frame::data(Bytes::from("at last")))
        };
        Response::new(Body::wrap(StreamBody::new(stream::once(late))))
    };
    tokio::spawn(
        async move { serve(far, &Limits::default(), retire.cancelled_owned(), answer).await },
    );
    Link::open(near, &Limits::default(), true, pending()).await.unwrap()
}

async fn call(link: &Link) -> Result<Response<Body>, SendError> {
    link.send(Request::new(Body::empty())).await
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_is_silent_for_ten_minutes_is_delivered_even_on_a_retired_link() {
    let retire = CancellationToken::new();
    let link = link(retire.clone(), CancellationToken::new()).await;
    let response = call(&link).await.unwrap();
    sleep(SILENCE / 2).await;
    retire.cancel();
    sleep(Duration::from_secs(1)).await;
    assert!(matches!(call(&link).await, Err(SendError::NotSent(_))));
    assert_eq!(response.into_body().bytes(100).await.unwrap(), "at last");
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_vanishes_ends_its_streams_as_lost() {
    let cut = CancellationToken::new();
    let link = link(CancellationToken::new(), cut.clone()).await;
    let (open, began) = (call(&link).await.unwrap(), tokio::time::Instant::now());
    cut.cancel();
    sleep(Duration::from_millis(1)).await;
    assert!(matches!(call(&link).await, Err(SendError::Lost(_))));
    assert!(
        open.into_body().bytes(100).await.is_err() && began.elapsed() < Duration::from_secs(30)
    );
    assert!(matches!(call(&link).await, Err(SendError::NotSent(_))));
}

/// The two ends of a pipe that bytes take `delay` to cross.
fn slow_pipe(delay: Duration) -> (DuplexStream, DuplexStream) {
    const ROOM: usize = 1 << 20;
    let ((near, left), (right, far)) = (duplex(ROOM), duplex(ROOM));
    let (left, right) = (split(left), split(right));
    for (mut from, mut to) in [(left.0, right.1), (right.0, left.1)] {
        tokio::spawn(async move {
            let mut bytes = Vec::with_capacity(ROOM);
            while from.read_buf(&mut bytes).await? > 0 {
                sleep(delay).await;
                to.write_all(&bytes).await?;
                bytes.clear();
            }
            std::io::Result::Ok(())
        });
    }
    (near, far)
}

#[tokio::test(start_paused = true)]
async fn bursts_of_calls_that_are_given_up_while_their_answers_travel_leave_the_link_sound() {
    let delay = Duration::from_millis(100);
    let (near, far) = slow_pipe(delay);
    let answer = |_| async { Response::new(Body::from(Bytes::from("late"))) };
    tokio::spawn(async move { serve(far, &Limits::default(), pending(), answer).await });
    let link = Link::open(near, &Limits::default(), true, pending()).await.unwrap();
    for _ in 0..3 {
        let calls = join_all((0..STREAMS).map(|_| timeout(delay * 3 / 2, call(&link)))).await;
        assert!(calls.iter().all(Result::is_err));
        sleep(delay * 4).await;
    }
    assert_eq!(call(&link).await.unwrap().into_body().bytes(100).await.unwrap(), "late");
}

/// Makes calls that each end in a reset, and counts them until one ends with the link instead.
async fn resets_before_the_end(call: impl AsyncFn() -> h2::Error) -> usize {
    const BATCH: usize = 100;
    for done in (0..2 * ERROR_RESETS).step_by(BATCH) {
        let errors = timeout(SILENCE, join_all((0..BATCH).map(|_| call()))).await.unwrap();
        if !errors.iter().all(h2::Error::is_reset) {
            return done;
        }
    }
    panic!("the link never ended");
}

#[tokio::test(start_paused = true)]
async fn a_caller_that_keeps_sending_malformed_requests_loses_its_link() {
    let (near, far) = duplex(1 << 16);
    tokio::spawn(async move { serve(far, &Limits::default(), pending(), |_| pending()).await });
    let (sender, connection) = h2::client::handshake(near).await.unwrap();
    tokio::spawn(connection);
    let malformed = async || {
        let request = Request::post("https://peer/").header("content-length", 1).body(()).unwrap();
        match sender.clone().send_request(request, true) {
            Ok((answer, _)) => answer.await.unwrap_err(),
            Err(error) => error,
        }
    };
    assert_eq!(resets_before_the_end(malformed).await, ERROR_RESETS);
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_keeps_sending_malformed_answers_loses_its_link() {
    let (near, far) = duplex(1 << 16);
    tokio::spawn(async move {
        let mut connection = h2::server::handshake(far).await.unwrap();
        let mut open = Vec::new();
        while let Some(Ok((_, mut respond))) = connection.accept().await {
            let answer = Response::builder().header("content-length", "x").body(()).unwrap();
            open.push(respond.send_response(answer, false).unwrap());
        }
    });
    let link = Link::open(near, &Limits::default(), true, pending()).await.unwrap();
    let malformed = async || match call(&link).await {
        Err(SendError::Lost(error) | SendError::NotSent(error)) => *error.downcast().unwrap(),
        _ => panic!("a malformed answer was taken"),
    };
    assert_eq!(resets_before_the_end(malformed).await, ERROR_RESETS);
}

#[tokio::test(start_paused = true)]
async fn only_a_sidecar_is_offered_large_frames() {
    for (is_sidecar, size) in [(true, 128_u32 << 10), (false, 16 << 10)] {
        let (near, mut far) = duplex(4096);
        let _opening = tokio::spawn(async move {
            Link::open(near, &Limits::default(), is_sidecar, pending()).await
        });
        // The preface and the head of the SETTINGS frame, whose length is in its first three bytes.
        let mut head = [0; 24 + 9];
        far.read_exact(&mut head).await.unwrap();
        let mut settings = vec![0; head[26].into()];
        far.read_exact(&mut settings).await.unwrap();
        let max_frame_size = settings.chunks(6).find(|setting| setting[..2] == [0, 5]).unwrap();
        assert_eq!(max_frame_size[2..], size.to_be_bytes());
    }
}
