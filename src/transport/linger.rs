//! A connection that is closed gently. A request can be refused while its body is still arriving,
//! and closing then would reset the connection: the client would see a broken pipe, not the refusal.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use http::{HeaderValue, Request, Response, Version, header};
use http_body::Body;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf},
    net::TcpStream,
    runtime::Handle,
    time::timeout,
};

use super::Socket;

/// A client that is silent for this long is not in the middle of sending. nginx waits as long.
const SILENCE: Duration = Duration::from_secs(5);

/// An end to an upload that has none.
const LONGEST: Duration = Duration::from_secs(30);

/// A body up to this size comes with its head, or right behind it.
const PROMPT: u64 = 16 << 10;

/// Whether this HTTP/1 request may be answered before its body has been read.
pub fn is_upload(request: &Request<impl Body>) -> bool {
    request.version() == Version::HTTP_11
        && request.body().size_hint().upper().is_none_or(|length| length > PROMPT)
}

/// An unread body ends the connection. Untold, the client would send its next call there.
pub fn close_if_refused<B>(response: &mut Response<B>) {
    if response.status().as_u16() >= 400 {
        response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
}

/// When dropped, it discards what the client still sends, until the client closes too.
pub struct Lingering(Option<Socket>);

impl Lingering {
    pub fn new(socket: Socket) -> Self {
        Self(Some(socket))
    }

    fn socket(&mut self) -> io::Result<Pin<&mut Socket>> {
        self.0.as_mut().map(Pin::new).ok_or_else(|| io::ErrorKind::NotConnected.into())
    }
}

impl Drop for Lingering {
    fn drop(&mut self) {
        let is_open = |stream: &TcpStream| match stream.try_read(&mut [0]) {
            Ok(read) => read > 0,
            Err(error) => error.kind() == io::ErrorKind::WouldBlock,
        };
        let stream = self.0.take().map(|socket| socket.stream).filter(is_open);
        if let (Some(stream), Ok(runtime)) = (stream, Handle::try_current()) {
            runtime.spawn(async { timeout(LONGEST, discard(stream)).await });
        }
    }
}

async fn discard(mut stream: TcpStream) -> io::Result<()> {
    // It may be shut down already.
    let _ = stream.shutdown().await;
    loop {
        timeout(SILENCE, stream.readable()).await??;
        // On the stack and gone before the next wait, since thousands of uploads may linger at once.
        let read = stream.try_read(&mut [0; 64 << 10]);
        match read {
            Ok(0) => return Ok(()),
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => tokio::task::yield_now().await,
        }
    }
}

impl AsyncRead for Lingering {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.socket()?.poll_read(context, buffer)
    }
}

impl AsyncWrite for Lingering {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.socket()?.poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.socket()?.poll_write_vectored(context, slices)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket()?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket()?.poll_shutdown(context)
    }
}
