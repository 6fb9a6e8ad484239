//! Who may look. The console shows every agent's sessions, so it is either on loopback or behind
//! a token.

use std::net::SocketAddr;

use anyhow::ensure;
use aws_lc_rs::{
    constant_time::verify_slices_are_equal,
    digest::{Digest, SHA256, digest},
};
use http::{Request, header};

use crate::protocol::{Code, Problem, excerpt, headers, route::host_of};

/// Nothing slows down guessing, so the token must be too long for it.
const SHORTEST_TOKEN: usize = 16;

pub enum Access {
    Loopback,
    /// The token's digest, so that comparing takes the same time whatever its length.
    Token(Digest),
}

impl Access {
    pub fn new(address: SocketAddr, token: Option<&str>) -> anyhow::Result<Self> {
        let Some(token) = token.map(str::trim) else {
            ensure!(
                address.ip().is_loopback(),
                "{address} is not loopback, and the console shows every agent's sessions: give --token-env or --token-file"
            );
            return Ok(Self::Loopback);
        };
        ensure!(
            token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic()),
            "the token must be {SHORTEST_TOKEN} or more ASCII characters with no space: make one with `openssl rand -hex 32`"
        );
        Ok(Self::Token(digest(&SHA256, token.as_bytes())))
    }

    /// A page from elsewhere could read a loopback port by a name of its own that resolves there.
    pub(super) fn check_host<B>(&self, request: &Request<B>) -> Result<(), Problem> {
        let host = host_of(request).unwrap_or("localhost");
        if matches!(self, Self::Token(_)) || headers::is_loopback_host(host) {
            return Ok(());
        }
        let detail = format!(
            "without a token the console serves only loopback hosts, not {}: use localhost, or give it a token",
            excerpt(host)
        );
        Err(Problem::refusal(Code::Forbidden, detail))
    }

    pub(super) fn check_token<B>(&self, request: &Request<B>) -> Result<(), Problem> {
        let Self::Token(expected) = self else { return Ok(()) };
        let given = headers::text(request.headers(), &header::AUTHORIZATION)
            .and_then(|value| value.split_once(' '))
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .map_or("", |(_, token)| token.trim());
        verify_slices_are_equal(digest(&SHA256, given.as_bytes()).as_ref(), expected.as_ref())
            .map_err(|_| {
                Problem::refusal(
                    Code::TokenInvalid,
                    "send the console's token as Authorization: Bearer",
                )
            })
    }
}
