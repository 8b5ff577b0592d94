//! `generate --json-schema`.

use std::fs;

use serde_json::{Value, json};

use crate::refusals::assert_refused;
use crate::scratch::Scratch;
use crate::{generate, hipgraph, text};

#[test]
fn the_answer_fits_a_schema_in_any_of_the_encodings() {
    let schema = json!({"enum": [{"city": "Zürich"}]}).to_string();
    let marked = format!("\u{feff}{schema}\r\n");
    let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
    let file = tempfile::NamedTempFile::new().unwrap();
    let path = file.path().to_str().unwrap();
    for (bytes, prompt) in [
        (schema.as_bytes(), &["Where?"][..]),
        (marked.as_bytes(), &["--raw", "Where?"]),
        (&utf16, &["--prompt-tokens", "5,6"]),
    ] {
        fs::write(path, bytes).unwrap();

        let answer = text(generate(&[&["--json-schema", path], prompt].concat()));

        let answer: Value = serde_json::from_str(&answer).unwrap();
        assert_eq!(answer, json!({"city": "Zürich"}));
    }
}

#[test]
fn a_bad_schema_is_refused_with_its_file_and_its_fault() {
    let model = Scratch::of("llama");
    let model = model.write("cut.json", "{\n\"type\":");
    let model = model.write("set.json", r#"{"uniqueItems": true}"#);
    for (file, why) in [
        ("absent.json", "os error"),
        ("cut.json", "line 2"),
        ("set.json", "`uniqueItems`"),
    ] {
        let mut command = hipgraph(&["generate", "Hi", "--backend", "cpu", "--model"]);
        command.arg(model.path());
        command.arg("--json-schema").arg(model.file(file));
        assert_refused(command, 1, &["--json-schema", file, why]);
    }
}
