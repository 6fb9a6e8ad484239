//! The calling routes: which of them a request is for.

use http::{Method, Request, Response};

use super::{Affinity, Destination, Outbound, capability, catalogue, lookup, stop};
use crate::{
    adapters::address,
    protocol::{Code, Problem, excerpt, headers, route::Route},
    transport::Body,
};

impl Outbound {
    /// Serves a request on the calling routes.
    pub async fn serve(&self, mut request: Request<Body>) -> Response<Body> {
        self.find_parent(&mut request);
        let home = self.name.namespace();
        match Route::of(&request, home).or_else(|| well_known(&mut request, home)) {
            Some(Ok(Route { agent, target, prefix })) => {
                let to = Destination { agent, target, route: prefix, affinity: Affinity::Any };
                self.call(to, request).await
            }
            Some(Err(problem)) => self.refuse(problem),
            None => Box::pin(self.serve_unnamed(request)).await,
        }
    }

    /// The routes that name no agent to call.
    async fn serve_unnamed(&self, request: Request<Body>) -> Response<Body> {
        let path = request.uri().path();
        if path.starts_with(capability::PREFIX) {
            return self.call_capability(request).await;
        }
        if lookup::is_route(path) {
            return self.look_up(request).await;
        }
        if let Some(context) = stop::context_in(&request) {
            let stopped = self.stop(context, request.extensions().get()).await;
            return stopped.unwrap_or_else(|problem| self.refuse(problem));
        }
        let named = path
            .strip_prefix(catalogue::PATH)
            .filter(|rest| rest.is_empty() || rest.starts_with('/'));
        let answer = match named {
            Some(named) if request.method() == Method::GET => self.catalogue(named, &request).await,
            _ => Err(no_route(&request)),
        };
        answer.unwrap_or_else(|problem| self.refuse(problem))
    }
}

/// The route of a request for a well-known page about an agent's URL.
fn well_known<B>(request: &mut Request<B>, home: &str) -> Option<Result<Route, Problem>> {
    let mut uri = request.uri().clone().into_parts();
    uri.path_and_query =
        Some(address::well_known_route(uri.path_and_query?.as_str())?.parse().ok()?);
    *request.uri_mut() = uri.try_into().ok()?;
    Route::of(request, home)
}

fn no_route<B>(request: &Request<B>) -> Problem {
    if headers::is_grpc(request.headers()) {
        let detail = "this gRPC call names no agent: add the metadata agent-reach-target: <id>[.<namespace>], \
                      or use the authority <id>[.<namespace>].reach";
        return Problem::refusal(Code::BadRequest, detail);
    }
    let detail = format!(
        "the sidecar has no route {} {}: call an agent as /agents/<id>[.<namespace>]/<path>",
        request.method(),
        excerpt(request.uri().path())
    );
    Problem::refusal(Code::NotFound, detail)
}
