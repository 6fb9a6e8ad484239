//! The sidecar's CPU and memory. They are checked here because the API server's own refusal would
//! name a container that the user never wrote, and not the annotation.

use serde_json::{Value, json};

use super::pod::items;
use crate::{config::Limits, protocol::excerpt};

#[derive(Default)]
pub struct Resources {
    pub cpu_request: Option<String>,
    pub cpu_limit: Option<String>,
    pub memory_request: Option<String>,
    pub memory_limit: Option<String>,
}

impl Resources {
    /// Requests and limits are always set, since a ResourceQuota refuses a container without them.
    pub fn to_json(&self, spec: &Value) -> Result<Value, String> {
        let cpu = range("cpu", (&self.cpu_request, "20m"), (&self.cpu_limit, "1"))?;
        let memory =
            range("memory", (&self.memory_request, "32Mi"), (&self.memory_limit, "256Mi"))?;
        let (cpu, memory) = (within_pod(spec, "cpu", cpu), within_pod(spec, "memory", memory));
        Ok(json!({
            "requests": {"cpu": cpu.0, "memory": memory.0},
            "limits": {"cpu": cpu.1, "memory": memory.1},
        }))
    }
}

/// `limits.memory` for a container with these resources. The last eighth is for what the kernel
/// also charges to it: the program's code, and the buffers of its sockets.
pub fn memory_budget(resources: &Value) -> Option<String> {
    let limit = amount(resources["limits"]["memory"].as_str()?)?;
    let bytes = ((limit * 7. / 8.) as u64).max(Limits::LEAST_MEMORY.as_u64());
    Some(format!("{}MiB", bytes >> 20))
}

/// A pod with `resources` of its own is valid only while its containers ask for no more, so there the
/// sidecar asks for what is left, and shares the rest.
fn within_pod(spec: &Value, name: &str, (request, limit): (&str, &str)) -> (String, String) {
    let read = |holder: &Value, bound: &str| match &holder["resources"][bound][name] {
        Value::Null => None,
        Value::String(text) => Some(amount(text).unwrap_or(0.)),
        number => number.as_f64(),
    };
    // A request that is left out is the limit.
    let asks = |holder: &Value| read(holder, "requests").or_else(|| read(holder, "limits"));
    let others = items(&spec["containers"]).chain(items(&spec["initContainers"]));
    let left = asks(spec).map(|all| all - others.filter_map(asks).sum::<f64>());
    let at_most = |text: &str, most: Option<f64>| match most {
        // The small addition undoes the error of sums such as 0.3 - 0.1.
        Some(most) if amount(text) > Some(most) => match name {
            "cpu" => format!("{}m", (most * 1e3 + 1e-6) as u64),
            _ => (most as u64).to_string(),
        },
        _ => text.to_owned(),
    };
    (at_most(request, left), at_most(limit, read(spec, "limits")))
}

/// A bound as it was given, and its default.
type Bound<'a> = (&'a Option<String>, &'a str);

/// The request and the limit. A default gives way to the other bound, if that was given.
fn range<'a>(
    name: &str,
    request: Bound<'a>,
    limit: Bound<'a>,
) -> Result<(&'a str, &'a str), String> {
    let read = |bound: &str, (given, default): Bound<'a>| {
        let text = given.as_deref().unwrap_or(default);
        amount(text).map(|amount| (text, amount)).ok_or_else(|| {
            format!(
                "the annotation agent-reach.io/{name}-{bound} is {}: write a quantity above zero, as in {default}",
                excerpt(text)
            )
        })
    };
    let ((low, low_amount), (high, high_amount)) =
        (read("request", request)?, read("limit", limit)?);
    match (request.0, limit.0) {
        _ if low_amount <= high_amount => Ok((low, high)),
        (None, _) => Ok((high, high)),
        (_, None) => Ok((low, low)),
        _ => Err(format!(
            "the annotation agent-reach.io/{name}-request ({low}) is above agent-reach.io/{name}-limit ({high}): lower it, or raise the limit"
        )),
    }
}

/// The value of a Kubernetes quantity such as `250m`, `1.5`, `64Mi` or `1e6`.
fn amount(text: &str) -> Option<f64> {
    const SUFFIXES: [(&str, f64); 9] = [
        ("m", 1e-3),
        ("k", 1e3),
        ("M", 1e6),
        ("G", 1e9),
        ("T", 1e12),
        ("Ki", (1_u64 << 10) as f64),
        ("Mi", (1_u64 << 20) as f64),
        ("Gi", (1_u64 << 30) as f64),
        ("Ti", (1_u64 << 40) as f64),
    ];
    let scaled = SUFFIXES.iter().find_map(|(suffix, scale)| {
        let number = text.strip_suffix(suffix).filter(|number| !number.contains(['e', 'E']))?;
        Some((number, *scale))
    });
    let (number, scale) = scaled.unwrap_or((text, 1.0));
    let amount = number.parse::<f64>().ok()? * scale;
    (amount.is_finite() && amount > 0.0).then_some(amount)
}
