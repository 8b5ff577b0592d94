//! Requests and options that cannot be served.

use hipgraph::Device;
use hipgraph::model::{Config, Decoder, DecoderOptions, Error, Finish, Request, Source};

use crate::harness::{Case, Outcome, cases};
use crate::{answer, load, tiny};

pub const CASES: &[Case] = cases![
    Everywhere:
        a_bad_request_is_refused_by_name_and_the_decoder_goes_on,
        a_model_that_is_too_large_is_refused_with_both_sizes;
    Cpu:
        impossible_options_are_refused_by_name,
        prompt_and_output_fill_the_context_exactly_whichever_limit_binds,
        damaged_weights_give_an_error_and_no_text;
];

fn a_bad_request_is_refused_by_name_and_the_decoder_goes_on(device: &Device) -> Outcome {
    let mut decoder = load(device, &tiny("llama")?, |options| {
        options.max_context_tokens = 8
    })?;
    type Spoil = fn(&mut Request);
    let faults: [(Spoil, &str); _] = [
        (|it| it.prompt.clear(), "empty"),
        (|it| it.prompt.push(320), "token id 320"),
        (|it| it.prompt = vec![1; 8], "max_context_tokens"),
        (|it| it.prompt = vec![1; 1024], "max_position_embeddings"),
        (|it| it.max_tokens = 0, "max_tokens"),
        (|it| it.temperature = f32::NAN, "temperature"),
        (|it| it.temperature = -1.0, "temperature"),
        (|it| it.top_p = 0.0, "top_p"),
        (|it| it.top_p = 1.5, "top_p"),
    ];
    let good = Request::new([1], 2);
    for (spoil, culprit) in faults {
        let mut bad = good.clone();
        spoil(&mut bad);
        let message = decoder
            .generate([good.clone(), bad])
            .unwrap_err()
            .to_string();
        assert!(message.contains(culprit), "{message}");
    }
    assert_eq!(decoder.generate([])?.count(), 0);
    assert_eq!(answer(&mut decoder, &good)?.len(), 2);
    Ok(())
}

fn a_model_that_is_too_large_is_refused_with_both_sizes(device: &Device) -> Outcome {
    let mut config = Config::shape("llama-3.1-8b")?;
    (config.layers, config.hidden_size) = (1024, 65_536);
    let error = Decoder::new(
        device,
        Source::Random(&config),
        &DecoderOptions::default(),
        |_| (),
    )
    .unwrap_err();
    assert!(
        matches!(error, Error::TooLarge { weight_bytes, free_bytes, .. } if weight_bytes > free_bytes)
    );
    assert_eq!(error.to_string().matches("MiB").count(), 2, "{error}");
    assert_eq!(device.memory()?.used_bytes, 0);
    Ok(())
}

fn impossible_options_are_refused_by_name(device: &Device) -> Outcome {
    type Spoil = fn(&mut DecoderOptions);
    let faults: [(Spoil, &str); _] = [
        (|it| it.max_batch = 0, "max_batch"),
        (|it| it.max_batch = 257, "max_batch"),
        (|it| it.max_context_tokens = 0, "max_context_tokens"),
        (|it| it.kv_cache_bytes = Some(100), "kv_cache_bytes"),
        (|it| it.max_step_tokens = Some(0), "max_step_tokens"),
        (|it| it.max_step_tokens = Some(4097), "max_step_tokens"),
        (|it| it.max_graphs = 0, "max_graphs"),
    ];
    for (spoil, culprit) in faults {
        let message = load(device, &tiny("llama")?, spoil)
            .unwrap_err()
            .to_string();
        assert!(message.contains(culprit), "{message}");
    }
    Ok(())
}

fn prompt_and_output_fill_the_context_exactly_whichever_limit_binds(device: &Device) -> Outcome {
    let mut config = tiny("llama")?.config().clone();
    (config.max_context_tokens, config.end_tokens) = (70, Vec::new());
    type Limit = fn(&mut DecoderOptions);
    let limits: [(Limit, usize, &str); _] = [
        (|it| it.max_context_tokens = 64, 64, "max_context_tokens"),
        (|_| (), 70, "max_position_embeddings"),
        (|it| it.kv_cache_bytes = Some(8192), 32, "kv_cache_bytes"),
    ];
    for (limit, context, key) in limits {
        let mut decoder = load(device, Source::Random(&config), limit)?;
        assert_eq!(decoder.context_tokens(), context);
        for (max_tokens, finish) in [(3, Finish::MaxTokens), (4, Finish::ContextFull)] {
            let request = Request::new(vec![9; context - 3], max_tokens);
            let tokens = answer(&mut decoder, &request)?;
            assert_eq!((tokens.len(), tokens[2].finish), (3, Some(finish)), "{key}");
        }
        for prompt_tokens in [context, context + 5] {
            let request = Request::new(vec![9; prompt_tokens], 1);
            let refusal = decoder.generate([request]).unwrap_err().to_string();
            for word in [
                key,
                &format!("{prompt_tokens} tokens"),
                &context.to_string(),
            ] {
                assert!(refusal.contains(word), "{refusal}");
            }
        }
    }
    Ok(())
}

fn damaged_weights_give_an_error_and_no_text(device: &Device) -> Outcome {
    let folder = tempfile::tempdir()?;
    std::fs::copy(
        "tests/fixtures/llama/config.json",
        folder.path().join("config.json"),
    )?;
    let mut weights = std::fs::read("tests/fixtures/llama/model.safetensors")?;
    let len = weights.len();
    weights[len - 2..].fill(0xff);
    std::fs::write(folder.path().join("model.safetensors"), weights)?;

    let mut decoder = load(
        device,
        &hipgraph::model::Checkpoint::open(folder.path())?,
        |_| (),
    )?;
    let outcomes: Vec<_> = decoder.generate([Request::new([1], 4)])?.collect();
    assert!(
        matches!(outcomes[..], [Err(Error::NotFinite)]),
        "{outcomes:?}"
    );
    Ok(())
}
