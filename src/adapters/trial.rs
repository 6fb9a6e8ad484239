//! Runs one classifier on one request, for tests and fuzz targets.

use bytes::Bytes;
use http::uri::PathAndQuery;

use super::operation::{Classifier, Operation, Request};
use crate::protocol::{Problem, Profile, RoutePath};

/// `text` is a method and a target, any `name: value` lines, a blank line and a body.
pub fn request(text: &str) -> Option<http::Request<Bytes>> {
    let (head, body) = text.split_once("\n\n").unwrap_or((text, ""));
    let mut lines = head.lines();
    let (method, target) = lines.next()?.split_once(' ')?;
    let mut request = http::Request::builder().method(method).uri(target);
    for (name, value) in lines.filter_map(|line| line.split_once(": ")) {
        request = request.header(name, value);
    }
    request.body(body.to_owned().into()).ok()
}

/// `capabilities` is that list of a profile, as JSON.
pub fn classify(
    classifier: &dyn Classifier,
    capabilities: &str,
    request: &http::Request<Bytes>,
) -> Result<Operation, Problem> {
    let capabilities = serde_json::from_str(capabilities).expect("the list is valid");
    let profile = &Profile { capabilities, ..Profile::default() };
    let target = &request.uri().path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
    let (path, mut operation) = (&RoutePath::parse(target.path())?, Operation::default());
    let (method, fields, body) = (request.method(), request.headers(), Some(request.body()));
    let request = Request { method, target, path, fields, body, profile };
    operation.route(profile, path, target.path());
    if classifier.recognises(request, &operation) {
        classifier.classify(request, &mut operation)?;
    }
    Ok(operation)
}
