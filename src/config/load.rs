//! From the settings file and the variables to checked [`Settings`].

use std::path::Path;

use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{
    Settings,
    coerce::coerce,
    document::Document,
    rules,
    shape::{Shape, leaves, nearest, schema_of},
    variables::{self, Variables, variable_for},
};
use crate::protocol::excerpt;

/// Reads any file of ours strictly: unknown keys and bad values are errors that name their lines.
pub fn load_yaml<T: DeserializeOwned + JsonSchema>(file: &Path) -> anyhow::Result<T> {
    let mut document = Document::read(file)?;
    let value = document.decode();
    Ok(document.finish(value)?.0)
}

/// Reads `file`, or with `None` the variables alone. The error lists every fault.
pub fn load_settings(file: Option<&Path>) -> anyhow::Result<Settings> {
    let (document, folder) = open(file)?;
    let settings = settings_from(document, folder, &variables::from_environment())?;
    Ok(Settings { file: file.map(Path::to_owned), ..settings })
}

/// Reads only how to reach etcd and Redis, for a program that is no sidecar: `registry`, `store`
/// and `identity.issuer`. `flags` are pairs of a dotted setting and a value that overrides it.
pub fn load_stores<'f>(
    file: Option<&Path>,
    flags: impl Iterator<Item = (&'f str, String)>,
) -> anyhow::Result<Settings> {
    let (mut document, folder) = open(file)?;
    let mut variables = variables::from_environment();
    variables.extend(flags.map(|(setting, value)| (variable_for(setting), value)));
    gather(&mut document, folder, &variables);
    let settings = decode_and_check(&mut document);
    if settings.is_some() {
        // The rest may be a sidecar's, whose files and variables are not here.
        let read = |path: &[String]| match path {
            [section, key, ..] if section == "identity" => key == "issuer",
            [section, ..] => section == "registry" || section == "store",
            [] => true,
        };
        let schema = schema_of::<Settings>();
        let is_section = |key: &String| schema["properties"].get(key).is_some();
        document.keep_faults(|path| read(path) || !is_section(&path[0]));
    }
    Ok(document.finish(settings)?.0)
}

/// Checks the value of one dotted setting, such as `agent.health.path`, as far as that can be done
/// without the others or the files. Gives the variable that sets it, or the fault and its remedy.
pub fn setting_variable(setting: &str, value: &str) -> Result<String, String> {
    let schema = schema_of::<Settings>();
    let known: Vec<String> = leaves(&schema).iter().map(|(path, _)| path.join(".")).collect();
    if !known.iter().any(|known| known == setting) {
        let (_, near) = nearest(setting, known.iter().map(String::as_str)).unwrap_or_default();
        return Err(format!("{} is not a setting: the nearest is {near}", excerpt(setting)));
    }
    let path: Vec<String> = setting.split('.').map(str::to_owned).collect();
    let variable = variable_for(setting);
    let mut document = Document::default();
    variables::apply(&mut document, &schema, &[(variable.clone(), value.to_owned())].into());
    if let Some(settings) = decode(&mut document) {
        rules::check_values(&settings, &mut document);
    }
    document.error_within(&path).map_or(Ok(variable), |fault| Err(fault.to_owned()))
}

/// The settings that `variables` will give another process, whose files are not here to check.
pub fn preview_settings(variables: &Variables) -> anyhow::Result<Settings> {
    let mut document = Document::default();
    variables::apply(&mut document, &schema_of::<Settings>(), variables);
    checked(document)
}

/// Settings that another file holds, for a sidecar that is handed its identity. No `REACH_*`
/// variable applies. The document has their faults, for the caller to place in its own file.
pub fn embedded_settings(tree: Value, folder: &Path) -> (Option<Settings>, Document) {
    let mut document = Document::of(tree);
    let mut variables = variables::from_environment();
    variables.retain(|name, _| !name.starts_with(variables::PREFIX));
    gather(&mut document, folder, &variables);
    let settings = decode_and_check(&mut document);
    document.keep_faults(|path| path != ["identity"]);
    (settings, document)
}

pub(super) fn settings_from(
    mut document: Document,
    folder: &Path,
    variables: &Variables,
) -> anyhow::Result<Settings> {
    gather(&mut document, folder, variables);
    checked(document)
}

fn open(file: Option<&Path>) -> anyhow::Result<(Document, &Path)> {
    let document = file.map(Document::read).transpose()?.unwrap_or_default();
    Ok((document, file.and_then(Path::parent).unwrap_or(Path::new(""))))
}

