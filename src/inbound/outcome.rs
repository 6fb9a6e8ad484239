//! Decides what an agent's answer means for its call's key.

use http::{header, response};
use url::Url;

use crate::{
    adapters::Conclusion,
    protocol::{RetryOn, headers},
    store::{Answer, Outcome},
};

/// `answer` is there if it can be kept, and `target` is the call's own.
pub fn of(
    head: &response::Parts,
    answer: Option<Answer>,
    conclusion: Conclusion,
    retry_on: &[RetryOn],
    target: &str,
) -> Outcome {
    let status = head.status.as_u16();
    let is_declined = retry_on.contains(&RetryOn::Status(status))
        || conclusion == Conclusion::NothingHappened
        || (conclusion == Conclusion::ToolError && retry_on.contains(&RetryOn::ToolError));
    match leads_elsewhere(head, target) {
        Some(true) => {
            let bodiless = || {
                let mut headers = head.headers.clone();
                headers::forget_bytes(&mut headers);
                Answer { status: head.status, headers, ..Answer::default() }
            };
            // It is kept for as long as a key, and outside `store.budget`.
            let short = answer.filter(|answer| answer.body.len() <= 1024);
            Outcome::Redirected(short.unwrap_or_else(bodiless))
        }
        Some(false) => Outcome::Declined { status, answer },
        None if is_declined => Outcome::Declined { status, answer },
        None if conclusion == Conclusion::Missing && head.status.is_success() => Outcome::Unknown,
        None => Outcome::Answered { status, answer },
    }
}

/// For a 307 or 308 to the agent itself: whether it names another target than this one.
fn leads_elsewhere(head: &response::Parts, target: &str) -> Option<bool> {
    let location = headers::text(&head.headers, &header::LOCATION);
    let location = location.filter(|_| matches!(head.status.as_u16(), 307 | 308))?;
    let here = Url::parse(&format!("http://agent.invalid{target}")).ok()?;
    let there = here.join(location).ok().filter(|there| there.origin() == here.origin())?;
    Some((there.path(), there.query()) != (here.path(), here.query()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_the_profile_or_the_protocol_names_frees_a_key() {
        use Conclusion::*;
        for (status, location, conclusion, retry_on, expected) in [
            (503, "", Result, vec![], "Answered"),
            (503, "", Result, vec![RetryOn::Status(503)], "Declined"),
            (200, "", ToolError, vec![RetryOn::Status(503)], "Answered"),
            (200, "", ToolError, vec![RetryOn::ToolError], "Declined"),
            (200, "", NothingHappened, vec![], "Declined"),
            (200, "", Missing, vec![], "Unknown"),
            (307, "/pay/", Result, vec![], "Redirected"),
            (308, "v2/pay", Result, vec![], "Redirected"),
            (307, "/pay", Result, vec![], "Declined"),
            (307, "//elsewhere.test/pay", Result, vec![], "Answered"),
            (303, "/receipt", Result, vec![], "Answered"),
        ] {
            let head = http::Response::builder().status(status).header("location", location);
            let outcome =
                of(&head.body(()).unwrap().into_parts().0, None, conclusion, &retry_on, "/pay");
            assert!(
                format!("{outcome:?}").starts_with(expected),
                "{status} {location}: {outcome:?}"
            );
        }
    }
}
