//! Tokens and prompts as a client sees them: `echo`, `/tokenize` and their kin.

use serde_json::{Value, json};

use crate::refusals::assert_names;
use crate::replies::reference;
use crate::server::{CHAT, Server, TEXT, json_of, text_of};
use crate::{LLAMA, ask, chunks, command, error_of, prompt_of, start, text, whole, with};

const MISTRAL: &str = "tests/fixtures/mistral";

fn list(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

#[test]
fn an_echoed_prompt_has_the_logprobs_of_transformers_where_lm_eval_reads_them() {
    let (server, case) = (start(&[]), reference(LLAMA, "short"));
    let (context, continuation) = (list(&case["prompt_tokens"]), list(&case["tokens"]));
    let greedy = [context, continuation].concat();
    let unlikely = [context, &[json!(7)]].concat();
    let body = json!({"prompt": [greedy, unlikely], "temperature": 0, "max_tokens": 1, "logprobs": 1, "seed": 1234, "echo": true});

    let reply = whole(&server, TEXT, &body);

    let scored = |choice: usize| {
        let logprobs = &reply["choices"][choice]["logprobs"];
        let (own, top) = (
            list(&logprobs["token_logprobs"]),
            list(&logprobs["top_logprobs"]),
        );
        assert!(own[0].is_null() && top[0].is_null());
        let score = |at: usize| {
            let rivals = top[at].as_object().unwrap().values();
            let own = own[at].as_f64().unwrap();
            (
                own,
                rivals.into_iter().all(|it| it.as_f64().unwrap() <= own),
            )
        };
        Vec::from_iter((context.len()..own.len() - 1).map(score))
    };
    assert_eq!(scored(0).len(), continuation.len());
    for ((found, is_greedy), expected) in scored(0).into_iter().zip(list(&case["logprobs"])) {
        assert!(
            is_greedy && (found - expected.as_f64().unwrap()).abs() < 0.1,
            "{found} {expected}"
        );
    }
    assert!(matches!(scored(1)[..], [(_, false)]));
}

#[test]
fn echo_puts_the_prompt_first_and_a_limit_of_zero_adds_nothing() {
    for model in [LLAMA, MISTRAL] {
        let server = Server::start(command(model, &[]));
        let echoed = json!({"echo": true, "logprobs": 0, "stop": "lighthouse"});
        let expected = format!("The lighthouse{}", text(&server, TEXT, json!({})));
        assert_eq!(text(&server, TEXT, echoed.clone()), expected);
        let streamed = chunks(&server, TEXT, &ask(echoed.clone()));
        assert_eq!(String::from_iter(streamed.iter().map(text_of)), expected);

        let reply = whole(&server, TEXT, &with(ask(echoed), json!({"max_tokens": 0})));

        let (choice, usage) = (&reply["choices"][0], &reply["usage"]);
        assert_eq!(
            [&choice["text"], &choice["finish_reason"]],
            ["The lighthouse", "length"]
        );
        let (tokens, offsets) = (
            list(&choice["logprobs"]["tokens"]),
            list(&choice["logprobs"]["text_offset"]),
        );
        assert_eq!(
            [&usage["prompt_tokens"], &usage["completion_tokens"]],
            [tokens.len(), 0]
        );
        let last = offsets[tokens.len() - 1].as_u64().unwrap() as usize;
        assert_eq!(tokens[tokens.len() - 1], "The lighthouse"[last..]);
        assert_eq!(text(&server, TEXT, json!({"max_tokens": 0})), "");
    }
}

#[test]
fn text_goes_to_tokens_and_back_in_the_forms_of_llama_cpp_and_vllm() {
    let (server, case) = (
        Server::start(command(MISTRAL, &["--context", "64"])),
        reference(MISTRAL, "short"),
    );
    let tokens = |body: Value| whole(&server, "/tokenize", &body)["tokens"].take();
    let (text, with_begin) = (&case["prompt"], &case["prompt_tokens"]);
    let bare = json!(list(with_begin)[1..]);

    assert_eq!(tokens(json!({"content": text})), bare);
    assert_eq!(
        tokens(json!({"content": text, "add_special": true})),
        *with_begin
    );
    assert_eq!(tokens(json!({"prompt": text, "model": "any"})), *with_begin);
    assert_eq!(
        tokens(json!({"prompt": text, "add_special_tokens": false})),
        bare
    );
    let pieces = tokens(json!({"content": "東", "add_special": true, "with_pieces": true}));
    assert_eq!(
        pieces[0],
        json!({"id": with_begin[0], "piece": "<|im_start|>"})
    );
    assert_eq!(list(&pieces).last().unwrap()["piece"], json!([0xb1]));
    assert!(list(&tokens(json!({"content": "x q ".repeat(10_000)}))).len() > 20_000);

    let spelt = format!("<|im_start|>{}", text.as_str().unwrap());
    let back = whole(&server, "/detokenize", &json!({"tokens": with_begin}));
    assert_eq!(back, json!({"content": spelt, "prompt": spelt}));
    let info = json_of(server.get("/tokenizer_info"));
    assert_eq!(
        [&info["bos_token"], &info["eos_token"]],
        ["<|im_start|>", "<|im_end|>"]
    );
    for (path, body, param) in [
        ("/tokenize", json!({}), "content"),
        (
            "/tokenize",
            json!({"prompt": "a".repeat((1 << 20) + 1)}),
            "prompt",
        ),
        (
            "/tokenize",
            json!({"content": "a", "parse_special": false}),
            "parse_special",
        ),
        ("/detokenize", json!({"tokens": [100_000]}), "tokens"),
    ] {
        assert_eq!(error_of(server.post(path, &body), 400)["param"], param);
    }
}

#[test]
fn a_chats_prompt_can_be_counted_and_read() {
    let (server, case) = (start(&[]), reference(LLAMA, "chat"));
    let body = json!({"messages": [{"role": "user", "content": case["prompt"]}]});

    assert_eq!(
        whole(&server, "/tokenize", &body)["tokens"],
        case["prompt_tokens"]
    );
    let count = whole(&server, "/v1/chat/completions/input_tokens", &body);
    assert_eq!(
        count,
        json!({"input_tokens": list(&case["prompt_tokens"]).len()})
    );
    let question = case["prompt"].as_str().unwrap();
    let prompt = format!("<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n");
    assert_eq!(prompt_of(&server, &body), prompt);
    let reply = whole(&server, CHAT, &with(ask(body), json!({"verbose": true})));
    assert_eq!(reply["__verbose"]["prompt"], prompt);
    assert!(whole(&server, CHAT, &ask(json!({})))["__verbose"].is_null());
    let unasked = whole(&start(&["--verbose-replies"]), CHAT, &ask(json!({})));
    assert!(unasked["__verbose"]["prompt"].is_string());
}

#[test]
fn a_last_assistant_message_is_continued_unless_a_field_says_otherwise() {
    let server = start(&[]);
    let [question, start] = [("user", "Hi"), ("assistant", "The sea")]
        .map(|(role, text)| json!({"role": role, "content": text}));
    let chat = |keys| with(json!({"messages": [question, start]}), keys);
    let marked = |prefix: bool| json!({"messages": [question, with(start.clone(), json!({"prefix": prefix}))]});
    let open = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nThe sea";
    let closed = format!("{open}<|im_end|>\n<|im_start|>assistant\n");
    for (body, prompt) in [
        (chat(json!({})), open),
        (
            chat(json!({"continue_final_message": true, "add_generation_prompt": false})),
            open,
        ),
        (marked(true), open),
        (marked(false), &closed),
        (chat(json!({"add_generation_prompt": true})), &closed),
        (chat(json!({"continue_final_message": false})), &closed),
        (
            json!({"messages": [question], "add_generation_prompt": false}),
            "<|im_start|>user\nHi<|im_end|>\n",
        ),
    ] {
        assert_eq!(prompt_of(&server, &body), prompt, "{body}");
    }

    let rest = text(&server, TEXT, json!({"prompt": open}));
    assert_eq!(text(&server, CHAT, chat(json!({}))), rest);
    let echoed = ask(chat(json!({"echo": true})));
    let streamed = String::from_iter(chunks(&server, CHAT, &echoed).iter().map(text_of));
    assert_eq!(
        [text_of(&whole(&server, CHAT, &echoed)), &streamed],
        [&format!("The sea{rest}"); 2]
    );
    for (keys, param) in [
        (
            chat(json!({"continue_final_message": true, "add_generation_prompt": true})),
            "add_generation_prompt",
        ),
        (
            json!({"continue_final_message": true}),
            "continue_final_message",
        ),
        (json!({"messages": [question, start, start]}), "messages"),
    ] {
        assert_names(&server, CHAT, keys, param, &[]);
    }
}
