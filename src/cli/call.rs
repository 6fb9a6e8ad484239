//! `reach call`.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal, Write},
    time::{Duration, Instant},
};

use http::{HeaderMap, HeaderName, Method, StatusCode, header};
use serde_json::json;

use super::{
    flags::{self, BodyFlags, KeyFlags, SidecarFlags, TargetFlags, checked},
    output,
};
use crate::{
    protocol::{ContextId, Intent, MessageId, SessionId, excerpt, headers, timeout},
    tools::{
        Exit, Failure, Target,
        call::{Answer, AnswerBody, CallSpec, Prepared},
    },
};

const AFTER_HELP: &str = r#"Examples:
  reach call --intent plan --route planner               through the sidecar, with a minimal body
  reach call --intent execute --route stock.demo --message-id order-7 --body-file order.json
  reach call --route echo /hello --debug                 a plain GET, with every header
  reach call --intent plan --body '{"task_spec": {}}' http://127.0.0.1:5000     directly, signed

Exit codes:
  0 the agent answered 2xx    1 it answered otherwise    2 bad flag or file    3 unreachable
  4 refused and not delivered    5 no whole answer, and the call may have run"#;

/// The headers by which a call is found in the audit log and in traces.
static IDS: [(&str, HeaderName); 4] = [
    ("message", headers::MESSAGE_ID),
    ("context", headers::CONTEXT_ID),
    ("trace", headers::TRACE_ID),
    ("answered by", headers::INSTANCE),
];

