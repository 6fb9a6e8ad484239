//! Paths as capabilities are matched against them. The agent still gets the original bytes; this
//! form only has to make every spelling that some framework takes for one route look the same.

use percent_encoding::percent_decode_str;

use super::{Code, Problem, excerpt};

/// Decoded, lower-cased, with no empty segment and no `;` parameter. The root is the empty string.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RoutePath(String);

impl RoutePath {
    /// Refuses dot segments: the agent's framework may resolve them to a path that policy never saw.
    pub fn parse(path: &str) -> Result<Self, Problem> {
        let decoded = percent_decode_str(path).decode_utf8_lossy();
        let mut plain = String::with_capacity(decoded.len());
        for segment in decoded.split(['/', '\\']) {
            match segment.split(';').next().unwrap_or_default() {
                "" => {}
                "." | ".." => {
                    let detail =
                        format!("path {} has a dot segment: send the resolved path", excerpt(path));
                    return Err(Problem::refusal(Code::BadRequest, detail));
                }
                name => plain.extend(["/", name]),
            }
        }
        if plain.is_ascii() {
            plain.make_ascii_lowercase();
            return Ok(Self(plain));
        }
        // Through both cases, so that the long s and the capital sharp s fold as in other languages.
        Ok(Self(plain.to_lowercase().to_uppercase().to_lowercase()))
    }

    pub fn is_root(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether `path`, which has no escapes, is a spelling of this.
    pub fn is_spelled(&self, path: &str) -> bool {
        self.0.eq_ignore_ascii_case(path.trim_end_matches('/'))
    }

    /// `path` as a strict server reads it: decoded, but for slashes, and otherwise as it came.
    pub fn strictly(path: &str) -> String {
        let path = path.strip_suffix('/').filter(|rest| !rest.is_empty()).unwrap_or(path);
        let decoded = |segment| percent_decode_str(segment).decode_utf8_lossy().replace('/', "%2F");
        path.split('/').map(decoded).collect::<Vec<_>>().join("/")
    }

    /// Whether this is `base` or lies below it.
    pub fn is_within(&self, base: &Self) -> bool {
        self.0.strip_prefix(&base.0).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
    }

    pub fn as_str(&self) -> &str {
        if self.is_root() { "/" } else { &self.0 }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn dot_segments_are_refused_however_they_are_spelled() {
        for path in
            ["/..", "/a/./b", "/admin%2F..%2Fpublic", "/a/%2e%2E/b", "/a\\..\\b", "/a/..;x/b"]
        {
            assert_eq!(RoutePath::parse(path).unwrap_err().code, Code::BadRequest, "{path}");
        }
        assert_eq!(RoutePath::parse("/a/..b/.c/...").unwrap().as_str(), "/a/..b/.c/...");
    }

    #[test]
    fn a_letter_with_several_cases_has_one_form() {
        for path in ["/straße", "/STRAẞE", "/ſtraſſe"] {
            assert_eq!(RoutePath::parse(path).unwrap().as_str(), "/strasse", "{path}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn spellings_of_a_path_are_equal(segments in prop::collection::vec("[a-z0-9]{1,6}", 0..5)) {
            let plain = format!("/{}", segments.join("/"));
            let encoded: String = plain.bytes().map(|b| format!("%{b:02X}")).collect();
            for other in [encoded, plain.to_uppercase(), plain.replace('/', "//") + "/", plain.clone() + ";v=1"] {
                prop_assert_eq!(RoutePath::parse(&other).unwrap(), RoutePath::parse(&plain).unwrap());
            }
        }
    }
}
