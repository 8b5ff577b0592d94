//! What one reply may hold, which its parser and its grammar agree on.

use super::reasoning::Reasoning;
use crate::model::text::tool::Tool;

#[derive(Debug)]
pub(crate) struct Layout {
    pub(crate) reasoning: Option<&'static Reasoning>,
    pub(crate) start: Start,
    /// What the reply may call.
    pub(crate) tools: Vec<Tool>,
    /// Whether a grammar holds the answer. All of it is text then, whatever it spells.
    pub(crate) has_output: bool,
    /// The markers that are special tokens. The others are found in the text.
    pub(crate) special_markers: Vec<(u32, &'static str)>,
}

/// Where the prompt leaves off.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Start {
    /// The model may reason, or answer at once.
    Turn,
    /// The reasoning has been opened.
    Reasoning,
    /// The caller has written the first of the reasoning.
    MoreReasoning,
    /// The reasoning is over.
    Answer,
}

impl Layout {
    /// The special token that `marker` is, if any.
    pub(super) fn token_of(&self, marker: &str) -> Option<u32> {
        let found = self.special_markers.iter().find(|(_, it)| *it == marker);
        found.map(|(token, _)| *token)
    }

    pub(super) fn tool(&self, name: &str) -> Option<&Tool> {
        self.tools.iter().find(|tool| tool.name == name)
    }
}
