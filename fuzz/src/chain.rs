//! Whatever a delegation token says, each hop's signature would cover all that is read up to it.
//! A lineage, an initiator, a handle and baggage read the same when they are written again.

use http::{HeaderMap, HeaderValue};

use crate::protocol::{
    baggage::{self, BAGGAGE},
    delegation::{Delegation, MOST_HOPS, Token},
    handle::Handle,
    lineage::Lineage,
    stop::Initiator,
};

fn check_token(text: &[u8]) {
    let Token { origin, hops } = match Token::parse(text) {
        Ok(token) => token,
        Err(problem) => return assert!(problem.detail.len() < 256, "a refusal repeats the token"),
    };
    assert!((1..=MOST_HOPS).contains(&hops.len()));
    let mut from = &origin.agent;
    for (index, hop) in hops.iter().enumerate() {
        assert_eq!(hop.from, *from);
        from = &hop.to;
        drop(hop.proof());
        let message = hop.message();
        let signed = message.strip_prefix(b"agent-reach delegation\n").unwrap();
        assert!(text.starts_with(signed));
        let signed = [signed, b" x"].concat();
        if let Ok(covered) = Token::parse(&signed) {
            assert_eq!((&covered.origin, covered.hops.len()), (&origin, index + 1));
            assert_eq!(covered.hops[index].to, hop.to);
        } else {
            assert!(signed.len() > text.len(), "what a hop signs is no token");
        }
    }
    let is_token = origin.claims.is_some();
    let delegation = Delegation::new(origin.claims, vec![origin.agent], true);
    assert_ne!(delegation.subject().unwrap().contains_key("agent"), is_token);
}

pub fn check(text: &[u8]) {
    check_token(text);
    if let Some(handle) = Handle::parse(text) {
        assert!(Handle::parse(handle.header().as_bytes()) == Some(handle));
    }
    if let Ok(initiator) = String::from_utf8_lossy(text).parse::<Initiator>() {
        assert_eq!(initiator.to_string().parse(), Ok(initiator));
    }
    let Ok(header) = HeaderValue::from_bytes(text) else { return };
    if let Ok(lineage) = Lineage::read(&header) {
        assert_eq!(Lineage::read(&lineage.header()).unwrap(), lineage);
    }
    let mut fields = HeaderMap::from_iter([(BAGGAGE, header)]);
    baggage::take_handles(&mut fields);
    baggage::put_handle(&mut fields, &HeaderValue::from_static("own"));
    assert_eq!(baggage::take_handles(&mut fields), [b"own"]);
}
