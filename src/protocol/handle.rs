//! `Agent-Reach-Delegation`: the handle by which an agent tells its own sidecar which call it is
//! serving. It holds the context, the trace and the depth itself, so that those continue however
//! long ago the call ended. Only its secret grants anything.

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use http::HeaderValue;

use super::{ContextId, TraceId, Traceparent, ids::ascii, lineage::CallId};

/// Names a delegation at the sidecar that holds it.
pub type Secret = [u8; 16];

/// In bytes, with a secret.
const LONGEST: usize = 71;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Handle {
    /// Where the call is in its sidecar's table.
    pub index: u32,
    pub call: CallId,
    pub depth: u16,
    pub context: ContextId,
    pub trace: Traceparent,
    pub secret: Option<Secret>,
}

impl Handle {
    pub fn header(&self) -> HeaderValue {
        let parts: [&[u8]; 8] = [
            &self.call.0.to_be_bytes(),
            &self.index.to_be_bytes(),
            &self.depth.to_be_bytes(),
            &self.context.bytes(),
            &self.trace.trace.0,
            &self.trace.span,
            &[self.trace.sampled.into()],
            self.secret.as_ref().map_or(&[], |secret| secret),
        ];
        let (mut bytes, mut length, mut text) = ([0; LONGEST], 0, [0; 2 * LONGEST]);
        for part in parts {
            bytes[length..length + part.len()].copy_from_slice(part);
            length += part.len();
        }
        let written = BASE64.encode_slice(&bytes[..length], &mut text).unwrap_or_default();
        ascii(&text[..written])
    }

    pub fn parse(text: &[u8]) -> Option<Self> {
        fn take<const N: usize>(rest: &mut &[u8]) -> Option<[u8; N]> {
            rest.split_off(..N)?.try_into().ok()
        }
        let mut bytes = [0; 2 * LONGEST];
        let length = BASE64.decode_slice(text, &mut bytes).ok()?;
        let rest = &mut &bytes[..length];
        Some(Self {
            call: CallId(u64::from_be_bytes(take(rest)?)),
            index: u32::from_be_bytes(take(rest)?),
            depth: u16::from_be_bytes(take(rest)?).max(1),
            context: ContextId::of_bytes(take(rest)?),
            trace: Traceparent {
                trace: TraceId(take(rest)?),
                span: take(rest)?,
                sampled: take(rest)? == [1],
            },
            secret: if rest.is_empty() { None } else { Some((*rest).try_into().ok()?) },
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handle_reads_back_whole_or_not_at_all() {
        let (context, trace) = (ContextId::generate(), Traceparent::new(TraceId::generate(), true));
        for secret in [None, Some([7; 16])] {
            let handle = Handle { index: 9, call: CallId(3), depth: 2, context, trace, secret };
            let text = handle.header().as_bytes().to_vec();
            assert!(Handle::parse(&text) == Some(handle) && text.len() < 100);
            for other in [&text[..text.len() - 4], &[&text[..], b"AAAA"].concat(), &text.repeat(9)]
            {
                assert!(Handle::parse(other).is_none());
            }
        }
    }
}
