//! Looks at an agent's answer for signs that it is not the result that was asked for. A sign is
//! only ever reported: the caller still gets the answer, and decides.

use std::sync::Arc;

use bytes::Bytes;
use serde_json::Value;

use super::{Contract, JsonReader, table};
use crate::{
    config::ResultSettings,
    protocol::{Code, Problem},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Suspicion {
    Schema,
    NoConfidence,
    Apology,
}

impl Suspicion {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Schema => "schema",
            Self::NoConfidence => "no_confidence",
            Self::Apology => "apology",
        }
    }
}

#[derive(Debug, Default)]
pub struct Inspection {
    pub suspicions: Vec<Suspicion>,
    /// JSON to send in place of a plain-text table.
    pub converted: Option<Bytes>,
}

#[derive(Clone)]
pub struct Inspector {
    apologies: Arc<[String]>,
}

impl Inspector {
    /// Larger answers pass unread.
    pub const LARGEST: usize = 1 << 20;

    pub fn new(settings: &ResultSettings) -> Self {
        let phrases = settings.apologies.iter().map(|phrase| plain(phrase));
        Self { apologies: phrases.filter(|phrase| !phrase.is_empty()).collect() }
    }

    pub async fn inspect(
        &self,
        contract: &Arc<Contract>,
        body: &Bytes,
        reader: &JsonReader,
    ) -> Inspection {
        let (inspector, contract, text) = (self.clone(), contract.clone(), body.clone());
        let judge = move |json| match json {
            // A lack of memory says nothing of the answer.
            Err(Problem { code: Code::Unavailable, .. }) => Inspection::default(),
            json => inspector.judge(&contract, json.ok(), &text),
        };
        reader.judge(body, judge).await
    }

    fn judge(&self, contract: &Contract, json: Option<Value>, body: &[u8]) -> Inspection {
        let format = contract.capability.output_format.as_ref().unwrap_or(&Value::Null);
        let table = match str::from_utf8(body) {
            Ok(text) if json.is_none() && contract.capability.convert_tables => {
                table::read(text, format)
            }
            _ => None,
        };
        // Plain text is a JSON string, as far as a schema is concerned.
        let text = || Value::from(String::from_utf8_lossy(body));
        let was_json = json.is_some();
        let answer =
            json.or_else(|| table.as_ref().map(|table| table.json.clone())).unwrap_or_else(text);
        let mut suspicions = Vec::new();
        if let Some(schema) = &contract.output {
            let lacks_confidence =
                format["properties"].get("confidence").is_some() && answer["confidence"].is_null();
            let apologises =
                if was_json { self.apologises(&answer) } else { self.apologises(&text()) };
            let signs = [
                (!schema.is_valid(&answer), Suspicion::Schema),
                (lacks_confidence, Suspicion::NoConfidence),
                (apologises, Suspicion::Apology),
            ];
            suspicions.extend(signs.into_iter().filter_map(|(seen, sign)| seen.then_some(sign)));
        }
        Inspection { suspicions, converted: table.map(table::Table::into_body) }
    }

    fn apologises(&self, answer: &Value) -> bool {
        match answer {
            Value::String(text) => {
                let text = plain(text);
                self.apologies.iter().any(|phrase| text.contains(phrase))
            }
            Value::Array(items) => items.iter().any(|item| self.apologises(item)),
            Value::Object(fields) => fields.values().any(|field| self.apologises(field)),
            _ => false,
        }
    }
}

/// Evens out what varies between two printings of a phrase: case, spacing and punctuation's width.
fn plain(text: &str) -> String {
    let even = |c| match c {
        '’' => '\'',
        '，' => ',',
        c => c,
    };
    text.chars().filter(|c| !c.is_whitespace()).map(even).flat_map(char::to_lowercase).collect()
}
