//! One HTTP/1 connection to the agent.

use http::{Request, Response};
use hyper::{
    body::{Body, Incoming},
    client::conn::{
        TrySendError,
        http1::{self, SendRequest},
    },
};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};

use super::{
    MOST_HEADERS,
    backpressure::{Backpressure, Paced, Watched},
    header_ceiling,
};
use crate::config::Limits;

/// `B` is the requests' body.
pub struct Connection<B> {
    pub sender: SendRequest<Paced<B>>,
    backpressure: Backpressure,
}

impl<B> Connection<B>
where
    B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>>,
    B: Send + Unpin + 'static,
{
    /// A task of its own drives `io`.
    pub async fn over<I>(io: I, limits: &Limits) -> hyper::Result<Self>
    where
        I: AsyncRead + AsyncWrite + Unpin + Send + 'static,
    {
        let backpressure = Backpressure::default();
        let (sender, connection) = http1::Builder::new()
            .title_case_headers(true)
            .max_headers(MOST_HEADERS)
            // An unread answer pins up to three such buffers, and hyper's default is 400 KiB.
            .max_buf_size(header_ceiling(limits) as usize)
            .handshake(TokioIo::new(Watched(io, backpressure.clone())))
            .await?;
        tokio::spawn(connection.with_upgrades());
        Ok(Self { sender, backpressure })
    }

    /// The error gives the request back if none of it was written.
    pub fn send(
        &mut self,
        request: Request<B>,
    ) -> impl Future<Output = Result<Response<Incoming>, TrySendError<Request<Paced<B>>>>> {
        self.sender
            .try_send_request(request.map(|body| Paced(body, Some(self.backpressure.clone()))))
    }
}

#[cfg(test)]
mod tests {
    use std::{
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
        time::Duration,
    };

    use tokio::{
        io::{AsyncReadExt, duplex},
        time::sleep,
    };

    use super::*;
    use crate::transport::backpressure::tests::{PIECE, PIECES, counted_pieces};

    #[tokio::test(start_paused = true)]
    async fn an_upload_is_read_no_further_than_its_agent_reads_and_then_arrives_whole() {
        static TAKEN: AtomicUsize = AtomicUsize::new(0);
        let (ours, mut agent) = duplex(PIECE);
        let mut connection = Connection::over(ours, &Limits::default()).await.unwrap();
        let request = Request::post("/").body(counted_pieces(&TAKEN)).unwrap();
        tokio::spawn(async move { drop(connection.send(request).await) });

        sleep(Duration::from_secs(1)).await;
        assert_eq!(TAKEN.load(Relaxed), 1);

        let mut read = Vec::new();
        while !read.ends_with(b"\r\n0\r\n\r\n") {
            assert_ne!(agent.read_buf(&mut read).await.unwrap(), 0);
        }
        assert_eq!(read.iter().filter(|byte| **byte == b'~').count(), PIECE * PIECES);
    }
}
