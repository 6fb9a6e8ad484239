//! Reads and checks a profile, from its file or from the agent at run time.

use std::{
    collections::{HashMap, HashSet},
    path::Path,
};

use anyhow::ensure;

use super::{Limits, document::Document, read_text, schema};
use crate::protocol::{
    AgentName, Concurrency, Effect, Idempotency, Profile, Protocol, RoutePath, excerpt,
};

/// Names travel in headers, URLs and audit lines.
const LONGEST_NAME: usize = 128;

/// Each is looked up in the store before every turn.
const MOST_GRANTABLE: usize = 64;

/// Reads the profile of the agent `name`, and logs its warnings.
pub fn load_profile(file: &Path, name: &AgentName, limits: &Limits) -> anyhow::Result<Profile> {
    let (profile, warnings) =
        parse_profile(&file.display().to_string(), read_text(file)?, Some(name), limits)?;
    warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
    Ok(profile)
}

/// The profile and its warnings. `source` stands for the text in messages.
pub fn parse_profile(
    source: &str,
    text: String,
    name: Option<&AgentName>,
    limits: &Limits,
) -> anyhow::Result<(Profile, Vec<String>)> {
    let fits = |size: usize| {
        let limit = limits.profile;
        ensure!(
            size as u64 <= limit.as_u64(),
            "{source}: larger than {limit}: shorten it, or raise limits.profile"
        );
        Ok(())
    };
    fits(text.len())?;
    // An editor that truncates before it writes must not open every path for a moment.
    ensure!(!text.trim().is_empty(), "{source}: is empty: write a profile, or {{}} for none");
    let mut document = Document::parse(source, text)?;
    let mut profile: Option<Profile> = document.decode();
    if let Some(profile) = &mut profile {
        // Anchors can make the published form larger than the text.
        fits(serde_json::to_vec(profile)?.len())?;
        check(profile, &mut document);
        if let Some(name) = name {
            adopt(profile, name, &mut document);
        }
    }
    document.finish(profile)
}

/// The identity wins over what the file says.
fn adopt(profile: &mut Profile, name: &AgentName, document: &mut Document) {
    for (key, field, own) in [
        ("agent_id", &mut profile.agent_id, name.id()),
        ("namespace", &mut profile.namespace, name.namespace()),
    ] {
        if field.replace(own.to_owned()).is_some_and(|written| !written.eq_ignore_ascii_case(own)) {
            document.warn(&[key], format!("differs from the identity, which wins: write {own}"));
        }
    }
}

fn check(profile: &mut Profile, document: &mut Document) {
    for (path, unused) in [
        (&["endpoints"][..], profile.endpoints.take()),
        (&["status_hook"], profile.status_hook.take()),
        (&["auth", "type"], profile.auth.kind.take()),
        (&["auth", "ca"], profile.auth.ca.take()),
    ] {
        if unused.is_some() {
            let message =
                "is unused, since the sidecar knows its own addresses and roots: remove it";
            document.warn(path, message);
        }
    }
    for (index, group) in profile.groups.iter_mut().enumerate() {
        *group = group.trim().trim_matches('/').to_owned();
        if group.split('/').any(str::is_empty)
            || group.contains(|c: char| c.is_control() || c == '*' || c == '\\')
        {
            document.error(&["groups", &index.to_string()], "write a plain path, as in buying/eu");
        }
    }
    let limit = profile.rate_limit;
    let above_0 = "write a number above 0, or leave it out";
    if limit.per_context_per_minute == Some(0) {
        document.error(&["rate_limit", "per_context_per_minute"], above_0);
    }
    for (section, rps, burst) in [
        (&["rate_limit"][..], limit.rps, limit.burst),
        (&["rate_limit", "per_caller"], limit.per_caller.rps, limit.per_caller.burst),
    ] {
        let at = |key| [section, &[key]].concat();
        if rps.is_some_and(|rps| !(0.0001..=1e9).contains(&rps)) {
            document.error(&at("rps"), above_0);
        }
        if burst == Some(0) {
            document.error(&at("burst"), above_0);
        }
        if burst.is_some() && rps.is_none() {
            document
                .warn(&at("burst"), format!("has no effect: set {}.rps too", section.join(".")));
        }
    }
    check_idempotency(&profile.idempotency, &[], document);
    check_concurrency(profile.concurrency, &[], document);
    check_claims(&profile.auth.required_claims, &["auth", "required_claims"], document);
    check_grantable(&profile.auth.grantable, document);
    for (index, capability) in profile.capabilities.iter_mut().flatten().enumerate() {
        for (key, schema) in [
            ("input_schema", &mut capability.input_schema),
            ("output_format", &mut capability.output_format),
        ] {
            if let Some(schema) = schema {
                schema::check(schema, &["capabilities", &index.to_string(), key], document);
            }
        }
    }
    check_capabilities(profile, document);
}

