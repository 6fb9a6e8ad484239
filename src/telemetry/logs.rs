//! The process's two outputs: its own log on standard error, and audit lines on standard output.

use std::{io, thread, time::Duration};

use serde::Serialize;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::{
    Layer, filter::Targets, fmt, layer::SubscriberExt, util::SubscriberInitExt,
};

use super::sink::Sink;
use crate::config::{LogFormat, LogLevel, LogSettings};

static LOG: Sink = Sink::new();
static AUDIT: Sink = Sink::new();

/// Writes out what is still queued when it is dropped.
#[must_use]
pub struct Flush;

/// Starts both outputs. Call it once.
pub fn start(settings: &LogSettings) -> anyhow::Result<Flush> {
    let level = match settings.level {
        LogLevel::Error => LevelFilter::ERROR,
        LogLevel::Warn => LevelFilter::WARN,
        LogLevel::Info => LevelFilter::INFO,
        LogLevel::Debug => LevelFilter::DEBUG,
    };
    // Libraries stay quiet at every level: their debug output holds headers, and so tokens.
    let filter = Targets::new().with_target("agent_reach", level).with_default(LevelFilter::ERROR);
    let layer = fmt::layer().with_writer(|| &LOG).with_ansi(false).with_target(false);
    let layer = match settings.format {
        LogFormat::Json => layer.json().flatten_event(true).with_span_list(false).boxed(),
        LogFormat::Text => layer.boxed(),
    };
    tracing_subscriber::registry().with(layer).with(filter).try_init()?;
    thread::Builder::new().name("log".into()).spawn(|| LOG.run(io::stderr()))?;
    thread::Builder::new().name("audit".into()).spawn(|| AUDIT.run(io::stdout()))?;
    Ok(Flush)
}

pub fn audit(line: &impl Serialize) {
    AUDIT.line(|lines| {
        // Serializing plain fields to a vector cannot fail.
        let _ = serde_json::to_writer(&mut *lines, line);
        lines.push(b'\n');
    });
}

/// Resolves once the audit lines so far would outlive this process.
pub async fn audit_written() {
    AUDIT.written().await;
}

/// Lines lost to a reader that had stopped reading, for each output.
pub fn dropped() -> [(&'static str, u64); 2] {
    [("log", LOG.dropped()), ("audit", AUDIT.dropped())]
}

impl Drop for Flush {
    fn drop(&mut self) {
        for sink in [&LOG, &AUDIT] {
            sink.flush(Duration::from_secs(1));
        }
    }
}
