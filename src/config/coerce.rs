//! Fits what people type to what the types take: other spellings of keys, quoted numbers, `yes`
//! for true, one item for a list. What cannot be fitted is reported without quoting its value,
//! which may be a secret in the wrong place.

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::{
    document::Document,
    locate,
    shape::{Shape, choices, fold, leaves, names, nearest, schema_of},
};

impl Document {
    /// The value, less whatever was faulty. `None` if too little is left.
    pub fn decode<T: DeserializeOwned + JsonSchema>(&mut self) -> Option<T> {
        coerce(self, &schema_of::<T>());
        self.deserialize()
    }
}

/// Fits the document's whole tree to `schema`.
pub fn coerce(document: &mut Document, schema: &Value) {
    let tree = document.tree.take();
    let fitted = Fitter { document, root: schema }.fit(tree, Shape::of(schema), &[]);
    document.tree = fitted.unwrap_or_else(|| Value::Object(Map::new()));
}

pub struct Fitter<'d> {
    pub document: &'d mut Document,
    pub root: &'d Value,
}

impl Fitter<'_> {
    /// `None` if the value is faulty, which is then recorded.
    pub fn fit(&mut self, value: Value, shape: Shape<'_>, path: &[String]) -> Option<Value> {
        let fitted = match (shape, value) {
            (Shape::Section(keys), Value::Object(given)) => Some(self.section(given, keys, path)),
            (Shape::Map(schema), Value::Object(given)) => {
                let entry = |(key, value): (String, Value)| {
                    let value = self.fit(value, Shape::of(schema), &below(path, &key))?;
                    Some((key.trim().to_owned(), value))
                };
                Some(given.into_iter().filter_map(entry).collect())
            }
            (Shape::List(schema), Value::Array(items)) => {
                // A faulty item stays as null, so that those after it keep their numbers.
                let item = |(index, item): (usize, Value)| {
                    self.fit(trimmed(item), Shape::of(schema), &below(path, index))
                        .unwrap_or_default()
                };
                Some(items.into_iter().enumerate().map(item).collect())
            }
            (Shape::List(_), Value::Null) => Some(Value::Array(Vec::new())),
            (Shape::List(_), Value::String(text)) => {
                // A comma is part of a phrase, and never of a name.
                let is_prose =
                    path.last().is_some_and(|key| key == "apologies" || key == "examples");
                let items = text.split(|c| c == '\n' || (!is_prose && matches!(c, ',' | '，')));
                let items = items.map(str::trim).filter(|item| !item.is_empty());
                return self.fit(items.collect(), shape, path);
            }
            (Shape::Choice(schema), Value::String(word)) => choices(schema)
                .into_iter()
                .find(|known| fold(known) == fold(&word).replace("warning", "warn"))
                .map(Value::from),
            (Shape::Text, Value::Number(number)) if number.is_f64() => {
                let typed = locate::spelling(&self.document.text, path);
                Some(typed.unwrap_or_else(|| number.to_string()).into())
            }
            (Shape::Text, value @ (Value::Number(_) | Value::Bool(_))) => {
                Some(value.to_string().into())
            }
            (Shape::Number, Value::String(text)) => number(&text.trim().replace('_', "")),
            (Shape::Number, Value::Number(given)) => number(&given.to_string()),
            (Shape::Flag, Value::String(word)) => flag(&word),
            (Shape::Flag, Value::Number(digit)) => flag(&digit.to_string()),
            (Shape::Text, value @ Value::String(_))
            | (Shape::Flag, value @ Value::Bool(_))
            | (Shape::Any, value) => Some(value),
            _ => None,
        };
        if fitted.is_none() {
            self.document.record(path.to_vec(), format!("write {}", shape.describe()), true);
        }
        fitted
    }

    fn section(
        &mut self,
        given: Map<String, Value>,
        keys: &Map<String, Value>,
        path: &[String],
    ) -> Value {
        let mut fitted = Map::new();
        for (typed, value) in given {
            let Some((key, schema)) = keys.iter().find(|(key, _)| fold(key) == fold(&typed)) else {
                // These two are for editors and for YAML anchors.
                if !(path.is_empty() && (typed == "$schema" || typed.starts_with("x-"))) {
                    let message = self.unknown(&typed, keys, path);
                    self.document.record(below(path, typed), message, true);
                }
                continue;
            };
            let (path, shape) = (below(path, key), Shape::of(schema));
            // A key with no value takes its default. A bare `capabilities:` still closes every path.
            if value.is_null() && key != "capabilities" {
                // Commenting out the last caller must not admit the whole namespace.
                if key == "allow" {
                    let remedy = "lists nobody: write [] to refuse every call, or remove the key \
                                  to admit the agent's own namespace";
                    self.document.record(path, remedy.to_owned(), true);
                }
                continue;
            }
            if let Some(value) = self.fit(trimmed(value), shape, &path)
                && fitted.insert(key.clone(), value).is_some()
            {
                self.document.record(path, "given twice, in two spellings: keep one".into(), true);
            }
        }
        Value::Object(fitted)
    }

    fn unknown(&self, typed: &str, keys: &Map<String, Value>, path: &[String]) -> String {
        let keepers = ["env", "file"].map(|place| format!("{}_{place}", typed.to_lowercase()));
        if keepers.iter().all(|keeper| keys.contains_key(keeper)) {
            let [variable, file] = keepers;
            return format!("secrets do not belong in this file: use {variable} or {file}");
        }
        let (edits, near) = nearest(typed, keys.keys().map(String::as_str)).unwrap_or_default();
        let dotted = below(path, typed).join(".");
        let is_meant = |known: &Vec<String>| {
            fold(&known.join(".")) == fold(&dotted) || known.last().is_some_and(|key| key == typed)
        };
        match leaves(self.root).into_iter().map(|(known, _)| known).find(is_meant) {
            Some(known) if edits > 1 => {
                format!("unknown key: did you mean {}? Nest it under its section", known.join("."))
            }
            _ if edits <= 2 => format!("unknown key: did you mean {near}?"),
            _ => format!("unknown key: the nearest is {near}; the keys here are {}", names(keys)),
        }
    }
}

fn below(path: &[String], step: impl ToString) -> Vec<String> {
    [path, &[step.to_string()]].concat()
}

fn trimmed(value: Value) -> Value {
    match value {
        Value::String(text) => text.trim().into(),
        other => other,
    }
}

/// `5000.0` is as whole as `5000`.
fn number(text: &str) -> Option<Value> {
    text.strip_suffix(".0").unwrap_or(text).parse().ok().map(Value::Number)
}

fn flag(word: &str) -> Option<Value> {
    match fold(word).as_str() {
        "true" | "yes" | "on" | "1" => Some(true.into()),
        "false" | "no" | "off" | "0" => Some(false.into()),
        _ => None,
    }
}
