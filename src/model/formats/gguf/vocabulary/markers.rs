//! Markers: the tokens, such as `<|im_end|>`, that give a prompt its structure or end a reply.
//!
//! Converters often give them the wrong type, and a file names only some of those that end a reply.
//! So, as in llama.cpp, they are also known by their spelling and by the roles that the file names.

use std::collections::{HashMap, HashSet};

use super::{Kind, MERGES, Piece};
use crate::model::formats::gguf::Metadata;
use crate::model::formats::json::Size;

/// The roles and the spellings of the markers that end a reply. `fim` is fill-in-the-middle.
const END_ROLES: [&str; 6] = ["eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"];
#[rustfmt::skip]
const END_SPELLINGS: &[&str] = &[
    // The end of a text.
    "</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>",
    // The end of a turn.
    "<|end|>", "<|eot|>", "<|eot_id|>", "<|im_end|>", "<|ifm|im_end|>", "<|return|>", "<|flush|>",
    "<EOT>", "_<EOT>", "[EOT]", "[e~[", "<turn|>", "<end_of_turn>", "<end_of_utterance>",
    // A tool's turn.
    "<|eom_id|>", "<|call|>", "<|calls|>", "<|tool_response>",
    // Padding, or the start of another repository or file.
    "<PAD>", "[PAD]", "<fim-pad>", "<fim_pad>", "<|fim_pad|>",
    "<REPO>", "<reponame>", "<fim-repo>", "<|fim_repo|>", "<|repo_name|>",
    "<|file_sep|>", "<|plamo:file_separator|>",
];

/// The roles and the spellings of the other markers. Any `<|name|>` is one too.
const OTHER_ROLES: [&str; 5] = ["bos", "unknown", "fim_pre", "fim_suf", "fim_mid"];
#[rustfmt::skip]
const OTHER_SPELLINGS: &[&str] = &[
    "<s>", "<bos>", "<start_of_turn>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]",
    "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_CALLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]",
    "<PRE>", "▁<PRE>", "<fim-prefix>", "<fim_prefix>",
    "<SUF>", "▁<SUF>", "<fim-suffix>", "<fim_suffix>",
    "<MID>", "▁<MID>", "<fim-middle>", "<fim_middle>",
];

/// Every spelling above has one of these.
const OPENING: [char; 2] = ['<', '['];

/// The id of the token that has a role such as `eos`.
pub(crate) fn id_of(metadata: &Metadata, pieces: &[Piece], role: &str) -> Option<usize> {
    let key = format!("tokenizer.ggml.{role}_token_id");
    let named = metadata.settings.parse_key(&key).ok().flatten();
    // Some files write -1 for none. One without a vocabulary may still name its end token.
    (named.map(|Size(id)| id))
        .filter(|&id| id < pieces.len() || pieces.is_empty())
        .or_else(|| default_id(metadata, pieces, role))
}

/// The numbers are llama.cpp's. Its 11 suits Falcon, and is a comma in Llama 3 and Qwen. So the
/// usual markers go first, and a comma never ends a reply.
fn default_id(metadata: &Metadata, pieces: &[Piece], role: &str) -> Option<usize> {
    let spelt = |spellings: &[&str]| {
        let is_it = |it: &Piece| it.kind == Kind::Control && spellings.contains(&&*it.text);
        pieces.iter().position(is_it)
    };
    let model = metadata.settings.get("tokenizer.ggml.model")?.as_str()?;
    let id = match (model, role) {
        ("llama", "unknown") => 0,
        ("llama", "bos") => 1,
        ("llama", "eos") => 2,
        ("gpt2", "bos") => spelt(&["<|begin_of_text|>", "<s>"]).unwrap_or(11),
        ("gpt2", "eos") => spelt(&["<|end_of_text|>", "<|endoftext|>", "</s>"])
            .or(pieces.get(11).filter(|it| !is_word(it)).map(|_| 11))?,
        _ => return None,
    };
    (id < pieces.len()).then_some(id)
}

