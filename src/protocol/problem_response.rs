//! A problem as an HTTP response, and back.

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};

use super::{Code, Problem, headers};

impl Problem {
    /// The problem behind an answer that has no body, as to a HEAD request.
    pub fn from_head(status: StatusCode, fields: &http::HeaderMap) -> Option<Self> {
        let code = *Code::ALL
            .iter()
            .find(|code| Some(code.as_str()) == headers::text(fields, &headers::ERROR))?;
        let delivered =
            serde_json::from_value(headers::text(fields, &headers::DELIVERED)?.into()).ok()?;
        let retry_after =
            headers::text(fields, &header::RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
        let problem = Self::new(code, "the peer's answer had no body to give the cause");
        Some(Self { retry_after, ..problem.with_status(status).with_delivered(delivered) })
    }

    /// The `application/problem+json` answer. The problem also rides in the response's extensions,
    /// so that later steps can tell it from an agent's answer without parsing.
    pub fn into_response<B: From<Bytes>>(self) -> Response<B> {
        let mut json = serde_json::json!(self);
        json["title"] = self.status().canonical_reason().into();
        let mut response = Response::new(Bytes::from(format!("{json}\n")).into());
        *response.status_mut() = self.status();
        let fields = response.headers_mut();
        fields.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
        fields.insert(headers::ERROR, HeaderValue::from_static(self.code.as_str()));
        fields.extend(
            json["delivered"]
                .as_str()
                .and_then(|text| Some((headers::DELIVERED, text.parse().ok()?))),
        );
        if let Some(seconds) = self.retry_after {
            fields.insert(header::RETRY_AFTER, seconds.into());
        }
        response.extensions_mut().insert(self);
        response
    }
}
