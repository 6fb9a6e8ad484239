//! Hides credentials in what a replay record keeps, going by the names that they have.

use crate::protocol::headers::is_secret;

pub const MASK: &str = "***";

/// The names of a payload's fields end so, whatever their case and punctuation. They are fewer than
/// for headers, since `max_tokens`, `author` and `key` are what a payload is read for.
const SECRET_FIELDS: [&str; 14] = [
    "password",
    "passwd",
    "passphrase",
    "secret",
    "token",
    "apikey",
    "accesskey",
    "secretkey",
    "privatekey",
    "authorization",
    "cookie",
    "credential",
    "credentials",
    "jwt",
];

/// In a target or a header's value, which may hold URLs.
pub fn in_urls(text: &str) -> String {
    // OAuth's `code` is as good as a token until it is used.
    in_parameters(&in_logins(text), |name| is_secret(name) || name == "code")
}

/// In JSON, also cut short, in an event or in a string; in a form; and in URLs.
pub fn in_payload(text: &str) -> String {
    in_parameters(&in_logins(&in_fields(text)), is_secret_field)
}

fn is_secret_field(name: &str) -> bool {
    let letters = name.chars().filter(char::is_ascii_alphabetic).collect::<String>().to_lowercase();
    SECRET_FIELDS.iter().any(|ending| letters.ends_with(ending))
}

/// `name=value`, after a `?`, `#` or `&` or at the start.
fn in_parameters(text: &str, is_secret: impl Fn(&str) -> bool) -> String {
    replace(text, "=", |before, after| {
        let (lead, name) = split_name(before);
        let is_parameter = lead.is_empty() || lead.ends_with(['?', '#', '&']);
        let ends = |c: char| c.is_whitespace() || "&#\"\\>".contains(c);
        (is_parameter && is_secret(name)).then(|| (0, after.find(ends).unwrap_or(after.len()), ""))
    })
}

/// The password of `scheme://user:password@host`.
fn in_logins(text: &str) -> String {
    replace(text, "://", |_, after| {
        let authority = after.split(|c: char| c.is_whitespace() || "/?#\"".contains(c)).next()?;
        let end = authority.rfind('@')?;
        Some((authority[..end].find(':').map_or(0, |colon| colon + 1), end, ""))
    })
}

/// The string or number of `"name": value`, whose quotes are escaped if the JSON is in a string.
fn in_fields(text: &str) -> String {
    replace(text, ":", |before, after| {
        let key = before.trim_end().strip_suffix('"')?;
        let (name, escapes) =
            (key.trim_end_matches('\\'), key.len() - key.trim_end_matches('\\').len());
        let (quote, value) = (&before[name.len()..=key.len()], after.trim_start());
        let start =
            Some(after.len() - value.len()).filter(|_| is_secret_field(split_name(name).1))?;
        let Some(inner) = value.strip_prefix(quote) else {
            let digits = value.find(|c: char| !c.is_ascii_digit()).unwrap_or(value.len());
            return (digits > 0).then_some((start, start + digits, quote));
        };
        // Each level of nesting doubles the backslashes before a quote that ends nothing.
        let closes = |at: &usize| {
            (at - inner[..*at].trim_end_matches('\\').len()) % (2 * escapes + 2) == escapes
        };
        let end = inner.match_indices('"').map(|(at, _)| at + 1).find(|end| closes(&(end - 1)));
        Some((start, start + quote.len() + end.unwrap_or(inner.len()), quote))
    })
}

/// What comes before the name with which `text` ends, and that name.
fn split_name(text: &str) -> (&str, &str) {
    let is_part = |c: char| c.is_ascii_alphanumeric() || "_-.[]%+~$".contains(c);
    text.split_at(text.trim_end_matches(is_part).len())
}

/// At each `mark`, `find` gets the text before and after it. It gives where in the latter a secret
/// begins and ends, and the quote to put around the mask.
fn replace<'t>(
    text: &'t str,
    mark: &str,
    find: impl Fn(&'t str, &'t str) -> Option<(usize, usize, &'t str)>,
) -> String {
    let (mut masked, mut copied) = (String::new(), 0);
    for (at, _) in text.match_indices(mark) {
        let after = at + mark.len();
        if at >= copied
            && let Some((start, end, quote)) = find(&text[..at], &text[after..])
        {
            masked.extend([&text[copied..after + start], quote, MASK, quote]);
            copied = after + end;
        }
    }
    masked + &text[copied..]
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn urls_lose_their_tokens_and_passwords() {
        for (url, masked) in [
            ("https://me:hush@h/cb?code=hush&page=2", "https://me:***@h/cb?code=***&page=2"),
            ("/cb#access_token=hush", "/cb#access_token=***"),
            ("</a?X-Amz-Signature=hush>; rel=next", "</a?X-Amz-Signature=***>; rel=next"),
            ("text/html; q=0.9", "text/html; q=0.9"),
        ] {
            assert_eq!(in_urls(url), masked);
        }
    }

    #[test]
    fn payloads_lose_their_secrets_and_nothing_else() {
        for (payload, masked) in [
            (r#"{"max_tokens": 9, "Api-Key" : 123}"#, r#"{"max_tokens": 9, "Api-Key" : "***"}"#),
            (r#"data: {"password":"cut sh"#, r#"data: {"password":"***""#),
            ("password=hush&user=me", "password=***&user=me"),
            (r#"{"url":"/a?token=hush","token":null}"#, r#"{"url":"/a?token=***","token":null}"#),
        ] {
            assert_eq!(in_payload(payload), masked);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn json_stays_json_however_deep_in_strings(secret in r#"[a"\\:語]{0,8}"#, depth in 0..3) {
            let nest = |json: Value| (0..depth).fold(json, |json, _| json!({"text": json.to_string()}));
            let with = |secret: &str| nest(json!({"password": secret, "user": "me"})).to_string();
            prop_assert_eq!(in_payload(&with(&secret)), with(MASK));
        }

        #[test]
        fn no_text_is_too_odd(text in r#"(token|://|[ "\\:=?@&1語])*"#) {
            prop_assert!(in_urls(&in_payload(&text)).len() <= 6 * text.len());
        }
    }
}
