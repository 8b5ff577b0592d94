//! Reads the text of a GBNF grammar into rules.

use std::collections::HashMap;

use crate::model::error::{Error, Result};
use crate::model::text::grammar::lark::{MAX_PARTS, is_name_letter};
use crate::model::text::grammar::refusal::invalid;

/// The deepest nesting of parentheses.
const MAX_DEPTH: usize = 64;

/// The alternatives of a named rule, or of a group in parentheses.
pub(super) type Rule = Vec<Vec<Item>>;

pub(super) struct Item {
    pub(super) atom: Atom,
    /// Such as `*` or `{2,5}`, which Lark spells the same. It may be empty.
    pub(super) repeat: String,
}

pub(super) enum Atom {
    /// A string or a class of characters, in Lark.
    Text(String),
    /// A token of the vocabulary, in Lark.
    Token(String),
    Rule(usize),
}

pub(super) struct Reader<'a> {
    text: &'a str,
    rest: &'a str,
    /// A rule that is used but not yet defined has no alternatives.
    rules: Vec<Rule>,
    names: HashMap<&'a str, usize>,
}

impl<'a> Reader<'a> {
    /// The rules of `text`, with `root` first.
    pub(super) fn read(text: &'a str) -> Result<Vec<Rule>> {
        let mut reader = Self {
            text,
            rest: text,
            rules: vec![Rule::new()],
            names: [("root", 0)].into(),
        };
        reader.skip_space();
        while !reader.rest.is_empty() {
            let name = reader.take_while(is_name_letter);
            reader.skip_space();
            if name.is_empty() || !reader.take("::=") {
                return Err(reader.expected("a rule, such as `name ::= \"text\"`"));
            }
            let index = reader.index_of(name)?;
            reader.rules[index] = reader.alternatives(0)?;
        }
        let undefined = (reader.names.iter()).filter(|(_, index)| reader.rules[**index].is_empty());
        match undefined.min() {
            Some((name, _)) => Err(invalid(format!("the grammar has no rule `{name}`"))),
            None => Ok(reader.rules),
        }
    }

    /// Reads up to a `)`, the next rule or the end.
    fn alternatives(&mut self, depth: usize) -> Result<Rule> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!(
                "the grammar nests more than {MAX_DEPTH} groups"
            )));
        }
        let mut rule = Rule::new();
        let mut items = Vec::new();
        loop {
            self.skip_space();
            let after_name = self.rest.trim_start_matches(is_name_letter).trim_start();
            if self.rest.is_empty() || self.rest.starts_with(')') || after_name.starts_with("::=") {
                rule.push(items);
                return Ok(rule);
            }
            if self.take("|") {
                rule.push(std::mem::take(&mut items));
                continue;
            }
            let atom = self.atom(depth)?;
            let mut item = Item {
                atom,
                repeat: self.repeat()?,
            };
            // In `"a"+?`, each operator applies to all that is before it.
            while let repeat = self.repeat()?
                && !repeat.is_empty()
            {
                let atom = Atom::Rule(self.add(vec![vec![item]])?);
                item = Item { atom, repeat };
            }
            items.push(item);
        }
    }

    fn atom(&mut self, depth: usize) -> Result<Atom> {
        if self.take("(") {
            let group = self.alternatives(depth + 1)?;
            if !self.take(")") {
                return Err(self.expected("`)`"));
            }
            self.add(group).map(Atom::Rule)
        } else if self.take("\"") {
            let mut text = String::new();
            while !self.take("\"") {
                text.push(self.letter()?);
            }
            // Lark's strings are JSON's, but for DEL.
            let quoted = serde_json::Value::from(text).to_string();
            Ok(Atom::Text(quoted.replace('\x7f', "\\u007f")))
        } else if self.take("[") {
            self.class().map(Atom::Text)
        } else if self.take(".") {
            Ok(Atom::Text("/(?s:.)/".into()))
        } else if self.take("!<[") {
            self.token("<[^")
        } else if self.take("<") {
            self.token("<")
        } else {
            match self.take_while(is_name_letter) {
                "" => Err(self.expected("a string, a class, a group or a rule's name")),
                name => self.index_of(name).map(Atom::Rule),
            }
        }
    }

    fn class(&mut self) -> Result<String> {
        let mut class = String::from(if self.take("^") { "/[^" } else { "/[" });
        loop {
            class.extend(self.letter()?.escape_unicode());
            if !self.rest.starts_with("-]") && self.take("-") {
                class.push('-');
                class.extend(self.letter()?.escape_unicode());
            }
            if self.take("]") {
                return Ok(class + "]/");
            }
        }
    }

    fn token(&mut self, opener: &str) -> Result<Atom> {
        let name = self.take_while(|it| !"<>".contains(it) && !it.is_whitespace());
        if !self.take(">") {
            return Err(self.expected("`>`"));
        }
        Ok(Atom::Token(format!("{opener}{name}>")))
    }

    /// One character of a string or class.
    fn letter(&mut self) -> Result<char> {
        let is_escaped = self.take("\\");
        let mut letters = self.rest.chars();
        let letter = letters.next();
        let letter = letter.ok_or_else(|| self.expected("the end of a string or class"))?;
        self.rest = letters.as_str();
        let digits = match letter {
            _ if !is_escaped || letter.is_ascii_punctuation() => return Ok(letter),
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err(self.expected("an escape such as `\\n` or `\\x41`")),
        };
        let code = (self.rest.get(..digits)).and_then(|it| u32::from_str_radix(it, 16).ok());
        let letter = code.and_then(char::from_u32);
        let letter = letter.ok_or_else(|| self.expected("a character's code in hexadecimal"))?;
        self.rest = &self.rest[digits..];
        Ok(letter)
    }

    fn repeat(&mut self) -> Result<String> {
        self.skip_space();
        if !self.take("{") {
            let operator = ["*", "+", "?"].into_iter().find(|it| self.take(it));
            return Ok(operator.unwrap_or_default().into());
        }
        let counts = self.take_while(|it| it.is_ascii_digit() || ", \t".contains(it));
        if !self.take("}") {
            return Err(self.expected("counts such as `{2,5}`"));
        }
        Ok(format!("{{{counts}}}"))
    }

    fn index_of(&mut self, name: &'a str) -> Result<usize> {
        if !self.names.contains_key(name) {
            let index = self.add(Rule::new())?;
            self.names.insert(name, index);
        }
        Ok(self.names[name])
    }

    fn add(&mut self, rule: Rule) -> Result<usize> {
        if self.rules.len() == MAX_PARTS {
            return Err(invalid(format!(
                "the grammar has more than {MAX_PARTS} rules and groups"
            )));
        }
        self.rules.push(rule);
        Ok(self.rules.len() - 1)
    }

    fn skip_space(&mut self) {
        self.take_while(char::is_whitespace);
        while self.take("#") {
            self.take_while(|it| it != '\n');
            self.take_while(char::is_whitespace);
        }
    }

    fn take(&mut self, prefix: &str) -> bool {
        let rest = self.rest.strip_prefix(prefix);
        self.rest = rest.unwrap_or(self.rest);
        rest.is_some()
    }

    fn take_while(&mut self, fits: impl Fn(char) -> bool) -> &'a str {
        let end = self.rest.find(|it| !fits(it)).unwrap_or(self.rest.len());
        let (taken, rest) = self.rest.split_at(end);
        self.rest = rest;
        taken
    }

    fn expected(&self, what: &str) -> Error {
        let read = &self.text[..self.text.len() - self.rest.len()];
        let line = read.matches('\n').count() + 1;
        invalid(format!("line {line} of the grammar needs {what}"))
    }
}
