//! A digest of what a JSON text means: the same whatever its spacing, its order of keys, its escapes
//! and its way of writing a number. No tree is built and no number is rounded, which rules out
//! `serde_json::Value`.

use aws_lc_rs::digest::{Context, Digest, SHA256};
use serde::de::IgnoredAny;

/// Paths of keys, from the top.
pub type Members<'m> = &'m [&'m [&'m str]];

/// It bounds the recursion.
const DEEPEST: usize = 128;

/// It bounds the memory that sorting takes.
pub const MOST_MEMBERS: usize = 10_000;

/// Passes over the `ignored` members. `None` if the text is not JSON, or is past those bounds.
pub fn digest(json: &[u8], ignored: Members<'_>) -> Option<Digest> {
    serde_json::from_slice::<IgnoredAny>(json).ok()?;
    let mut out = Context::new(&SHA256);
    Reader(json).value(&mut out, ignored, 0)?;
    Some(out.finish())
}

/// Writes bytes so that they cannot run into what follows.
pub fn write(out: &mut Context, bytes: &[u8]) {
    out.update(&(bytes.len() as u64).to_be_bytes());
    out.update(bytes);
}

/// What is left of a text that is known to be valid.
struct Reader<'j>(&'j [u8]);

impl<'j> Reader<'j> {
    fn value(&mut self, out: &mut Context, ignored: Members<'_>, depth: usize) -> Option<()> {
        let kind = self.peek().filter(|_| depth <= DEEPEST)?;
        match kind {
            b'{' => self.object(out, ignored, depth)?,
            b'[' => {
                out.update(self.take(1));
                while self.peek()? != b']' {
                    self.value(out, &[], depth + 1)?;
                }
                out.update(self.take(1));
            }
            b'"' => {
                out.update(b"\"");
                write(out, &self.string()?);
            }
            _ => {
                let is_end = |byte: &u8| b",]} \t\r\n".contains(byte);
                let word = self.take(self.0.iter().position(is_end).unwrap_or(self.0.len()));
                out.update(b"=");
                write(out, number(word).as_ref().map_or(word, String::as_bytes));
            }
        }
        Some(())
    }

    fn object(&mut self, out: &mut Context, ignored: Members<'_>, depth: usize) -> Option<()> {
        out.update(self.take(1));
        let mut members = Vec::new();
        while self.peek()? != b'}' {
            let key = self.string().filter(|_| members.len() < MOST_MEMBERS)?;
            let below = ignored.iter().filter_map(|path| path.split_first());
            let below = below.filter(|(name, _)| name.as_bytes() == &*key).map(|(_, rest)| rest);
            let (below, mut value): (Vec<_>, _) = (below.collect(), Context::new(&SHA256));
            self.value(&mut value, &below, depth + 1)?;
            if !below.contains(&&[][..]) {
                members.push((key, <[u8; 32]>::try_from(value.finish().as_ref()).ok()?));
            }
        }
        // Stable, since the order of a repeated key's values decides which of them counts.
        members.sort_by(|one, other| one.0.cmp(&other.0));
        for (key, value) in members {
            write(out, &key);
            out.update(&value);
        }
        out.update(self.take(1));
        Some(())
    }

    fn string(&mut self) -> Option<std::borrow::Cow<'j, [u8]>> {
        let (mut end, mut is_plain) = (1, true);
        while *self.0.get(end)? != b'"' {
            is_plain &= self.0[end] != b'\\';
            end += if self.0[end] == b'\\' { 2 } else { 1 };
        }
        let quoted = self.take(end + 1);
        Some(match is_plain {
            true => quoted[1..end].into(),
            // Half of a surrogate pair is no text, and stays as it was written.
            false => serde_json::from_slice(quoted)
                .map_or(quoted.into(), |text: String| text.into_bytes().into()),
        })
    }

    /// The first byte of the next token that has a meaning.
    fn peek(&mut self) -> Option<u8> {
        self.take(self.0.iter().position(|byte| !b",: \t\r\n".contains(byte))?);
        self.0.first().copied()
    }

    fn take(&mut self, count: usize) -> &'j [u8] {
        let (taken, rest) = self.0.split_at(count);
        self.0 = rest;
        taken
    }
}

