//! Replies that a decoder samples under a schema, checked by a validator that shares no code with it.

use std::collections::HashSet;

use hipgraph::Device;
use hipgraph::model::{Constraint, Decoder, DecoderOptions, Finish, Request, Tokenizer};
use serde_json::Value;

use crate::scratch::Scratch;

/// The first five are pydantic's, and the next two are in the styles of zod 4 and zod 3.
const SCHEMAS: &str = include_str!("schemas.jsonl");
const REPLIES_EACH: usize = 10;

/// Random weights would seldom close a string or a list, so the tokens that do are favoured.
fn closers(tokenizer: &Tokenizer, vocab_size: usize) -> Vec<(u32, f32)> {
    let bias = |token| match &tokenizer.token_bytes(token).unwrap()[..] {
        b"\"" | b"}" | b"]" | b":" | b"<|im_end|>" => Some((token, 16.0)),
        b"," => Some((token, 12.0)),
        b" " | b"\n" | b"\t" | b"[" | b"{" => Some((token, -4.0)),
        _ => None,
    };
    (0..vocab_size as u32).filter_map(bias).collect()
}

/// The text of `REPLIES_EACH` replies for each schema, all decoded together.
fn sample(model: &str, schemas: &[Value]) -> Vec<String> {
    // One layer is enough to vary the logits, and takes less time.
    let scratch = Scratch::of(model).set("num_hidden_layers", 1.into());
    let scratch = scratch.edit_tensors(|all| all.retain(|name, _| !name.contains("layers.1.")));
    let checkpoint = scratch.open().unwrap();
    let tokenizer = checkpoint.tokenizer().unwrap();
    let mut request = Request::new(tokenizer.encode("a").unwrap(), 1000);
    request.temperature = 4.0;
    request.logit_bias = closers(&tokenizer, checkpoint.config().vocab_size);
    let mut requests = Vec::new();
    for schema in schemas {
        let grammar = tokenizer.grammar(&Constraint::JsonSchema(schema.clone()));
        request.grammar = Some(grammar.unwrap_or_else(|error| panic!("{schema}: {error}")));
        for _ in 0..REPLIES_EACH {
            request.seed += 1;
            requests.push(request.clone());
        }
    }

    let device = Device::cpu();
    let options = DecoderOptions::default();
    let mut decoder = Decoder::new(&device, &checkpoint, &options, |_| ()).unwrap();
    let mut replies = vec![Vec::new(); requests.len()];
    for token in decoder.generate(requests).unwrap().map(Result::unwrap) {
        let reply = &mut replies[token.request];
        reply.push(token.id);
        let is_cut_off = token.finish.is_some_and(|it| it != Finish::EndToken);
        assert!(!is_cut_off, "cut off: {:?}", tokenizer.decode(reply));
    }
    Vec::from_iter(replies.iter().map(|it| tokenizer.decode(it).unwrap()))
}

#[test]
fn five_hundred_sampled_replies_all_fit_their_schemas() {
    let parse = |line| serde_json::from_str(line).unwrap();
    let schemas: Vec<Value> = SCHEMAS.lines().map(parse).collect();
    // One vocabulary is byte-level, and the other is SentencePiece's.
    let replies = ["llama", "mistral"].map(|model| sample(model, &schemas));
    let replies = replies.concat();

    assert_eq!(replies.len(), 500);
    assert!(HashSet::<&String>::from_iter(&replies).len() > 350);
    for (schema, replies) in schemas.iter().cycle().zip(replies.chunks(REPLIES_EACH)) {
        let mut compiler = boon::Compiler::new();
        compiler.enable_format_assertions();
        compiler.add_resource("urn:schema", schema.clone()).unwrap();
        let mut compiled = boon::Schemas::new();
        let index = compiler.compile("urn:schema", &mut compiled).unwrap();
        for reply in replies {
            let value = match serde_json::from_str(reply) {
                Ok(value) => value,
                Err(error) => panic!("{reply} is not JSON: {error}"),
            };
            if let Err(error) = compiled.validate(&value, index) {
                panic!("{reply} does not fit {schema}: {error:#}");
            }
        }
    }
}
