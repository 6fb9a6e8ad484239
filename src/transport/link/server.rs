//! The answering end of a link.

use std::{
    future::poll_fn,
    io,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::Poll,
    time::Duration,
};

use bytes::Bytes;
use h2::{Ping, PingPong, server::SendResponse};
use http::{Method, Request, Response};
use http_body::Body as _;
use tokio::{
    io::{AsyncRead, AsyncWrite, copy, sink},
    time::{sleep, timeout},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    CONNECTION_WINDOW, ERROR_RESETS, GONE_AFTER, LARGEST_FRAME, STREAM_WINDOW, STREAMS, Window,
    pump,
};
use crate::{
    config::Limits,
    transport::{Body, batch::Batched, boxed, header_ceiling},
};

/// How often a caller is pinged, so that the calls of one that vanished do not stay open.
const PING_EVERY: Duration = Duration::from_secs(10);

/// Serves streams on `io` until it closes. After `retire` the caller is told to open no more, and
/// those that are open finish. A call whose caller leaves is dropped.
pub async fn serve<T, F>(
    io: T,
    limits: &Limits,
    retire: impl Future<Output = ()> + Send + 'static,
    handle: impl Fn(Request<Body>) -> F,
) -> io::Result<()>
where
    T: AsyncRead + AsyncWrite + Unpin,
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let (io, mut batch) = Batched::new(io);
    let mut handshake = pin!(
        h2::server::Builder::new()
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_send_buffer_size(STREAM_WINDOW as usize)
            .max_frame_size(LARGEST_FRAME)
            .max_header_list_size(header_ceiling(limits))
            .max_concurrent_streams(2 * STREAMS)
            // Callers that give up together reset many streams at once. That must not end the link.
            .max_concurrent_reset_streams(2 * STREAMS as usize)
            .max_pending_accept_reset_streams(2 * STREAMS as usize)
            .max_local_error_reset_streams(Some(ERROR_RESETS))
            .handshake::<_, Bytes>(io)
    );
    let handshake = poll_fn(|cx| {
        let result = handshake.as_mut().poll(cx);
        batch.send(cx)?;
        result.map_err(io::Error::other)
    });
    let mut connection = timeout(GONE_AFTER, handshake).await??;

    // The timers have a task of their own, so that a frame does not poll them too.
    let retiring = Arc::new(AtomicBool::new(false));
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let (pings, flag) = (connection.ping_pong(), retiring.clone());
    let mut keeper = AbortOnDropHandle::new(tokio::spawn(async move {
        let retire = async {
            retire.await;
            flag.store(true, Relaxed);
            waker.wake();
            std::future::pending().await
        };
        tokio::select! {
            () = until_gone(pings) => {}
            () = retire => {}
        }
    }));

    let mut window = Window(STREAM_WINDOW);
    let streams = poll_fn(|cx| {
        window.fit(|size| connection.set_initial_window_size(size));
        if retiring.swap(false, Relaxed) {
            connection.graceful_shutdown();
        }
        while let Poll::Ready(accepted) = connection.poll_accept(cx) {
            let Some((request, respond)) = accepted.transpose().map_err(io::Error::other)? else {
                return Poll::Ready(io::Result::Ok(()));
            };
            let (head, stream) = request.into_parts();
            let (bodiless, body) =
                (head.method == Method::HEAD, Body::from_link(stream, &head.headers));
            let call = boxed(|| handle(Request::from_parts(head, body)));
            tokio::spawn(answer(call, respond, bodiless));
        }
        batch.send(cx)?;
        Poll::Pending
    });
    tokio::select! {
        biased;
        result = streams => result?,
        _ = &mut keeper => return Err(io::ErrorKind::TimedOut.into()),
    }
    // A ping or window update that met a closed socket would reset it, and the reset would take
    // the end of the last answer with it. So the caller closes first.
    let _ = timeout(GONE_AFTER, Box::pin(copy(&mut batch, &mut sink()))).await;
    Ok(())
}

async fn answer(
    call: impl Future<Output = Response<Body>> + Unpin,
    mut respond: SendResponse<Bytes>,
    bodiless: bool,
) {
    let response = tokio::select! {
        biased;
        _ = poll_fn(|cx| respond.poll_reset(cx)) => return,
        response = call => response,
    };
    let (head, body) = response.into_parts();
    let bodiless = bodiless || body.is_end_stream();
    let result = match respond.send_response(Response::from_parts(head, ()), bodiless) {
        Ok(_) if bodiless => Ok(()),
        Ok(stream) => pump(body, stream).await,
        Err(error) => Err(error.into()),
    };
    if let Err(error) = result {
        tracing::debug!(%error, "an answer was cut short");
    }
}

async fn until_gone(pings: Option<PingPong>) {
    let Some(mut pings) = pings else { return std::future::pending().await };
    loop {
        sleep(PING_EVERY).await;
        if timeout(GONE_AFTER, pings.ping(Ping::opaque())).await.is_err() {
            return;
        }
    }
}
