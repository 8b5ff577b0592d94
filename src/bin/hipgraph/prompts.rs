//! The text of the prompts and the schema: from the command line, standard input or a file, and of bounded size.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;

use hipgraph::model;

use crate::Result;
use crate::args::Generate;
use crate::output::notice;

const MAX_FILE_BYTES: usize = 256 << 20;
/// About a million tokens. Tokenizing takes over a hundred times a text's size in memory.
const MAX_PROMPT_BYTES: usize = 4 << 20;
/// The library's limit is lower, but does not count white space.
const MAX_SCHEMA_BYTES: usize = 16 << 20;
const BYTE_ORDER_MARK: char = '\u{feff}';

/// The prompts that the flags give as text.
pub struct Prompts {
    text: String,
    /// The name of the file or stream that they came from.
    origin: Option<String>,
    one_a_line: bool,
}

impl Prompts {
    /// Reads and checks them. There are none with `--prompt-tokens`.
    pub fn read(args: &Generate) -> Result<Option<Self>> {
        let (origin, text) = match (&args.prompts, args.prompt.as_deref()) {
            (Some(path), _) if path.as_os_str() != "-" => {
                let text = File::open(path)
                    .map_err(|cause| {
                        format!("{cause}; name a text file with one prompt a line").into()
                    })
                    .and_then(|file| read_text(file, MAX_FILE_BYTES));
                (Some(format!("--prompts {}", path.display())), text)
            }
            (Some(_), _) => (Some("standard input".into()), read_stdin(MAX_FILE_BYTES)),
            (None, Some("-")) => (Some("standard input".into()), read_stdin(MAX_PROMPT_BYTES)),
            (None, Some(text)) => (None, Ok(text.into())),
            (None, None) => return Ok(None),
        };
        let one_a_line = args.prompts.is_some();
        let mut prompts = Self {
            text: String::new(),
            origin,
            one_a_line,
        };
        prompts.text = text.map_err(|problem| prompts.blame(None, problem))?;

        if one_a_line && prompts.iter().next().is_none() {
            return Err(prompts
                .blame(None, "it has no prompts; write one on each line")
                .into());
        }
        for (line, text) in prompts.iter() {
            if text.trim().is_empty() && (text.is_empty() || !args.raw) {
                return Err(prompts.blame(line, model::Error::EmptyPrompt).into());
            }
            if text.len() > MAX_PROMPT_BYTES {
                let problem = format!(
                    "the prompt is over {} MiB; shorten it",
                    MAX_PROMPT_BYTES >> 20
                );
                return Err(prompts.blame(line, problem).into());
            }
        }
        Ok(Some(prompts))
    }

    /// Each prompt, after its line's number if there is one a line. Blank lines are skipped.
    pub fn iter(&self) -> Box<dyn Iterator<Item = (Option<usize>, &str)> + '_> {
        if !self.one_a_line {
            return Box::new(std::iter::once((None, &*self.text)));
        }
        // Files that were joined end to end have a mark at the start of each.
        let lines = self
            .text
            .lines()
            .map(|line| line.trim_start_matches(BYTE_ORDER_MARK));
        Box::new(
            (1..)
                .map(Some)
                .zip(lines)
                .filter(|(_, line)| !line.trim().is_empty()),
        )
    }

    /// A message that says where `problem` is.
    pub fn blame(&self, line: Option<usize>, problem: impl std::fmt::Display) -> String {
        match (&self.origin, line) {
            (Some(origin), Some(line)) => format!("{origin}, line {line}: {problem}"),
            (Some(origin), None) => format!("{origin}: {problem}"),
            (None, _) => problem.to_string(),
        }
    }
}

/// The JSON in the file of `--json-schema`.
pub fn read_schema(path: &Path) -> Result<model::Constraint> {
    let text = read_text(File::open(path)?, MAX_SCHEMA_BYTES)?;
    let schema = serde_json::from_str(&text).map_err(|cause| format!("it is not JSON: {cause}"))?;
    Ok(model::Constraint::JsonSchema(schema))
}

fn read_stdin(max_bytes: usize) -> Result<String> {
    if io::stdin().is_terminal() {
        notice!("Reading standard input; end it with Ctrl-D.");
    }
    read_text(io::stdin(), max_bytes)
}

/// Reads UTF-8, or UTF-16 with a byte-order mark. Line endings become `\n`, and those at the end
/// are dropped, as in a shell's `"$(cat file)"`.
fn read_text(input: impl Read, max_bytes: usize) -> Result<String> {
    let mut bytes = Vec::new();
    (input.take(max_bytes as u64 + 1).read_to_end(&mut bytes))
        .map_err(|cause| format!("{cause}; give a text file"))?;
    if bytes.len() > max_bytes {
        return Err(format!("it is over {} MiB; split it", max_bytes >> 20).into());
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let mut text = text.replace("\r\n", "\n").replace('\r', "\n");
    let line_of = |character: char| Some(text[..text.find(character)?].matches('\n').count() + 1);
    if malformed && let Some(line) = line_of(char::REPLACEMENT_CHARACTER) {
        return Err(format!("line {line} is not Unicode text; save it as UTF-8").into());
    }
    if let Some(line) = line_of('\0') {
        return Err(format!("line {line} has a NUL character; save it as UTF-8 text").into());
    }
    text.truncate(text.trim_end_matches('\n').len());
    Ok(text)
}
