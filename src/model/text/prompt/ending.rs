//! How a prompt ends: where the template has left off, and what is written after that.

use crate::model::text::chat::{Message, Tail};
use crate::model::text::syntax::{Reasoning, Start, harmony};

/// What the reply is to go on from.
pub(super) struct Wishes<'a> {
    /// The message that it continues.
    pub(super) begun: Option<&'a Message>,
    pub(super) skips_reasoning: bool,
    pub(super) may_call: bool,
}

/// What to add to the `prompt` that the template has written, and where the reply then starts.
pub(super) fn ending(
    prompt: &str,
    reasoning: Option<&Reasoning>,
    wishes: &Wishes<'_>,
) -> (Vec<Tail>, Start) {
    let (thought, text) = wishes
        .begun
        .map_or(("", ""), |it| (&it.reasoning, &it.text));
    let written = Tail::Callers(text.into());
    let Some(reasoning) = reasoning.filter(|it| !it.is_closed_by(prompt)) else {
        return (vec![written], Start::Answer);
    };
    let mut tail = Vec::new();
    let line_feed = if reasoning.gap.is_empty() { "" } else { "\n" };
    let mut is_open = reasoning.is_opened_by(prompt);
    // Some callers write the reasoning's markers in the text.
    let marked = text.trim_start().strip_prefix(reasoning.opener);
    if let Some(rest) = marked.filter(|_| reasoning.control.is_empty() && thought.is_empty()) {
        let start = if rest.contains(reasoning.closer) {
            Start::Answer
        } else {
            Start::MoreReasoning
        };
        let text = if is_open { rest.trim_start() } else { text };
        return (vec![Tail::Callers(text.into())], start);
    }

    // gpt-oss has no switch. Its calls are no part of the answer, so they need an empty analysis.
    let needs_empty = reasoning.is_harmony() && wishes.skips_reasoning && wishes.may_call;
    if !is_open && (!thought.is_empty() || needs_empty) {
        tail.extend([reasoning.opener, reasoning.label, line_feed].map(Tail::Ours));
        is_open = true;
    }
    tail.push(Tail::Callers(thought.into()));
    if text.is_empty() && !wishes.skips_reasoning {
        let start = match is_open {
            true if thought.is_empty() => Start::Reasoning,
            true => Start::MoreReasoning,
            false => Start::Turn,
        };
        return (tail, start);
    }

    if is_open && reasoning.is_harmony() {
        tail.extend([reasoning.closer, harmony::NEXT_MESSAGE].map(Tail::Ours));
    } else if is_open {
        tail.extend([line_feed, reasoning.closer, reasoning.gap].map(Tail::Ours));
    }
    // A model that the prompt has not stopped from reasoning may still do so.
    let is_turn = text.is_empty()
        && if reasoning.is_harmony() {
            wishes.may_call
        } else {
            !is_open
        };
    if is_turn {
        return (tail, Start::Turn);
    }
    tail.extend(reasoning.is_harmony().then_some(Tail::Ours(harmony::FINAL)));
    tail.push(written);
    (tail, Start::Answer)
}
