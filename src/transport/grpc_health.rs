//! Probing an agent that speaks gRPC and no HTTP/1, with gRPC's standard health check.

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};

use super::{Body, SendError};
use crate::protocol::headers;

const CHECK: &str = "/grpc.health.v1.Health/Check";

/// An empty message, which asks about the server as a whole.
const QUESTION: &[u8] = &[0; 5];

/// A message whose first field, the status, is `SERVING`.
const SERVING: &[u8] = &[0, 0, 0, 0, 2, 8, 1];

/// Far more than a status takes.
const LARGEST_ANSWER: usize = 1024;

pub(super) fn question() -> Result<Request<Body>, SendError> {
    Request::post(CHECK)
        .header(header::CONTENT_TYPE, "application/grpc")
        .header(header::TE, "trailers")
        .body(Bytes::from_static(QUESTION).into())
        .map_err(|error| SendError::NotSent(error.into()))
}

/// What a GET of any page amounts to: 404 while the server is well, since it has no pages, and 503
/// while it says that it is not. A server without the health service is well if it answers at all.
pub(super) async fn as_page(answer: Response<Body>) -> Result<Response<Bytes>, SendError> {
    let (head, body) = answer.into_parts();
    if !headers::is_grpc(&head.headers) {
        return Err(SendError::Lost("the answer is not gRPC".into()));
    }
    let answer = Limited::new(body, LARGEST_ANSWER).collect().await.map_err(SendError::Lost)?;
    let answer = answer.to_bytes();
    let mut page = Response::new(Bytes::new());
    *page.status_mut() = if answer.is_empty() || answer == SERVING {
        StatusCode::NOT_FOUND
    } else {
        StatusCode::SERVICE_UNAVAILABLE
    };
    Ok(page)
}