fn check_idempotency(rules: &Idempotency, within: &[&str], document: &mut Document) {
    for (key, time, least) in [("within", rules.within, 1), ("keep_answer", rules.keep_answer, 0)] {
        if time.is_some_and(|time| time.as_secs() < least || time > Idempotency::LONGEST) {
            let remedy = format!("write a time from {least}s to 30d");
            document.error(&[within, &["idempotency", key]].concat(), remedy);
        }
    }
}

fn check_concurrency(limit: Option<Concurrency>, within: &[&str], document: &mut Document) {
    if limit.is_some_and(|limit| limit.max == 0) {
        let path = [within, &["concurrency", "max"]].concat();
        document.error(&path, "write a number above 0, or leave concurrency out");
    }
}

fn check_claims(claims: &[String], path: &[&str], document: &mut Document) {
    if claims.iter().any(String::is_empty) {
        document.error(path, "holds an empty claim, which no caller has: remove it");
    }
}

fn check_grantable(claims: &[String], document: &mut Document) {
    let path = ["auth", "grantable"];
    check_claims(claims, &path, document);
    if claims.len() > MOST_GRANTABLE {
        document.error(&path, format!("lists over {MOST_GRANTABLE} claims: merge some"));
    }
    let is_unfit = |c: char| c.is_control() || matches!(c, ',' | ';');
    if let Some(claim) = claims.iter().find(|claim| claim.contains(is_unfit)) {
        let remedy = "leave commas, semicolons and line breaks out of it";
        document.error(&path, format!("no header can grant {}: {remedy}", excerpt(claim)));
    }
}

fn check_capabilities(profile: &Profile, document: &mut Document) {
    let (mut names, mut routes) = (HashSet::new(), HashMap::new());
    for (index, capability) in profile.listed().iter().enumerate() {
        let index = index.to_string();
        let at = |key| ["capabilities", &index, key];
        let name = &capability.name;
        if !is_capability_name(name, capability.is_tool()) {
            let remedy = "use up to 128 letters, digits and . _ - : with a letter or digit first";
            document.error(&at("name"), format!("{} is not a name: {remedy}", excerpt(name)));
            continue;
        }
        if !names.insert(name) {
            document.error(&at("name"), format!("{name} is listed twice: rename one"));
            continue;
        }
        let main = capability.path.clone().unwrap_or_else(|| capability.call_path());
        let others = capability.other_paths.iter().map(|path| ("other_paths", path));
        for (key, path) in std::iter::once(("path", &main)).chain(others) {
            match route(path) {
                // MCP tools share their server's path.
                Ok(_) if capability.protocol == Some(Protocol::McpTool) => {}
                Ok(route) => {
                    if let Some(other) = routes.insert(route, name) {
                        let remedy =
                            "the path alone decides which a call is: merge them, or move one";
                        document.error(
                            &at(key),
                            format!("{name} has the path of {other}, and {remedy}"),
                        );
                    }
                }
                Err(fault) => document.error(&at(key), fault),
            }
        }
        check_idempotency(&capability.idempotency, &["capabilities", &index], document);
        check_concurrency(capability.concurrency, &["capabilities", &index], document);
        check_claims(&capability.required_claims, &at("required_claims"), document);
        let of_subject = capability.on_behalf_of.as_deref().unwrap_or_default();
        check_claims(of_subject, &at("on_behalf_of"), document);
        if capability.effect == Effect::Read
            && capability.intents.iter().any(|intent| intent.has_side_effect())
        {
            let message = "is read, yet the intents have side effects: write it as write";
            document.warn(&at("effect"), message);
        }
    }
}

/// A tool has the name that its server gave it, in any script.
fn is_capability_name(name: &str, is_tool: bool) -> bool {
    let is_letter = |c: char| c.is_alphanumeric() && (is_tool || c.is_ascii());
    name.len() <= LONGEST_NAME
        && name.starts_with(is_letter)
        && name.chars().all(|c| is_letter(c) || "._-:".contains(c))
}

/// The path in matching form, and whether it covers a subtree.
fn route(path: &str) -> Result<(RoutePath, bool), String> {
    let base = path.strip_suffix("/*").unwrap_or(path);
    let is_plain = path.starts_with('/')
        && !base.contains(['*', '?', '#', '{', '<'])
        && !base.contains("/:")
        && path.parse::<http::uri::PathAndQuery>().is_ok();
    match RoutePath::parse(base) {
        Ok(route) if is_plain => Ok((route, base != path)),
        _ => Err(format!(
            "{} is not a plain path: write it as in /orders, or /orders/* for all below it",
            excerpt(path)
        )),
    }
}
