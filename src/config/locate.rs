//! Finds a value again in the text that it was read from. The tree that serde makes of the text has
//! lost lines and spellings, so they are read from a parser's events.

use serde_saphyr::granit_parser::{Event, Parser, Span};

use super::shape::fold;

/// The line of the key or list item at `path`, else of the nearest one that encloses it.
pub fn line(text: &str, path: &[String]) -> Option<usize> {
    let mut line = None;
    descend(text, path, |span| line = Some(span.start.line()));
    line
}

/// A scalar as it was typed: `1.10`, not the number 1.1.
pub fn spelling(text: &str, path: &[String]) -> Option<String> {
    match descend(text, path, drop)? {
        Event::Scalar(typed, ..) => Some(typed.into_owned()),
        _ => None,
    }
}

/// The event that begins the value at `path`. `passed` gets each key or list item on the way.
fn descend<'t>(text: &'t str, path: &[String], mut passed: impl FnMut(Span)) -> Option<Event<'t>> {
    let mut depth = 0;
    let nodes = Parser::new_from_str(text).map_while(Result::ok).filter_map(|(event, span)| {
        let own = depth;
        match event {
            Event::MappingStart(..) | Event::SequenceStart(..) => depth += 1,
            Event::MappingEnd | Event::SequenceEnd => depth -= 1,
            _ => {}
        }
        event.is_node().then_some(Node { depth: own, event, span })
    });
    let (mut nodes, mut at) = (nodes.collect::<Vec<_>>(), 0);
    for step in path {
        let parent = nodes.get(at)?;
        let within = (at + 1..nodes.len()).take_while(|&i| nodes[i].depth > parent.depth);
        let mut children = within.filter(|&i| nodes[i].depth == parent.depth + 1);
        let is_step = |&i: &usize| matches!(&nodes[i].event, Event::Scalar(key, ..) if fold(key) == fold(step));
        let (entry, value) = match parent.event {
            Event::SequenceStart(..) => {
                children.nth(step.parse().ok()?).map(|item| (item, item))?
            }
            _ => children.step_by(2).find(is_step).map(|key| (key, key + 1))?,
        };
        passed(nodes[entry].span);
        at = match nodes.get(value)?.event {
            Event::Alias(id) => nodes.iter().position(|node| node.event.anchor_id() == Some(id))?,
            _ => value,
        };
    }
    nodes.drain(at..).next().map(|node| node.event)
}

struct Node<'t> {
    depth: i32,
    event: Event<'t>,
    span: Span,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_found_through_lists_aliases_and_other_spellings() {
        let text = "x: &shared\n  v: 1.10\nv: v\nList:\n# first\n- [v, {v: 1}]\n- {k: v,\n   v: 2.50}\n\
                    same-as: *shared";
        let found = |path: &str| {
            let path: Vec<_> = path.split('.').map(str::to_owned).collect();
            (line(text, &path), spelling(text, &path))
        };
        assert_eq!(found("list.1.v"), (Some(8), Some("2.50".to_owned())));
        assert_eq!(found("same_as.v"), (Some(2), Some("1.10".to_owned())));
        assert_eq!(found("list.1.absent"), (Some(7), None));
        assert_eq!(found("list.2"), (Some(4), None));
        assert_eq!(found("absent"), (None, None));
    }
}
