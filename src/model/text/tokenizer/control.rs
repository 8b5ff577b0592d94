//! Decides which text of a conversation may become a control token: only what the template writes.
//!
//! A template's output is one string, which does not say where the messages are. So it is also
//! rendered with a *mask*, a private-use character, in place of each character of the caller's that
//! could be part of a control token. The control tokens of that rendering are the template's own.
//! If the plain rendering has the same ones, as in any ordinary chat, it is used as it is. If not,
//! the masked one is split at its control tokens, and the masks are taken off the text in between.

use std::cell::LazyCell;
use std::collections::{BTreeSet, HashMap, HashSet};

use tokenizers::{Model, OffsetReferential, OffsetType, PreTokenizedString, PreTokenizer, Token};

use super::Tokenizer;
use crate::model::error::Result;
use crate::model::text::chat::{ChatTemplate, Conversation, Message, Text};

/// Unicode's two planes of private-use characters.
const MASKS: std::ops::RangeInclusive<char> = '\u{f0000}'..='\u{10ffff}';
/// The length of a mask as `tojson(ensure_ascii=true)` writes it: `\udb80\udc00`.
const ESCAPE_BYTES: usize = 12;
/// Bounds the work on a vocabulary with absurdly long control tokens.
const MAX_MARKER_CHARS: usize = 64;

/// The tokens that give a conversation its structure.
pub(super) struct ControlTokens {
    ids: HashSet<u32>,
    /// In order, and without those that start with another.
    spellings: Vec<String>,
    /// The first character of each.
    openers: BTreeSet<char>,
    /// What is left of each without its first characters, for any number of those.
    tails: BTreeSet<String>,
    /// Whether some are matched after normalisation, which makes ASCII of `＜` and others.
    are_normalized: bool,
}

/// Which characters of the caller's text get a mask.
#[derive(Clone, Copy, PartialEq)]
enum Masking {
    /// The first of each control token that it spells. The template sees all else as it is.
    Spellings,
    /// All that could be part of a control token, however the template cuts and joins the text.
    Thorough,
}

impl ControlTokens {
    /// The special tokens, and the added tokens that end a reply or that `template` puts between
    /// turns. Some models, such as DeepSeek's, do not mark those as special.
    /// A chat that `uses_tools` also has those around tools, calls and results.
    fn find(tokenizer: &Tokenizer, template: &ChatTemplate, uses_tools: bool) -> Self {
        let turns = [
            Message::user("a"),
            Message::assistant("b"),
            Message::user("c"),
        ];
        let with_system = [&[Message::system("d")], &turns[..]].concat();
        let between_turns = LazyCell::new(|| {
            let render = |messages| template.render(&Conversation::history(messages)).ok();
            let mut text =
                String::from_iter([&turns[..], &with_system].into_iter().filter_map(render));
            text.extend(template.reasoning.iter().flat_map(|it| it.control).copied());
            if uses_tools {
                let support = template.tool_support();
                // The sample ends with a reply's start, which may open its reasoning.
                text += &support
                    .sample
                    .replace("<think>", "")
                    .replace("</think>", "");
                text.extend(support.format.iter().flat_map(|it| it.markers()));
            }
            text
        });
        // White space and plain words are added tokens in some vocabularies.
        let is_marker = |text: &str| {
            text.starts_with(|c: char| !c.is_alphanumeric() && !c.is_whitespace())
                && (text.contains(char::is_alphabetic) || text.starts_with("<|"))
                && between_turns.contains(text)
        };
        let added = tokenizer.inner.get_added_vocabulary();
        let control = (added.get_added_tokens_decoder().iter()).filter(|(id, token)| {
            token.special || tokenizer.end_tokens.contains(id) || is_marker(&token.content)
        });

        let mut spellings = Vec::from_iter(control.clone().map(|(_, it)| it.content.clone()));
        let tails = spellings.iter().flat_map(|it| {
            let starts = it.char_indices().skip(1).take(MAX_MARKER_CHARS);
            starts.map(|(at, _)| it[at..].chars().take(MAX_MARKER_CHARS).collect())
        });
        let tails = tails.collect();
        spellings.sort();
        spellings.dedup_by(|later, earlier| later.starts_with(&**earlier));
        Self {
            ids: control.clone().map(|(id, _)| *id).collect(),
            openers: spellings.iter().flat_map(|it| it.chars().next()).collect(),
            spellings,
            tails,
            are_normalized: tokenizer.inner.get_normalizer().is_some()
                && control.into_iter().any(|(_, token)| token.normalized),
        }
    }

