//! Learns from the API server whose token a request carries. Nothing else decides who is asking.

use http::{HeaderMap, header};
use k8s_openapi::api::authentication::v1::{TokenReview, TokenReviewSpec, TokenReviewStatus};
use kube::api::{Api, PostParams};

use crate::protocol::{AgentName, Code, Problem, excerpt};

/// A token for any other audience is refused, so one that a pod gave to some other service cannot
/// be turned into its identity.
pub const AUDIENCE: &str = "agent-reach";

/// ServiceAccount tokens are near 1 KiB.
const LONGEST: usize = 16 * 1024;

pub fn bearer(headers: &HeaderMap) -> Result<&str, Problem> {
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    match value.and_then(|value| value.split_once(' ')) {
        Some((scheme, token))
            if scheme.eq_ignore_ascii_case("bearer") && (1..=LONGEST).contains(&token.len()) =>
        {
            Ok(token)
        }
        _ => Err(refusal("the request has no bearer token")),
    }
}

pub async fn review(client: &kube::Client, token: &str) -> Result<AgentName, Problem> {
    let spec = TokenReviewSpec {
        audiences: Some(vec![AUDIENCE.to_owned()]),
        token: Some(token.to_owned()),
    };
    let review = TokenReview { spec, ..TokenReview::default() };
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await;
    let answer = answer.map_err(|error| {
        Problem::refusal(
            Code::Unavailable,
            format!("the API server did not review the token: {error}"),
        )
    })?;
    agent(answer.status.unwrap_or_default())
}

fn agent(status: TokenReviewStatus) -> Result<AgentName, Problem> {
    if status.authenticated != Some(true) {
        return Err(refusal("the API server does not accept the token"));
    }
    // An authenticator that knows nothing of audiences accepts the token and names none.
    if !status.audiences.iter().flatten().any(|audience| audience == AUDIENCE) {
        return Err(refusal("the token is for another audience"));
    }
    let user = status.user.and_then(|user| user.username).unwrap_or_default();
    let account = user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
    let (namespace, id) =
        account.ok_or_else(|| refusal(&format!("{} is no ServiceAccount", excerpt(&user))))?;
    AgentName::new(namespace, id).map_err(|fault| {
        Problem::refusal(
            Code::Forbidden,
            format!("the ServiceAccount cannot name an agent: {fault}"),
        )
    })
}

fn refusal(fault: &str) -> Problem {
    let remedy = "send a projected ServiceAccount token with the audience";
    Problem::refusal(Code::TokenInvalid, format!("{fault}: {remedy} {AUDIENCE}"))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_a_service_accounts_token_for_our_audience_names_an_agent() {
        let verdict = |authenticated: bool, audiences: &[&str], user: &str| {
            let status = json!({"authenticated": authenticated, "audiences": audiences, "user": {"username": user}});
            agent(serde_json::from_value(status).unwrap()).map(String::from).map_err(|p| p.status)
        };
        let planner = "system:serviceaccount:demo:planner";
        assert_eq!(verdict(true, &[AUDIENCE], planner).unwrap(), "demo/planner");
        assert_eq!(verdict(false, &[AUDIENCE], planner), Err(401));
        assert_eq!(verdict(true, &[], planner), Err(401));
        assert_eq!(verdict(true, &["vault"], planner), Err(401));
        assert_eq!(verdict(true, &[AUDIENCE], "system:node:demo:planner"), Err(401));
        assert_eq!(verdict(true, &[AUDIENCE], "system:serviceaccount:demo:a.b"), Err(403));
    }
}