/// The tokens that end a reply, in ascending order.
pub(crate) fn end_tokens(metadata: &Metadata, pieces: &[Piece]) -> Vec<usize> {
    let is_end = |it: &Piece| it.kind == Kind::Control && END_SPELLINGS.contains(&&*it.text);
    let mut ids = Vec::from_iter((0..pieces.len()).filter(|&id| is_end(&pieces[id])));
    // In these two formats a reply has several messages, and `<|end|>` follows each.
    let has = |spelling| ids.iter().any(|&id| pieces[id].text == spelling);
    if has("<|call|>") && has("<|return|>") || has("<|calls|>") && has("<|flush|>") {
        ids.retain(|&id| pieces[id].text != "<|end|>");
    }
    ids.extend(
        END_ROLES
            .iter()
            .filter_map(|role| id_of(metadata, pieces, role)),
    );
    ids.sort_unstable();
    ids.dedup();
    ids
}

/// Makes each marker a control token, and any other tag that the chat template writes, such as
/// `<think>`, a user-defined one.
pub(super) fn correct_kinds(metadata: &Metadata, pieces: &mut [Piece]) {
    correct_by_spelling(metadata, pieces);
    for role in END_ROLES.into_iter().chain(OTHER_ROLES) {
        let piece = id_of(metadata, pieces, role).and_then(|id| pieces.get_mut(id));
        if let Some(piece) = piece.filter(|piece| !is_word(piece)) {
            piece.kind = Kind::Control;
        }
    }
}

fn correct_by_spelling(metadata: &Metadata, pieces: &mut [Piece]) {
    let tags = template_tags(metadata);
    let mut typed_as_text = HashMap::new();
    let is_gemma4 =
        (metadata.settings.get("tokenizer.ggml.model")).is_some_and(|it| it == "gemma4");
    for (id, piece) in pieces.iter_mut().enumerate() {
        let is_html = is_gemma4 && ["<s>", "</s>"].contains(&&*piece.text);
        if piece.kind == Kind::Control || !piece.text.contains(OPENING) || is_html {
            continue;
        }
        let kind = if is_spelt_as_marker(&piece.text) {
            Kind::Control
        } else if tags.contains(&*piece.text) {
            Kind::UserDefined
        } else {
            continue;
        };
        if piece.kind == Kind::Normal {
            typed_as_text.insert(piece.text.to_string(), (id, kind));
        } else {
            piece.kind = kind;
        }
    }
    // What a merge makes was learnt from text, as Qwen's `</s>` was from HTML, and stays text.
    if !typed_as_text.is_empty()
        && let Ok(merges) = metadata.strings(MERGES)
    {
        for merge in merges.filter(|merge| merge.contains(OPENING)) {
            typed_as_text.remove(&merge.replacen(' ', "", 1));
        }
    }
    for (id, kind) in typed_as_text.into_values() {
        pieces[id].kind = kind;
    }
}

fn is_spelt_as_marker(text: &str) -> bool {
    let name = |opening, closing| text.strip_prefix(opening)?.strip_suffix(closing);
    let name = name("<|", "|>").or(name("<｜", "｜>"));
    name.is_some_and(|name| name.contains(char::is_alphanumeric))
        || END_SPELLINGS.contains(&text)
        || OTHER_SPELLINGS.contains(&text)
}

/// Each `<name>` and `[name]` in the chat template.
fn template_tags(metadata: &Metadata) -> HashSet<&str> {
    /// Published templates have a few hundred.
    const MAX_TAGS: usize = 1 << 16;
    let template = metadata.settings.get("tokenizer.chat_template");
    let template = template.and_then(|it| it.as_str()).unwrap_or_default();
    (template.split_inclusive(['>', ']']))
        .filter_map(|part| Some(&part[part.rfind(OPENING)?..]))
        .filter(|tag| tag.contains(char::is_alphabetic))
        .take(MAX_TAGS)
        .collect()
}

/// Whether prompts need this token for ordinary text, whatever role a file gives it.
fn is_word(piece: &Piece) -> bool {
    let letters = piece.text.trim_start_matches('▁');
    let is_plain = letters.chars().count() == 1 || letters.chars().all(char::is_alphanumeric);
    piece.kind == Kind::Byte || piece.kind == Kind::Normal && is_plain
}
