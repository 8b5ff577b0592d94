//! The same promises, with the templates that models come with.

use std::env;

use super::*;

/// The starts of the names that llama.cpp gives the templates whose calls must work.
const SUPPORTED: &str = "Qwen-Qwen2.5 Qwen-Qwen3 Qwen3.5 Qwen3-Coder meta-llama-Llama-3 \
    mistralai- Mistral- unsloth-mistral ibm-granite google-gemma-4 openai-gpt-oss";

#[test]
#[ignore = "needs a folder of templates in HIPGRAPH_TEMPLATES"]
fn published_templates_carry_tools_or_refuse_them() {
    let folder = env::var_os("HIPGRAPH_TEMPLATES").expect("HIPGRAPH_TEMPLATES names a folder");
    let mut paths = Vec::from_iter(fs::read_dir(folder).unwrap().map(|it| it.unwrap().path()));
    paths.retain(|it| it.extension().is_some_and(|it| it == "jinja"));
    paths.sort();
    assert!(!paths.is_empty(), "the folder holds no *.jinja");
    for path in paths {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let source = fs::read_to_string(&path).unwrap();
        let model = |markers| Model::new(name, &source, markers, &grammars::closing_words(markers));
        let is_supported = SUPPORTED.split(' ').any(|it| name.starts_with(it));
        let special = model(Markers::Special);
        match special.tokenizer.prompt(&asking()) {
            Ok(prompt) => println!("{name}: {:?}", prompt.format.unwrap()),
            Err(error) => {
                assert!(!is_supported, "{name}: {error}");
                println!("{name}: {error}");
                continue;
            }
        }
        rendering::assert_nothing_is_dropped(&special);
        if is_supported {
            for model in [special, model(Markers::Added), model(Markers::Text)] {
                rendering::assert_round_trip(&model);
                grammars::assert_walks_fit(&model, 2);
                if model.markers != Markers::Text {
                    rendering::assert_no_forging(&model);
                }
            }
        }
    }
}