/// Resolves paths, applies the variables, and reports the files and variables that are missing.
fn gather(document: &mut Document, folder: &Path, variables: &Variables) {
    let schema = schema_of::<Settings>();
    coerce(document, &schema);
    for path in texts(&schema, &document.tree).iter().filter(|path| names_a_file(path)) {
        if let Some(Value::String(file)) = document.get_mut(path)
            && !file.is_empty()
        {
            *file = folder.join(&file).to_string_lossy().into_owned();
        }
    }
    variables::apply(document, &schema, variables);
    for path in &texts(&schema, &document.tree) {
        let Some(Value::String(text)) = document.get_mut(path) else { continue };
        if let Some(fault) = missing_source(path, text, variables) {
            document.error(path, fault);
        }
    }
}

/// The paths of the settings that are text, those in the sections of a mapping included.
fn texts(schema: &Value, tree: &Value) -> Vec<Vec<String>> {
    let mut found = Vec::new();
    for (path, shape) in leaves(schema) {
        match shape {
            Shape::Text => found.push(path),
            Shape::Map(each) => {
                let entries = path.iter().fold(tree, |tree, key| &tree[key]).as_object();
                for (key, entry) in entries.into_iter().flatten() {
                    let within = |rest| [path.clone(), vec![key.clone()], rest].concat();
                    found.extend(texts(each, entry).into_iter().map(within));
                }
            }
            _ => {}
        }
    }
    found
}

fn checked(mut document: Document) -> anyhow::Result<Settings> {
    let settings = decode_and_check(&mut document);
    let (settings, warnings) = document.finish(settings)?;
    Ok(Settings { warnings, ..settings })
}

fn decode_and_check(document: &mut Document) -> Option<Settings> {
    decode(document).inspect(|settings| rules::check(settings, document))
}

/// DNS names have no letter case, and listeners take the short forms that other servers do.
fn decode(document: &mut Document) -> Option<Settings> {
    for name in [["agent", "id"], ["agent", "namespace"], ["identity", "trust_domain"]] {
        if let Some(Value::String(name)) = document.get_mut(&name.map(str::to_owned)) {
            name.make_ascii_lowercase();
        }
    }
    for (listener, default_host) in [
        (["listen", "local"], "127.0.0.1"),
        (["listen", "mesh"], "0.0.0.0"),
        (["listen", "admin"], "0.0.0.0"),
        (["gateway", "listen"], "0.0.0.0"),
    ] {
        if let Some(Value::String(address)) = document.get_mut(&listener.map(str::to_owned)) {
            match address.rsplit_once(':').unwrap_or(("", address)) {
                ("", port) => *address = format!("{default_host}:{port}"),
                ("localhost", port) => *address = format!("127.0.0.1:{port}"),
                _ => {}
            }
        }
    }
    document.deserialize()
}

fn names_a_file(path: &[String]) -> bool {
    let name = path.join(".");
    matches!(name.as_str(), "agent.profile" | "policy.rego")
        || ["_file", ".cert", ".key", ".roots"].iter().any(|end| name.ends_with(end))
}

/// Whether the file or variable that a setting names is absent. What should name a secret may be
/// the secret itself, pasted in by mistake, so it is repeated only if it is plainly a name.
fn missing_source(path: &[String], text: &str, variables: &Variables) -> Option<String> {
    const NOT_THE_SECRET: &str = "this setting says where the secret is, and never holds it";
    if names_a_file(path) {
        if text.is_empty() {
            return Some("is empty: give a path, or remove the key".to_owned());
        }
        let cause = match std::fs::metadata(text).err()?.kind() {
            std::io::ErrorKind::NotFound => "no such file".to_owned(),
            other => other.to_string(),
        };
        let is_secret = path.last().is_some_and(|key| key == "key" || key.ends_with("_file"));
        let extension = Path::new(text).extension().map_or(0, |extension| extension.len());
        let remedy = "give a path, absolute or relative to the settings file";
        return Some(if text.contains("-----") || (is_secret && !(1..=5).contains(&extension)) {
            format!("cannot open that file ({cause}): {remedy}; {NOT_THE_SECRET}")
        } else {
            format!("cannot open {text} ({cause}): {remedy}")
        });
    }
    if !path.last()?.ends_with("_env") || variables.contains_key(text) {
        return None;
    }
    let is_name = text.contains('_')
        && text.bytes().all(|b| b.is_ascii_uppercase() || b.is_ascii_digit() || b == b'_');
    Some(match is_name {
        true => format!("variable {text} is not set: export it, or name another"),
        false => format!("no variable of that name is set: export it; {NOT_THE_SECRET}"),
    })
}

#[cfg(test)]
mod tests;
