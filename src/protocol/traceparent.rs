//! The `traceparent` header of W3C Trace Context.

use http::{HeaderMap, HeaderValue};

use super::{
    TraceId, headers,
    ids::{ascii, random, write_hex},
};

/// Version, trace, span and flags.
const FORM: &[u8; 55] = b"00-00000000000000000000000000000000-0000000000000000-00";

/// Begins a span id that stands for no span. The header has no flag for "not yet decided".
const UNDECIDED: &[u8; 4] = b"open";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Traceparent {
    pub trace: TraceId,
    /// The span that the next one will be a child of.
    pub span: [u8; 8],
    pub sampled: bool,
}

impl Traceparent {
    /// A new span in `trace`.
    pub fn new(trace: TraceId, sampled: bool) -> Self {
        Self { trace, span: random(), sampled }
    }

    /// For a sidecar that records no spans, and so has no ground to ask others to. W3C Trace
    /// Context says to leave the flag unset then.
    pub fn undecided(trace: TraceId) -> Self {
        let mut parent = Self::new(trace, false);
        parent.span[..UNDECIDED.len()].copy_from_slice(UNDECIDED);
        parent
    }

    /// Whether sampling is still for the first sidecar with a collector to decide.
    pub fn is_undecided(&self) -> bool {
        !self.sampled && self.span.starts_with(UNDECIDED)
    }

    pub fn parse(value: &[u8]) -> Option<Self> {
        let (known, rest) = value.split_first_chunk::<55>()?;
        // Without short cuts, so that the compiler checks many bytes at once.
        let fits = known.iter().zip(FORM).fold(true, |fits, (byte, form)| {
            let is_hex = byte.is_ascii_digit() | (b'a'..=b'f').contains(byte);
            fits & if *form == b'-' { byte == form } else { is_hex }
        });
        let (version, trace, span) = (&known[..2], &known[3..35], &known[36..52]);
        // Later versions may append fields; version 00 may not.
        let ends = rest.is_empty() || (version != b"00" && rest.starts_with(b"-"));
        if !fits || !ends || version == b"ff" || span == [b'0'; 16] {
            return None;
        }
        Some(Self {
            trace: TraceId::parse(trace)?,
            span: hex::FromHex::from_hex(span).ok()?,
            sampled: b"13579bdf".contains(&known[54]),
        })
    }

    pub fn header(self) -> HeaderValue {
        let mut text = *FORM;
        write_hex(&self.trace.0, &mut text[3..35]);
        write_hex(&self.span, &mut text[36..52]);
        text[54] += u8::from(self.sampled);
        ascii(&text)
    }

    /// A request's `traceparent`. Without a sound one, the request is given one, in
    /// the trace that `given` names or else in a new one, as W3C Trace Context asks.
    pub fn join(fields: &mut HeaderMap, given: Option<&HeaderValue>) -> Self {
        let parent = fields.get(headers::TRACEPARENT);
        if let Some(parent) = parent.and_then(|parent| Traceparent::parse(parent.as_bytes())) {
            return parent;
        }
        let trace = given.and_then(|id| TraceId::parse(id.as_bytes()));
        let parent = Self::undecided(trace.unwrap_or_else(TraceId::generate));
        fields.remove(headers::TRACESTATE);
        fields.insert(headers::TRACEPARENT, parent.header());
        parent
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_header_names_a_parent() {
        let trace = TraceId::generate();
        for parent in [true, false].map(|sampled| Traceparent::new(trace, sampled)) {
            assert_eq!(Traceparent::parse(parent.header().as_bytes()), Some(parent));
        }
        let later = format!("01-{trace}-00f067aa0ba902b7-0b-more");
        assert!(Traceparent::parse(later.as_bytes()).unwrap().sampled);
        for bad in [
            format!("ff-{trace}-00f067aa0ba902b7-01"),
            format!("00-{trace}-0000000000000000-01"),
            format!("00-{trace}-00F067AA0BA902B7-01"),
            format!("00-{trace}-00f067aa0ba902b7-01-x"),
            format!("00-{}-00f067aa0ba902b7-01", "0".repeat(32)),
        ] {
            assert_eq!(Traceparent::parse(bad.as_bytes()), None, "{bad}");
        }
    }
}
