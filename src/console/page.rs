//! The page's files, which are part of the binary.

use bytes::Bytes;
use http::{HeaderValue, Response, header};

use crate::transport::Body;

/// The page runs only its own files and talks only to its own server. With trusted types required
/// and none allowed, the browser refuses to parse any text as markup.
pub const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal)*) => { &[$(($name, include_str!(concat!("page/", $name)))),*] };
}

const FILES: &[(&str, &str)] = files! {
    "index.html" "console.css" "icon.svg" "app.js" "dom.js" "format.js" "graph.js" "layout.js"
    "model.js" "panel.js" "request.js" "sessions.js" "tables.js"
};

pub fn file(path: &str) -> Option<Response<Body>> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, text) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    let mut response = Response::new(Bytes::from_static(text.as_bytes()).into());
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    Some(response)
}