/// Its significant digits and its power of ten, so that `90`, `90.0` and `9e1` are one number.
fn number(word: &[u8]) -> Option<String> {
    let word = str::from_utf8(word).ok().filter(|word| !word.starts_with(['t', 'f', 'n']))?;
    let (sign, word) = word.split_at(usize::from(word.starts_with('-')));
    let (decimal, power) = word.split_once(['e', 'E']).unwrap_or((word, "0"));
    let (whole, fraction) = decimal.split_once('.').unwrap_or((decimal, ""));
    let digits = [whole, fraction].concat();
    let significant = digits.trim_end_matches('0');
    let shift = (digits.len() - significant.len()) as i64 - fraction.len() as i64;
    Some(match significant.trim_start_matches('0') {
        "" => "0".to_owned(),
        digits => format!("{sign}{digits}e{}", power.parse::<i64>().ok()?.checked_add(shift)?),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;

    fn of(json: &str) -> Vec<u8> {
        digest(json.as_bytes(), &[&["id"], &["params", "_meta"]]).unwrap().as_ref().to_vec()
    }

    #[test]
    fn only_the_meaning_counts() {
        for (one, other) in [
            (r#"{"a":1,"b":[true,null]}"#, "{ \"b\" : [ true,\r\n null ], \"a\": 1 }"),
            (r#"["é/\""]"#, r#"["\u00e9\/\u0022"]"#),
            (r#"{"a":"\ud83d","b":1}"#, r#"{"b":1,"a":"\ud83d"}"#),
            ("[90, 0.5, 0, -1200]", "[90.0, 5E-1, -0.0, -1.2e+3]"),
            (r#"{"id":1,"params":{"_meta":{"t":1},"a":1}}"#, r#"{"params":{"a":1},"id":"two"}"#),
        ] {
            assert_eq!(of(one), of(other), "{one}");
        }
        for (one, other) in [
            ("123456789012345678901234567890", "123456789012345678901234567891"),
            ("0.10000000000000000001", "0.1"),
            ("[1,2]", "[2,1]"),
            ("[[1],2]", "[[1,2]]"),
            ("1", "\"1\""),
            ("1e99999999999999999999", "1e99999999999999999998"),
            (r#"{"a":1,"a":2}"#, r#"{"a":2,"a":1}"#),
            (r#"{"params":{"id":1}}"#, r#"{"params":{"id":2}}"#),
            (r#"[{"id":1}]"#, r#"[{"id":2}]"#),
        ] {
            assert_ne!(of(one), of(other), "{one}");
        }
    }

    #[test]
    fn what_cannot_be_read_has_no_digest() {
        for text in ["", "{", "1 2", "[1,]", &("[".repeat(100_000) + &"]".repeat(100_000))] {
            assert!(digest(text.as_bytes(), &[]).is_none());
        }
    }

    fn any_json() -> impl Strategy<Value = Value> {
        let leaf = prop_oneof![
            (-3..3i8).prop_map(Value::from),
            "[a\"\\\\,:\\]é]{0,2}".prop_map(Value::from)
        ];
        leaf.prop_recursive(3, 8, 3, |inner| {
            let members = prop::collection::btree_map("[ab\n]", inner.clone(), 0..3);
            prop_oneof![
                prop::collection::vec(inner, 0..3).prop_map(Value::from),
                members.prop_map(|members| members.into_iter().collect()),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn digests_are_equal_when_trees_are(one in any_json(), other in any_json()) {
            prop_assert_eq!(of(&one.to_string()), of(&format!("{one:#}")));
            prop_assert_eq!(of(&one.to_string()) == of(&other.to_string()), one == other);
        }
    }
}
