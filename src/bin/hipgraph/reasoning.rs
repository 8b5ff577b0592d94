//! How the commands show a reply's reasoning: between `<think>` tags, whatever the model's markers.

use hipgraph::model::{Message, Part};

/// Turns the parts of a reply into the text to print, and keeps them for the chat's history.
#[derive(Default)]
pub struct Showing {
    hides_reasoning: bool,
    /// Whether the last text was reasoning.
    is_in_tags: bool,
    reasoning: String,
    answer: String,
}

impl Showing {
    pub fn only_the_answer() -> Self {
        Self {
            hides_reasoning: true,
            ..Self::default()
        }
    }

    pub fn text_of(&mut self, parts: Vec<Part>) -> String {
        let mut shown = String::new();
        for part in parts {
            let (text, kept, is_reasoning) = match part {
                Part::Reasoning(text) if !self.hides_reasoning => (text, &mut self.reasoning, true),
                Part::Text(text) => (text, &mut self.answer, false),
                // The commands offer no tools, so there are no calls.
                _ => continue,
            };
            shown += match (self.is_in_tags, is_reasoning) {
                (false, true) => "<think>\n",
                (true, false) => "\n</think>\n\n",
                _ => "",
            };
            self.is_in_tags = is_reasoning;
            shown += &text;
            *kept += &text;
        }
        shown
    }

    pub fn into_message(self) -> Message {
        Message::assistant(self.answer).with_reasoning(self.reasoning)
    }
}
