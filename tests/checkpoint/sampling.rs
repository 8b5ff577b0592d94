//! The sampling settings that a checkpoint recommends.

use hipgraph::model::{Checkpoint, Request, Result};
use serde_json::{Value, json};

use crate::fixture::{Scratch, assert_refused};
use crate::gguf::edit::{Edited, LLAMA, float, number};

/// What becomes of a temperature of 0.25 and otherwise neutral settings.
fn applied(checkpoint: &Checkpoint) -> Result<[f32; 5]> {
    let mut request = Request::new([1], 1);
    request.temperature = 0.25;
    checkpoint.apply_sampling(&mut request)?;
    Ok([
        request.temperature,
        request.top_k as f32,
        request.top_p,
        request.min_p,
        request.repetition_penalty,
    ])
}

fn of_json(settings: Value) -> Result<[f32; 5]> {
    let scratch = Scratch::of("llama").write("generation_config.json", settings.to_string());
    applied(
        &scratch
            .open()
            .expect("sampling settings do not stop a model from opening"),
    )
}

#[test]
fn those_that_are_named_replace_the_requests_own() {
    let all = json!({"temperature": 0.7, "top_k": 20, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 1.05});
    for (settings, expected) in [
        (all, [0.7, 20.0, 0.8, 0.1, 1.05]),
        (
            json!({"top_k": -1, "top_p": null}),
            [0.25, 0.0, 1.0, 0.0, 1.0],
        ),
        (json!({"do_sample": true}), [1.0, 0.0, 1.0, 0.0, 1.0]),
        (
            json!({"do_sample": false, "temperature": 0.6}),
            [0.0, 0.0, 1.0, 0.0, 1.0],
        ),
    ] {
        assert_eq!(of_json(settings).unwrap(), expected);
    }
    let none = Scratch::of("llama").remove("generation_config.json");
    assert_eq!(applied(&none.open().unwrap()).unwrap()[0], 0.25);
}

#[test]
fn a_gguf_file_has_them_in_its_metadata() {
    let edited = Edited::of(LLAMA)
        .set("general.sampling.temp", float(0.6))
        .set("general.sampling.top_k", number(40))
        .set("general.sampling.penalty_repeat", float(1.1));
    let of = |edited: Edited| applied(&Checkpoint::open(edited.save().path())?);
    assert_eq!(of(edited.clone()).unwrap(), [0.6, 40.0, 1.0, 0.0, 1.1]);
    assert_refused(
        of(edited.set("general.sampling.min_p", float(2.0))),
        &["general.sampling.min_p", "0 to 1"],
    );
}

#[test]
fn an_impossible_one_is_named() {
    for (key, value) in [
        ("temperature", json!("warm")),
        ("top_p", json!(0)),
        ("do_sample", json!(1)),
    ] {
        assert_refused(
            of_json(json!({key: value})),
            &["generation_config.json", key],
        );
    }
}
