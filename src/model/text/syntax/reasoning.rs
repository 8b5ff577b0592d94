//! How a model sets its reasoning apart from its answer.

/// The markers around a model's reasoning.
#[derive(Debug, PartialEq)]
pub(crate) struct Reasoning {
    pub(crate) opener: &'static str,
    /// The word after the opener.
    pub(crate) label: &'static str,
    pub(crate) closer: &'static str,
    /// The line feeds between the closer and the answer.
    pub(crate) gap: &'static str,
    /// What the model puts around an answer that follows reasoning.
    pub(super) answer_tags: Option<[&'static str; 2]>,
    /// The markers that a message may not spell. It may spell `<think>`, to repeat a reply.
    pub(crate) control: &'static [&'static str],
}

impl Reasoning {
    /// gpt-oss's. Reasoning is one of several messages, which `formats::harmony` reads.
    pub(crate) const HARMONY: Self = Self {
        opener: "<|channel|>",
        label: "analysis<|message|>",
        closer: "<|end|>",
        gap: "",
        answer_tags: None,
        control: &[
            "<|start|>",
            "<|channel|>",
            "<|constrain|>",
            "<|message|>",
            "<|end|>",
            "<|call|>",
            "<|return|>",
        ],
    };
    const GEMMA: Self = Self {
        opener: "<|channel>",
        label: "thought\n",
        closer: "<channel|>",
        gap: "",
        answer_tags: None,
        control: &["<|channel>", "<channel|>"],
    };
    const MISTRAL: Self = Self {
        opener: "[THINK]",
        label: "",
        closer: "[/THINK]",
        gap: "",
        answer_tags: None,
        control: &["[THINK]", "[/THINK]"],
    };
    const THINK: Self = Self {
        opener: "<think>",
        label: "",
        closer: "</think>",
        gap: "\n\n",
        answer_tags: None,
        control: &[],
    };
    const GRANITE: Self = Self {
        answer_tags: Some(["<response>", "</response>"]),
        ..Self::THINK
    };

    /// The kind that a template's `source` mentions.
    pub(crate) fn of_template(source: &str) -> Option<&'static Self> {
        if Self::HARMONY.control[..2]
            .iter()
            .all(|it| source.contains(it))
            && source.contains("analysis")
        {
            return Some(&Self::HARMONY);
        }
        if source.contains("<think>") && source.contains("<response>") {
            return Some(&Self::GRANITE);
        }
        let kinds = [&Self::GEMMA, &Self::MISTRAL, &Self::THINK];
        kinds
            .into_iter()
            .find(|it| source.contains(it.opener) || source.contains(it.closer))
    }

    pub(crate) fn is_harmony(&self) -> bool {
        self.opener == Self::HARMONY.opener
    }

    /// Whether `prompt` ends with the start of the reasoning.
    pub(crate) fn is_opened_by(&self, prompt: &str) -> bool {
        let before_label = prompt.trim_end().strip_suffix(self.label.trim_end());
        before_label.is_some_and(|it| it.ends_with(self.opener))
    }

    /// Whether `prompt` ends with the end of the reasoning.
    pub(crate) fn is_closed_by(&self, prompt: &str) -> bool {
        !self.is_harmony() && prompt.trim_end().ends_with(self.closer)
    }
}
