//! The first event of MCP's older transport, whose data is the address to post messages to. Any
//! stream of events may be such a one, so nothing is held back until that event has been named.

use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};

use crate::transport::{Body, BoxError};

/// The event comes first, after a comment or two at most.
const LATEST: usize = 8 << 10;

/// `body`, with what `translate` makes of the address.
pub fn translated(body: Body, translate: impl Fn(&str) -> String + Send + 'static) -> Body {
    let pass = |(mut body, mut search, translate): (Body, Option<Search>, _)| async move {
        let frame = body.frame().await.transpose()?.map(|frame| {
            frame.map_data(|data| match search.take() {
                Some(searching) => {
                    let out;
                    (out, search) = searching.push(&data, &translate);
                    Bytes::from(out)
                }
                None => data,
            })
        });
        Ok::<Option<(Frame<Bytes>, _)>, BoxError>(
            frame.map(|frame| (frame, (body, search, translate))),
        )
    };
    Body::wrap(StreamBody::new(stream::try_unfold(
        (body, Some(Search::default()), translate),
        pass,
    )))
}

#[derive(Default)]
struct Search {
    line: Vec<u8>,
    /// The event has been named, so `line` is held back.
    is_named: bool,
    bytes_read: usize,
}

impl Search {
    /// What to pass on, and the search unless it is over.
    fn push(
        mut self,
        chunk: &[u8],
        translate: &impl Fn(&str) -> String,
    ) -> (Vec<u8>, Option<Self>) {
        let mut out = Vec::new();
        for (index, &byte) in chunk.iter().enumerate() {
            self.bytes_read += 1;
            let ends_line = matches!(byte, b'\r' | b'\n');
            if self.bytes_read > LATEST
                || (self.line.starts_with(b"data:") && (ends_line || !self.is_named))
            {
                match value(&self.line, "data").filter(|_| ends_line) {
                    _ if !self.is_named => {}
                    Some(address) => out.extend(format!("data: {}", translate(address)).bytes()),
                    None => out.append(&mut self.line),
                }
                out.extend_from_slice(&chunk[index..]);
                return (out, None);
            }
            if ends_line {
                let line = std::mem::take(&mut self.line);
                out.extend(line.iter().filter(|_| self.is_named));
                self.is_named |= value(&line, "event") == Some("endpoint");
            } else {
                self.line.push(byte);
            }
            out.extend((ends_line || !self.is_named).then_some(byte));
        }
        (out, Some(self))
    }
}

fn value<'l>(line: &'l [u8], field: &str) -> Option<&'l str> {
    Some(str::from_utf8(line).ok()?.strip_prefix(field)?.strip_prefix(':')?.trim())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn passed(text: &str, size: usize) -> String {
        let (mut out, mut search) = (Vec::new(), Some(Search::default()));
        for chunk in text.as_bytes().chunks(size) {
            let more;
            (more, search) = match search {
                Some(search) => search.push(chunk, &|path: &str| format!("/a{path}")),
                None => (chunk.to_vec(), None),
            };
            out.extend(more);
        }
        String::from_utf8(out).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_the_first_address_changes(end in prop::sample::select(vec!["\n", "\r\n", "\r"]), size in 1..30usize) {
            let text = ": hi\n\nevent:endpoint\nid: 1\ndata: /m\n\nevent: endpoint\ndata: /n\n\n".replace('\n', end);
            prop_assert_eq!(passed(&text, size), text.replace("/m", "/a/m"));
        }

        #[test]
        fn nothing_of_another_stream_is_held_back(text in "(event: end|data: /m|[a-z:]|\n){0,9}", size in 1..30usize) {
            prop_assert_eq!(passed(&text, size), text);
        }
    }
}
