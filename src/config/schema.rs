//! The JSON Schemas within a profile. JSON Schema ignores a keyword that it does not know, so a
//! misspelt one would check nothing, in silence.

use jsonschema::{PatternOptions, Validator, error::ValidationErrorKind};
use serde_json::Value;

use super::{document::Document, shape::nearest};

/// Keywords whose value is a schema, or a list of them.
const HOLD_SCHEMAS: &str = "items prefixItems additionalItems unevaluatedItems contains \
    additionalProperties unevaluatedProperties propertyNames allOf anyOf oneOf not if then else \
    contentSchema";

/// Keywords whose value maps names to schemas.
const NAME_SCHEMAS: &str =
    "properties patternProperties dependentSchemas dependencies definitions $defs";

/// The other keywords of drafts 4 to 2020-12, and the annotations that OpenAPI generators add.
const OTHERS: &str = "type enum const required dependentRequired minProperties maxProperties \
    minItems maxItems uniqueItems minContains maxContains minLength maxLength pattern format \
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf contentEncoding contentMediaType \
    title description default examples deprecated readOnly writeOnly id $id $schema $ref $anchor \
    $comment $dynamicRef $dynamicAnchor $recursiveRef $recursiveAnchor $vocabulary example \
    discriminator";

/// References reach only within the schema, and patterns match in linear time.
pub fn compile_schema(schema: &Value) -> Result<Validator, String> {
    let options = jsonschema::options().offline().with_pattern_options(PatternOptions::regex());
    options.build(schema).map_err(|error| {
        let place = error.instance_path().to_string();
        let remedy = match place.rsplit('/').next() {
            Some("type") => "write object, array, string, number, integer, boolean or null",
            Some("required") => "list the names beside `properties`, as in required: [query]",
            _ if matches!(error.kind(), ValidationErrorKind::Type { .. }) => {
                "write numbers without quotes, and each schema as in {type: string}"
            }
            _ => {
                "a $ref must stay within the schema, and a pattern cannot look around or refer back"
            }
        };
        format!("not a usable JSON Schema at #{place}: {error}: {remedy}")
    })
}

/// Mends what YAML makes of a schema, and records its faults at `path`.
pub fn check(schema: &mut Value, path: &[&str], document: &mut Document) {
    // JSON pasted into YAML as a block of text.
    if let Some(Ok(parsed @ Value::Object(_))) = schema.as_str().map(serde_json::from_str) {
        *schema = parsed;
    }
    walk(schema, &path.iter().map(|&step| step.to_owned()).collect::<Vec<_>>(), document);
    if let Err(fault) = compile_schema(schema) {
        document.error(path, fault);
    }
}

fn walk(schema: &mut Value, path: &[String], document: &mut Document) {
    let below = |path: &[String], step: String| [path, &[step]].concat();
    let is_in = |list: &str, key: &str| list.split(' ').any(|keyword| keyword == key);
    for (key, value) in schema.as_object_mut().into_iter().flatten() {
        let path = below(path, key.clone());
        match value {
            // YAML reads the type `null` as no value.
            Value::Null if key == "type" => *value = "null".into(),
            Value::Array(types) if key == "type" => {
                types
                    .iter_mut()
                    .filter(|kind| kind.is_null())
                    .for_each(|kind| *kind = "null".into());
            }
            Value::Object(named) if is_in(NAME_SCHEMAS, key) => {
                for (name, schema) in named {
                    walk(schema, &below(&path, name.clone()), document);
                }
            }
            Value::Array(listed) if is_in(HOLD_SCHEMAS, key) => {
                for (index, schema) in listed.iter_mut().enumerate() {
                    walk(schema, &below(&path, index.to_string()), document);
                }
            }
            _ if is_in(HOLD_SCHEMAS, key) => walk(value, &path, document),
            _ if is_in(OTHERS, key) || is_in(NAME_SCHEMAS, key) || key.starts_with("x-") => {}
            _ => {
                let remedy = remedy_for(key);
                document
                    .warn(&path, format!("is no JSON Schema keyword and checks nothing: {remedy}"));
            }
        }
    }
}

fn remedy_for(key: &str) -> String {
    let keywords =
        [HOLD_SCHEMAS, NAME_SCHEMAS, OTHERS].into_iter().flat_map(|list| list.split(' '));
    match nearest(key, keywords) {
        _ if key == "nullable" => "add \"null\" to the type".to_owned(),
        Some((0..=1, near)) => format!("did you mean {near}?"),
        _ => "if it is a field, put it under `properties`".to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::config::{Limits, parse_profile};

    fn read(schema: &str) -> anyhow::Result<(Value, Vec<String>)> {
        let text = format!("capabilities:\n- name: a\n  input_schema: {schema}");
        let (profile, warnings) = parse_profile("p", text, None, &Limits::default())?;
        Ok((json!(profile.listed()[0].input_schema), warnings))
    }

    #[test]
    fn a_keyword_that_checks_nothing_draws_a_warning() {
        for (schema, said) in [
            ("{query: string}", "under `properties`"),
            ("{anyOf: [{requried: [q]}]}", "anyOf[0].requried: is no JSON Schema keyword"),
            ("{properties: {q: {items: {min_length: 1}}}}", "did you mean minLength?"),
        ] {
            let warnings = read(schema).unwrap().1;
            assert!(warnings.len() == 1 && warnings[0].contains(said), "{warnings:?}");
        }
        let data = "{properties: {odd: {const: {type: null}, x-note: 1}}, default: {odd: 1}}";
        let (schema, warnings) = read(data).unwrap();
        assert!(warnings.is_empty() && schema["properties"]["odd"]["const"]["type"].is_null());
    }

    #[test]
    fn yaml_forms_are_read_and_faults_get_their_own_remedy() {
        for schema in ["{type: [string, null]}", r#"'{"type": ["string", "null"]}'"#] {
            assert_eq!(read(schema).unwrap().0, json!({"type": ["string", "null"]}));
        }
        for (schema, said) in [
            ("{type: json}", "write object, array"),
            ("{properties: {q: string}}", "as in {type: string}"),
            ("{properties: {q: {required: true}}}", "required: [query]"),
            ("{$ref: other.json}", "must stay within"),
        ] {
            let report = read(schema).unwrap_err().to_string();
            assert!(report.contains(said), "{report}");
        }
    }
}
