//! What a reply is taken apart into.

/// A piece of a reply. Neighbours of one kind join up, and no text is empty.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Part {
    /// More of what the model thinks before it answers.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// The start of a call.
    Call {
        /// The tool's name, as the model wrote it. Without a grammar, no tool need have it.
        name: String,
    },
    /// More of the last call's arguments, which join up to a JSON object.
    Arguments(String),
    /// The last call turned out broken or cut off. It is withdrawn, and this is all of its text.
    Malformed(String),
}

impl Part {
    /// Adds it to `parts`, as more of the last one if that is of its kind.
    pub fn add_to(self, parts: &mut Vec<Self>) {
        match (parts.last_mut(), self) {
            (Some(Self::Reasoning(text)), Self::Reasoning(more))
            | (Some(Self::Text(text)), Self::Text(more))
            | (Some(Self::Arguments(text)), Self::Arguments(more)) => *text += &more,
            (_, part) => parts.push(part),
        }
    }
}