    fn starts(&self, text: &str) -> bool {
        let after = self.spellings.partition_point(|it| **it <= *text);
        (self.spellings[..after].last()).is_some_and(|it| text.starts_with(it))
    }

    /// Whether `text` could go on with a control token that the template has begun, as a name does
    /// in `'<|' + name + '|>'`.
    fn continues(&self, text: &str) -> bool {
        let head: String = text.chars().take(MAX_MARKER_CHARS).collect();
        let mut prefixes = head.char_indices().map(|(at, _)| &head[..at]);
        let next = self.tails.range(head.clone()..).next();
        next.is_some_and(|it| it.starts_with(&head)) || prefixes.any(|it| self.tails.contains(it))
    }

    /// Whether the character at the start of `rest` gets a mask.
    fn masks(&self, masking: Masking, letter: char, rest: &str) -> bool {
        let is_opener = self.openers.contains(&letter);
        match masking {
            Masking::Spellings => is_opener && self.starts(rest),
            Masking::Thorough => is_opener || (self.are_normalized && !letter.is_ascii()),
        }
    }
}

/// A prompt in which some characters are masked, split at its added tokens.
struct Rendering {
    text: String,
    splits: PreTokenizedString,
    /// The character behind each mask.
    hidden: HashMap<char, char>,
}

impl Tokenizer {
    /// The tokens of `conversation`, of which `template` has made `plain`.
    pub(in crate::model::text) fn encode_conversation(
        &self,
        template: &ChatTemplate,
        conversation: &Conversation,
        plain: String,
    ) -> Result<Vec<u32>> {
        self.check_size(&plain)?;
        let uses_tools = conversation.uses_tools();
        let find = || ControlTokens::find(self, template, uses_tools);
        let control = self.control[usize::from(uses_tools)].get_or_init(find);
        let masked = |masking| self.render_masked(control, masking, template, conversation);
        let plain = self.split(plain, HashMap::new());
        let Some(thorough) = masked(Masking::Thorough)? else {
            return self.tokenize(control, plain);
        };
        // Masks also hide what a template looks for, such as `</think>`, so the fewest are best.
        let own = thorough.control_tokens(control);
        if plain.control_tokens(control) == own {
            return self.tokenize(control, plain);
        }
        let light = masked(Masking::Spellings)?.filter(|it| it.control_tokens(control) == own);
        let chosen = light.unwrap_or(thorough);
        let unmasked = chosen.text.chars().map(|it| unmask(&chosen.hidden, it));
        self.check_size(&String::from_iter(unmasked))?;
        self.tokenize(control, chosen)
    }

    /// Gives `None` if nothing needs a mask.
    fn render_masked(
        &self,
        control: &ControlTokens,
        masking: Masking,
        template: &ChatTemplate,
        conversation: &Conversation,
    ) -> Result<Option<Rendering>> {
        let mut taken = HashSet::new();
        conversation.map_text(&mut |_, text| {
            taken.extend(text.chars().filter(|it| MASKS.contains(it)));
            taken.extend(json_escapes(text).map(|(_, it)| it));
            String::new()
        });
        let mut free = MASKS.filter(|it| !taken.contains(it));
        let mut masks = HashMap::new();
        let masked = conversation.map_text(&mut |kind, text| {
            // Only a message's start is masked for that: a variable's may choose a branch.
            let trimmed = text.trim_start();
            let seam = (masking == Masking::Thorough && kind == Text::Message)
                .then(|| text.len() - trimmed.len())
                .filter(|_| control.continues(trimmed.trim_end()));
            let mask = |(at, letter)| {
                if seam != Some(at) && !control.masks(masking, letter, &text[at..]) {
                    return letter;
                }
                (masks.entry(letter).or_insert_with(|| free.next())).unwrap_or(letter)
            };
            text.char_indices().map(mask).collect()
        });
        if masks.is_empty() {
            return Ok(None);
        }
        let hidden: Option<_> = masks
            .iter()
            .map(|(it, mask)| Some(((*mask)?, *it)))
            .collect();
        let hidden = hidden
            .ok_or_else(|| template.failed("the messages use every private-use character"))?;
        let text = mend_json_escapes(&template.render(&masked)?, &hidden);
        Ok(Some(self.split(text, hidden)))
    }