#[derive(clap::Args)]
#[command(after_help = AFTER_HELP)]
pub struct Args {
    /// plan, execute, validate or delegate. With no path, the call goes to its endpoint.
    #[arg(long, short, value_parser = checked::<Intent>)]
    intent: Option<Intent>,
    /// The conversation, a UUIDv4. Default: the body's context_id, else a new one.
    #[arg(long, value_name = "UUID", value_parser = checked::<ContextId>)]
    context_id: Option<ContextId>,
    /// Calls with the same id run once.
    #[arg(long, value_name = "ID", value_parser = checked::<MessageId>)]
    message_id: Option<MessageId>,
    /// A session to continue, or "new".
    #[arg(long, value_name = "ID", value_parser = checked::<SessionId>)]
    session_id: Option<SessionId>,
    /// Default: POST with an intent or a body, else GET.
    #[arg(long, short = 'X', value_parser = flags::method)]
    method: Option<Method>,
    /// How long to wait for the answer to begin, up to 15m.
    #[arg(long, value_name = "DURATION", value_parser = time_limit)]
    timeout: Option<Duration>,
    #[command(flatten)]
    body: BodyFlags,
    #[command(flatten)]
    target: TargetFlags,
    #[command(flatten)]
    key: KeyFlags,
    /// Show the request, what was signed, and the answer's headers, on standard error.
    #[arg(long)]
    debug: bool,
    /// Wait for the whole answer, and print it as JSON with its status and headers.
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    sidecar: SidecarFlags,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(args: Args) -> anyhow::Result<()> {
    let (spec, place) = (args.spec()?, args.target.place(&args.sidecar)?);
    let mut login = spec.headers.clone();
    headers::remove_where(&mut login, |name| {
        headers::is_reserved(name) || name == headers::IDEMPOTENCY_KEY || name == "prefer"
    });
    let target = Target::find(place, &login).await?;
    if let Some(why) = target.document.as_ref().err().filter(|_| target.is_direct()) {
        spec.intent.inspect(|_| output::note(format!("note: the intent goes unchecked: {why}")));
    }
    let keys = target.is_direct().then(|| args.key.read()).transpose()?;
    let call = spec.prepare(&target, keys.as_ref().and_then(|keys| keys.as_ref().ok()))?;
    match keys {
        Some(Err(variable)) => {
            output::note(format!("note: the call goes unsigned, since {variable} holds no key"));
        }
        None if args.key.is_given() => {
            output::note("note: the sidecar signs, so the key is unused")
        }
        _ => {}
    }
    if args.debug {
        show_request(&call);
    }

    let started = Instant::now();
    let Answer { status, headers: fields, body } = call.send().await?;
    if args.debug {
        output::note(format!("< {status}, after {} ms", started.elapsed().as_millis()));
        shown(&fields).iter().for_each(|(name, value)| output::note(format!("< {name}: {value}")));
    }
    if args.json {
        let (body, refusal) = match body {
            Ok(body) => (Some(body.whole().await?), None),
            Err(refusal) => (None, Some(refusal)),
        };
        output::json(&json!({
            "ok": status.is_success() && refusal.is_none(),
            "url": call.url(),
            "status": status.as_u16(),
            "headers": shown(&fields),
            "body": body,
            "problem": refusal.as_ref().map(|refusal| &refusal.problem),
            "duration_ms": started.elapsed().as_millis(),
        }))?;
        return Ok(refusal.map_or_else(|| judge(status, &fields, &call), Err)?);
    }
    remark(&fields, body.is_err() || !status.is_success());
    stream(body?).await?;
    Ok(judge(status, &fields, &call)?)
}

impl Args {
    fn spec(&self) -> anyhow::Result<CallSpec> {
        let mut fields = self.target.headers()?;
        fields.extend(self.message_id.as_ref().map(|id| (headers::MESSAGE_ID, id.header())));
        fields.extend(self.session_id.as_ref().map(|id| (headers::SESSION_ID, id.header())));
        let spec = CallSpec {
            method: self.method.clone(),
            intent: self.intent,
            context: self.context_id,
            headers: fields,
            body: self.body.read()?,
            timeout: self.timeout,
        };
        Ok(spec.check()?)
    }
}

fn time_limit(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_millis(1)..=timeout::LONGEST;
    let limit = humantime::parse_duration(text).ok().filter(|limit| allowed.contains(limit));
    limit.ok_or("write a time from 1ms to 15m, such as 30s")
}

fn show_request(call: &Prepared) {
    output::note(format!("> {} {}", call.method, call.url()));
    let fields = shown(&call.headers);
    fields.iter().for_each(|(name, value)| output::note(format!("> {name}: {value}")));
    if !call.body.is_empty() {
        let text = String::from_utf8_lossy(&call.body);
        output::note(format!("> {} bytes: {}", call.body.len(), excerpt(&text)));
    }
    for line in call.signed.iter().flat_map(|text| text.split('\n')) {
        output::note(format!("* signed: {line}"));
    }
}

/// Output gets pasted into tickets, so logins are masked.
fn shown(fields: &HeaderMap) -> BTreeMap<&str, String> {
    let text = |name: &HeaderName| {
        let explains = headers::is_reserved(name) || name == header::WWW_AUTHENTICATE;
        if headers::is_secret(name.as_str()) && !explains {
            return "***".to_owned();
        }
        let values = fields.get_all(name).iter().map(|v| String::from_utf8_lossy(v.as_bytes()));
        values.collect::<Vec<_>>().join(", ")
    };
    fields.keys().map(|name| (name.as_str(), text(name))).collect()
}

/// Says what the mesh added to the answer, which its body does not show.
fn remark(fields: &HeaderMap, failed: bool) {
    let text = |name: &HeaderName| headers::text(fields, name);
    if let Some((session, turn)) = text(&headers::SESSION_ID).zip(text(&headers::TURN)) {
        output::note(format!("note: session {session}, turn {turn}"));
    }
    if fields.contains_key(headers::REPLAYED) {
        output::note("note: this message id has run before, and this is the answer that was kept");
    }
    if let Some(why) = text(&headers::SUSPICIOUS) {
        output::note(format!("warning: the answer is suspicious: {why}"));
    }
    if let Some(location) = text(&header::LOCATION) {
        output::note(format!("note: the answer points to {location}"));
    }
    if failed && fields.contains_key(headers::TRACE_ID) {
        let ids = IDS.iter().filter_map(|(what, name)| Some(format!("{what} {}", text(name)?)));
        output::note(format!("note: this call is {}", ids.collect::<Vec<_>>().join(", ")));
    }
}

async fn stream(mut body: AnswerBody) -> anyhow::Result<()> {
    let (mut stdout, mut ends_line) = (io::stdout(), true);
    while let Some(chunk) = body.next().await? {
        stdout.write_all(&chunk)?;
        stdout.flush()?;
        ends_line = chunk.last().map_or(ends_line, |last| *last == b'\n');
    }
    if !ends_line && stdout.is_terminal() {
        writeln!(stdout)?;
    }
    Ok(())
}

fn judge(status: StatusCode, fields: &HeaderMap, call: &Prepared) -> Result<(), Failure> {
    let is_direct = !fields.contains_key(headers::INSTANCE);
    let advice = match status.as_u16() {
        200..300 => return Ok(()),
        401 | 403 if is_direct && call.signed.is_some() => {
            "if it checks signatures, compare its key and signed text with those of --debug"
        }
        401 | 403 if is_direct => "if it checks signatures, export the key; see `reach configure`",
        _ => "that is its own answer, so see its log",
    };
    let (method, path) = (&call.method, &call.path);
    Err(Exit::Failed.because(format!("the agent answered {method} {path} with {status}: {advice}")))
}
