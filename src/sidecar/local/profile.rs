//! `/v1/profile`: the agent reads its own profile, or adds to it while it runs.

use std::sync::Arc;

use http::{Method, Request, Response};
use serde_json::json;

use crate::{
    config::{self, Limits},
    policy::overlay,
    protocol::{AgentName, Code, Problem, Profile},
    sidecar::{Sidecar, profile::ProfileSources},
    transport::{Body, json_response},
};

pub async fn serve(sidecar: &Sidecar, request: Request<Body>) -> Result<Response<Body>, Problem> {
    let profiles =
        sidecar.serving.as_ref().map(|serving| serving.profiles.clone()).ok_or_else(|| {
            bad("this sidecar serves no agent, so it has no profile: set agent.port".to_owned())
        })?;
    let mut warnings = Vec::new();
    if request.method() == Method::PUT {
        let (name, limits) = (sidecar.outbound.name.clone(), sidecar.settings.limits);
        let body = request.into_body().bytes(limits.profile.as_u64() as usize).await;
        let body = body.map_err(|_| too_large(&limits))?;
        let profiles = Arc::clone(&profiles);
        // Compiling schemas takes long enough to delay other calls.
        let put = tokio::task::spawn_blocking(move || put(&profiles, &body, &name, &limits)).await;
        warnings =
            put.map_err(|error| bad(format!("the profile could not be read: {error}")))??;
    }
    let profile = profiles.subscribe().borrow().as_ref().map(|active| active.profile.clone());
    Ok(json_response(&json!({"profile": profile, "warnings": warnings})))
}

/// Replaces the last overlay, or changes nothing.
fn put(
    profiles: &ProfileSources,
    body: &[u8],
    name: &AgentName,
    limits: &Limits,
) -> Result<Vec<String>, Problem> {
    let (text, ..) = encoding_rs::UTF_8.decode(body);
    let parsed = config::parse_profile("profile", text.into_owned(), None, limits);
    let (overlay, warnings) = parsed.map_err(|error| bad(format!("{error:#}")))?;
    profiles.update(|sources| {
        let (agent_id, namespace) = (Some(name.id().to_owned()), Some(name.namespace().to_owned()));
        let file = Profile { agent_id, namespace, ..sources.file.clone() };
        overlay::check(&file, &overlay)?;
        if json!(overlay::merge(&file, &overlay)).to_string().len() as u64 > limits.profile.as_u64()
        {
            return Err(too_large(limits));
        }
        sources.overlay = overlay;
        Ok(())
    })?;
    tracing::info!("the agent changed its profile");
    Ok(warnings)
}

fn too_large(limits: &Limits) -> Problem {
    let detail =
        format!("the profile is over {}: shorten it, or raise limits.profile", limits.profile);
    Problem::refusal(Code::TooLarge, detail)
}

fn bad(detail: String) -> Problem {
    Problem::refusal(Code::BadRequest, detail)
}