    fn split(&self, text: String, hidden: HashMap<char, char>) -> Rendering {
        let added = self.inner.get_added_vocabulary();
        let splits = added.extract_and_normalize(self.inner.get_normalizer(), &text);
        Rendering {
            text,
            splits,
            hidden,
        }
    }

    /// The rest of the `tokenizers` crate's pipeline. It adds no begin token: the template does.
    fn tokenize(&self, control: &ControlTokens, rendering: Rendering) -> Result<Vec<u32>> {
        let Rendering {
            mut splits, hidden, ..
        } = rendering;
        let encode = || {
            if !hidden.is_empty() {
                splits.normalize(|text| {
                    text.map(|it| unmask(&hidden, it));
                    Ok(())
                })?;
            }
            if let Some(pre_tokenizer) = self.inner.get_pre_tokenizer() {
                pre_tokenizer.pre_tokenize(&mut splits)?;
            }
            splits.tokenize(|word| plain_tokens(self.inner.get_model(), control, word.get()))?;
            splits.into_encoding(None, 0, OffsetType::None)
        };
        self.checked_ids(encode())
    }
}

impl Rendering {
    fn control_tokens(&self, control: &ControlTokens) -> Vec<u32> {
        let splits = (self.splits).get_splits(OffsetReferential::Normalized, OffsetType::None);
        let ids = splits
            .iter()
            .flat_map(|(.., tokens)| tokens.iter().flatten());
        (ids.map(|token| token.id)
            .filter(|id| control.ids.contains(id)))
        .collect()
    }
}

fn unmask(hidden: &HashMap<char, char>, letter: char) -> char {
    *hidden.get(&letter).unwrap_or(&letter)
}

/// Where `text` has a JSON escape that could be a mask's, and its character.
fn json_escapes(text: &str) -> impl Iterator<Item = (usize, char)> {
    text.match_indices("\\udb").filter_map(|(at, _)| {
        let escape = text.get(at..at + ESCAPE_BYTES)?;
        Some((at, serde_json::from_str(&format!("\"{escape}\"")).ok()?))
    })
}

/// Where the template has escaped a mask, puts what it would have written for the hidden character:
/// that character's own escape, or if it is ASCII the character, which keeps its mask.
fn mend_json_escapes(text: &str, hidden: &HashMap<char, char>) -> String {
    let mut mended = String::new();
    let mut copied = 0;
    for (at, mask) in json_escapes(text) {
        let Some(letter) = hidden.get(&mask) else {
            continue;
        };
        mended += &text[copied..at];
        copied = at + ESCAPE_BYTES;
        if letter.is_ascii() {
            mended.push(mask);
        } else {
            for unit in letter.encode_utf16(&mut [0; 2]) {
                mended += &format!("\\u{unit:04x}");
            }
        }
    }
    mended + &text[copied..]
}

/// The tokens of `word`. If a vocabulary's merges spell a control token, it gets that of each letter.
fn plain_tokens(
    model: &impl Model,
    control: &ControlTokens,
    word: &str,
) -> tokenizers::Result<Vec<Token>> {
    let mut tokens = Vec::new();
    for token in model.tokenize(word)? {
        // The token for an unknown character is special too, but is not spelt in the word.
        if control.ids.contains(&token.id) && word.contains(&token.value) {
            for letter in token.value.chars() {
                tokens.extend(model.tokenize(&letter.to_string())?);
            }
        } else {
            tokens.push(token);
        }
    }
    Ok(tokens)
}
