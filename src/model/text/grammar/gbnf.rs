//! Translates llama.cpp's GBNF to Lark.
//!
//! GBNF describes characters, while Lark has terminals, which its lexer matches quickly, and rules
//! over them. All that is not recursive becomes a terminal.

mod reader;

use self::reader::{Atom, Item, Reader, Rule};
use super::refusal::check_bytes;
use crate::model::error::Result;

pub(super) fn to_lark(text: &str) -> Result<String> {
    check_bytes(text.len())?;
    let rules = Reader::read(text)?;
    let is_terminal = terminals(&rules);
    let name = |index: usize| format!("{}{index}", if is_terminal[index] { 'T' } else { 'r' });
    let is_text = |item: &Item| match item.atom {
        Atom::Text(_) => true,
        Atom::Token(_) => false,
        Atom::Rule(index) => is_terminal[index],
    };
    let spell = |item: &Item| match &item.atom {
        Atom::Text(lark) | Atom::Token(lark) => format!("{lark}{}", item.repeat),
        Atom::Rule(index) => name(*index) + &item.repeat,
    };

    let mut lines = vec![format!("start: {}", name(0))];
    for (index, rule) in rules.iter().enumerate() {
        let mut alternatives = Vec::new();
        for items in rule {
            let mut words = Vec::new();
            for run in items.chunk_by(|a, b| is_text(a) && is_text(b)) {
                let mut word = Vec::from_iter(run.iter().map(spell)).join(" ");
                if !is_terminal[index] && is_text(&run[0]) {
                    let terminal = format!("RUN{}", lines.len());
                    lines.push(format!("{terminal}: {word}"));
                    word = terminal;
                }
                words.push(word);
            }
            alternatives.push(if words.is_empty() {
                "\"\"".into()
            } else {
                words.join(" ")
            });
        }
        lines.push(format!("{}: {}", name(index), alternatives.join(" | ")));
    }
    Ok(lines.join("\n"))
}

/// For each rule, whether it leads to no recursion and to no token.
fn terminals(rules: &[Rule]) -> Vec<bool> {
    let mut users = vec![Vec::new(); rules.len()];
    // How many items of each rule are not yet known to be plain text.
    let mut unknown = vec![0; rules.len()];
    for (index, rule) in rules.iter().enumerate() {
        for item in rule.iter().flatten() {
            match item.atom {
                Atom::Text(_) => continue,
                Atom::Token(_) => {}
                Atom::Rule(used) => users[used].push(index),
            }
            unknown[index] += 1;
        }
    }
    let mut found = Vec::from_iter((0..rules.len()).filter(|&index| unknown[index] == 0));
    while let Some(index) = found.pop() {
        for &user in &users[index] {
            unknown[user] -= 1;
            found.extend((unknown[user] == 0).then_some(user));
        }
    }
    unknown.iter().map(|&count| count == 0).collect()
}
