//! Rewrites the source of a template where minijinja has no hook to give it Jinja2's meaning.
//!
//! Every line keeps its number, for the sake of errors.

use minijinja::Value;

use super::{Result, failure};

/// The name of [`loop_items`], which [`rewrite`] applies to what a loop goes over.
pub(super) const LOOP_FILTER: &str = "_loop_items";

pub(super) fn rewrite(source: &str) -> String {
    // Jinja2 reads every line ending as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let mut rewritten = String::new();
    let mut rest = source.as_str();
    while !rest.is_empty() {
        // The parser reports a piece that has no end.
        let (piece, after) = rest.split_at(first_piece_bytes(rest).unwrap_or(rest.len()));
        rewritten += &match statement(piece)[..] {
            // `{% generation %}` only marks text for training, in a scope of its own.
            ["generation" | "endgeneration"] => piece.replace("generation", "with"),
            ["for", ref names @ .., "in", items] if !names.contains(&"in") => {
                let (before, after) = piece.rsplit_once(items).unwrap_or_default();
                format!("{before}{items}|{LOOP_FILTER}{after}")
            }
            _ => piece.into(),
        };
        rest = after;
    }
    rewritten
}

pub(super) fn loop_items(items: Value) -> Result<Value> {
    match items.as_str() {
        // Without a list, `loop.last` and `loop.length` are unknown.
        Some(text) => Ok(text.chars().collect()),
        // minijinja takes none for an empty list, so a template that requires `tools` would
        // write a prompt without them.
        None if items.is_none() => Err(failure("none is not iterable")),
        None => Ok(items),
    }
}

/// The words of a `{% ... %}` tag. Any other piece has none.
fn statement(piece: &str) -> Vec<&str> {
    let inside = piece
        .strip_prefix("{%")
        .and_then(|it| it.strip_suffix("%}"));
    let inside = inside.unwrap_or_default().trim_matches(['-', '+']);
    inside.split_whitespace().collect()
}

/// The length of the tag, comment, raw block or plain text that `source` starts with.
fn first_piece_bytes(source: &str) -> Option<usize> {
    match source.get(..2) {
        Some("{#") => source.find("#}").map(|end| end + 2),
        Some("{{" | "{%") => match tag_bytes(source)? {
            bytes if statement(&source[..bytes]) == ["raw"] => raw_bytes(source),
            bytes => Some(bytes),
        },
        _ => source
            .bytes()
            .skip(1)
            .position(|it| it == b'{')
            .map(|it| it + 1),
    }
}

fn raw_bytes(source: &str) -> Option<usize> {
    let mut tags = source.match_indices("{%");
    let ends_raw = |rest: &str| {
        rest.trim_start_matches(['-', '+'])
            .trim_start()
            .starts_with("endraw")
    };
    tags.find(|(start, _)| ends_raw(&source[start + 2..]))
        .map(|(start, _)| start)
}

/// A tag ends where its braces balance, not counting those in strings.
fn tag_bytes(source: &str) -> Option<usize> {
    let mut depth = 0;
    let mut quote = None;
    let mut bytes = source.bytes().enumerate();
    loop {
        let (index, byte) = bytes.next()?;
        match (quote, byte) {
            (Some(_), b'\\') => _ = bytes.next(),
            (Some(opening), _) if byte == opening => quote = None,
            (None, b'"' | b'\'') => quote = Some(byte),
            (None, b'{') => depth += 1,
            (None, b'}') if depth == 1 => return Some(index + 1),
            (None, b'}') => depth -= 1,
            _ => {}
        }
    }
}
