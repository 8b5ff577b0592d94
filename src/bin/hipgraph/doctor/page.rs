//! The report's Markdown file. All that is written reaches the disk at once, in case the machine hangs.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use super::private::Private;
use crate::output::escape;

pub struct Page {
    file: File,
    private: Private,
}

impl Page {
    pub fn create(path: &Path) -> io::Result<Self> {
        Ok(Self {
            file: File::create(path)?,
            private: Private::of_this_machine(),
        })
    }

    /// Only for this command's own words.
    pub fn write(&mut self, markdown: &str) -> io::Result<()> {
        self.file.write_all(markdown.as_bytes())?;
        // A pipe or a terminal has nothing to sync.
        let _ = self.file.sync_data();
        Ok(())
    }

    /// Adds text from elsewhere to a block of code. Unlike a fence, an indent cannot be ended by
    /// anything in the text.
    pub fn quote(&mut self, text: &str) -> io::Result<()> {
        let text = escape(format_args!("{}", self.private.remove_from(text)));
        let indented = |line| format!("    {line}").trim_end().to_owned() + "\n";
        self.write(&String::from_iter(text.split('\n').map(indented)))
    }
}
