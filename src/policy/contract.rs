//! A profile's JSON Schemas, compiled once, and the check of a request's body against them.

use std::{collections::HashMap, sync::Arc};

use bytes::Bytes;
use jsonschema::{ValidationError, Validator, error::ValidationErrorKind, paths::LocationSegment};
use serde_json::{Value, json};

use super::json::JsonReader;
use crate::{
    config::compile_schema,
    protocol::{Capability, Code, Problem, Profile},
    transport::SMALL,
};

/// Enough for a caller to mend a body in one go, without flooding the answer.
const MOST_FAULTS: usize = 5;
const LONGEST_FAULT: usize = 300;

/// By capability name. Capabilities with nothing to check have no entry.
#[derive(Default)]
pub struct Contracts {
    plain: HashMap<String, Arc<Contract>>,
    /// Apart, since an MCP server may give a tool the name of another capability.
    tools: HashMap<String, Arc<Contract>>,
}

pub struct Contract {
    pub(super) capability: Capability,
    input: Option<Validator>,
    pub(super) output: Option<Validator>,
}

impl Contracts {
    /// A profile's own schemas were found to compile when it was read. An MCP server's may not.
    pub fn of(profile: &Profile) -> Self {
        let contract = |capability: &Capability| {
            let name = &capability.name;
            let compile = |schema: &Option<Value>| {
                let unusable =
                    |fault: &_| tracing::warn!(capability = name, fault, "schema not enforced");
                compile_schema(schema.as_ref()?).inspect_err(unusable).ok()
            };
            let (input, output) =
                (compile(&capability.input_schema), compile(&capability.output_format));
            (input.is_some() || output.is_some() || capability.convert_tables).then(|| {
                (name.clone(), Arc::new(Contract { capability: capability.clone(), input, output }))
            })
        };
        let of = |tools| {
            profile
                .listed()
                .iter()
                .filter(|each| each.is_tool() == tools)
                .filter_map(contract)
                .collect()
        };
        Self { plain: of(false), tools: of(true) }
    }

    pub fn get(&self, capability: &Capability) -> Option<&Arc<Contract>> {
        if capability.is_tool() { &self.tools } else { &self.plain }.get(&capability.name)
    }
}

impl Contract {
    /// `body` is `None` for a stream. An empty body stands for `{}`.
    pub async fn check_input(
        self: &Arc<Self>,
        body: Option<&Bytes>,
        reader: &JsonReader,
    ) -> Result<(), Problem> {
        if self.input.is_none() {
            return Ok(());
        }
        let Some(body) = body else {
            let detail = format!(
                "capability {} has an input_schema, and a stream cannot be checked against it: \
                 send one JSON body within limits.buffered_body",
                self.capability.name
            );
            return Err(Problem::refusal(Code::TooLarge, detail));
        };
        if body.is_empty() {
            return self.check(&json!({}), true);
        }
        let (contract, small) = (self.clone(), body.len() <= SMALL);
        reader.judge(body, move |value| contract.check(&value?, small)).await
    }

    /// Whether answers are to be read before they are passed on.
    pub fn inspects_answers(&self) -> bool {
        self.output.is_some() || self.capability.convert_tables
    }

    /// The validator gathers every fault before it yields one, so a large body is told its first.
    fn check(&self, value: &Value, small: bool) -> Result<(), Problem> {
        let Some(schema) = self.input.as_ref().filter(|schema| !schema.is_valid(value)) else {
            return Ok(());
        };
        let faults: Vec<String> = match small {
            true => schema.iter_errors(value).take(MOST_FAULTS).map(describe).collect(),
            false => schema.validate(value).err().map(describe).into_iter().collect(),
        };
        let detail = format!(
            "the body breaks the input_schema of capability {}: {}. GET /v1/agents shows the schema",
            self.capability.name,
            faults.join("; ")
        );
        Err(Problem::refusal(Code::SchemaViolation, detail))
    }
}

/// Names the field but never its value, since a refusal is also logged.
fn describe(error: ValidationError<'_>) -> String {
    let step = |segment| match segment {
        LocationSegment::Index(index) => format!("[{index}]"),
        LocationSegment::Property(key) => format!(".{key}"),
    };
    let mut field: String = error.instance_path().segments().map(step).collect();
    let fault = match error.kind() {
        ValidationErrorKind::Required { property } => {
            field.extend([".", property.as_str().unwrap_or_default()]);
            "it is required".to_owned()
        }
        _ => error.masked_with("it").to_string(),
    };
    let text = match field.strip_prefix('.').unwrap_or(&field) {
        "" => format!("the top level: {fault}"),
        field => format!("field {field}: {fault}"),
    };
    text.chars().take(LONGEST_FAULT).collect()
}
