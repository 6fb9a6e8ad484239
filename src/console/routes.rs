//! The page and the JSON that it reads. Every route is a GET.

use std::{collections::HashMap, sync::Arc};

use http::{HeaderValue, Method, Request, Response, StatusCode, header};
use serde_json::json;

use super::{Console, history, mesh, page};
use crate::{
    protocol::{AgentName, Code, Problem},
    transport::{Body, json_response},
};

struct Query(HashMap<String, String>);

impl Console {
    pub(super) async fn answer(self: Arc<Self>, request: Request<Body>) -> Response<Body> {
        let request = request.map(drop);
        let mut response = self.route(&request).await.unwrap_or_else(Problem::into_response);
        let demand = match response.status() {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::METHOD_NOT_ALLOWED => Some((header::ALLOW, "GET, HEAD")),
            _ => None,
        };
        let always = [
            (header::CONTENT_SECURITY_POLICY, page::POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::REFERRER_POLICY, "no-referrer"),
            (header::CACHE_CONTROL, "no-store"),
        ];
        for (name, value) in always.into_iter().chain(demand) {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response
    }

    async fn route(&self, request: &Request<()>) -> Result<Response<Body>, Problem> {
        self.access.check_host(request)?;
        if !matches!(*request.method(), Method::GET | Method::HEAD) {
            let problem = Problem::refusal(Code::BadRequest, "the console only reads: use GET");
            return Err(problem.with_status(StatusCode::METHOD_NOT_ALLOWED));
        }
        // The files hold nothing about the mesh, and they are what asks for the token.
        if let Some(file) = page::file(request.uri().path()) {
            return Ok(file);
        }
        self.access.check_token(request)?;
        let query = request.uri().query().unwrap_or_default();
        let query = Query(form_urlencoded::parse(query.as_bytes()).into_owned().collect());
        Ok(match request.uri().path() {
            "/api/mesh" => {
                let window = query.window()?;
                json_response(&mesh::describe(&*self.read().await, window))
            }
            "/api/profile" => {
                let agent = name(query.required("agent")?)?;
                json_response(
                    &json!({"profile": mesh::profile(&self.read().await.records, &agent)}),
                )
            }
            "/api/sessions" => {
                let agent = query.optional("agent").map(name).transpose()?;
                json_response(
                    &json!({"sessions": self.sessions(agent, query.optional("id")).await?}),
                )
            }
            "/api/replay" => {
                let agent = name(query.required("agent")?)?;
                let id = query.required("id")?.parse()?;
                let turns = self.replay(&agent, query.required("scope")?, &id);
                json_response(&json!({"turns": turns.await?}))
            }
            "/api/request" => json_response(&self.request(query.required("id")?).await?),
            _ => {
                let detail = "the console serves /, /api/mesh, /api/profile, /api/request, /api/sessions and /api/replay";
                return Err(Problem::refusal(Code::NotFound, detail));
            }
        })
    }
}

impl Query {
    fn optional(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    fn required(&self, key: &str) -> Result<&str, Problem> {
        self.optional(key)
            .ok_or_else(|| Problem::refusal(Code::BadRequest, format!("add {key}= to the query")))
    }

    fn window(&self) -> Result<u64, Problem> {
        let longest = history::KEPT_SECONDS;
        let seconds = self.optional("window").map_or(Some(longest), |text| text.parse().ok());
        seconds.filter(|seconds| (10..=longest).contains(seconds)).ok_or_else(|| {
            Problem::refusal(
                Code::BadRequest,
                format!("window must be from 10 to {longest} seconds"),
            )
        })
    }
}

fn name(text: &str) -> Result<AgentName, Problem> {
    text.parse().map_err(|why: String| Problem::refusal(Code::BadRequest, why))
}
