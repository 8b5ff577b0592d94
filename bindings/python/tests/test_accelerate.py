"""`generate` must give its own tokens, whether or not its steps can be replayed."""

import copy
import functools
import gc
import pickle
import random
import threading
import weakref

import pytest
import torch
import transformers
from models import VOCABULARY, prompts, tiny, tiny_with_vision
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import hipgraph

REPLAYED = """
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 olmo3 granite cohere2 glm4
    starcoder2 stablelm smollm3 exaone4 gpt2 gpt_neox gptj gpt_bigcode opt falcon bloom
    mixtral qwen3_moe olmoe gpt_oss deepseek_v3 qwen3_next lfm2 mamba
    t5 mt5 bart mbart whisper
""".split()  # noqa: SIM905
# The first takes its window from the length of its cache, and the second has no cache.
EAGER = {"gpt_neo": {"attention_types": [[["global", "local"], 2]]}, "openai-gpt": {}}


def generate_all(model, cases, **options):
    torch.manual_seed(1)
    return [model.generate(**case, **{"max_new_tokens": 16} | options) for case in cases]


def assert_same(model, cases, **options):
    """Returns the statistics of an accelerated run that gave the tokens of an ordinary one."""
    expected = generate_all(model, cases, **options)
    engine = hipgraph.accelerate(model)
    assert [it.tolist() for it in generate_all(model, cases, **options)] == [
        it.tolist() for it in expected
    ]
    return engine.stats()


def cases_for(model):
    """A prompt that grows past the window, one that starts past it, and padded batches."""
    return [prompts(model, lengths) for lengths in ([5], [20], [7, 3], [9, 15])]


@pytest.mark.parametrize("architecture", REPLAYED)
def test_an_architecture_is_replayed(device, architecture):
    model = tiny(architecture, device)
    stats = assert_same(model, cases_for(model))
    assert (stats.captures, stats.eager) == (2, {"warm_up": 2}) and stats.replays >= 60


@pytest.mark.parametrize("architecture", EAGER)
def test_an_architecture_is_eager_and_says_why(device, one_warning, architecture):
    model = tiny(architecture, device, **EAGER[architecture])
    with one_warning("eagerly", marked=False):
        assert assert_same(model, cases_for(model)).entries == 0


def test_half_precision_is_replayed_only_where_transformers_vouches(device, one_warning):
    model = tiny("llama", device).bfloat16()
    inputs, outputs = prompts(model, [9]), {"return_dict_in_generate": True, "output_logits": True}
    # Rounding may change a near tie, so both runs are held to one text.
    outputs |= {"prefix_allowed_tokens_fn": lambda _, ids: [len(ids)]}
    [expected], engine = generate_all(model, [inputs], **outputs), hipgraph.accelerate(model)
    assert_close(
        generate_all(model, [inputs], **outputs)[0].logits, expected.logits, atol=0.3, rtol=0
    )
    assert engine.stats().replays == 15
    model = tiny("gpt_neo", device, **EAGER["gpt_neo"]).bfloat16()
    with one_warning("only float32", marked=False):
        assert assert_same(model, [inputs]).replays == 0


def test_a_model_that_sees_images_of_any_size(device):
    model, cases = tiny_with_vision(device), []
    for side in (4, 6):
        inputs = prompts(model, [20])
        inputs["input_ids"][0, 3 : 3 + side * side // 4] = 2
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == 2).int()
        inputs["pixel_values"] = torch.randn(side * side, 24, device=device)
        cases.append(inputs | {"image_grid_thw": torch.tensor([[1, side, side]], device=device)})
    stats = assert_same(model, cases)
    assert (stats.captures, stats.replays) == (1, 30)


@pytest.mark.parametrize("architecture", ["gemma3_text", "t5", "lfm2"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_p": 0.9, "temperature": 1.5, "repetition_penalty": 1.2},
        {"do_sample": True, "num_return_sequences": 3},
        {"num_beams": 3},
        {"eos_token_id": [*range(3, 20)]},
        {"cache_implementation": "static", "disable_compile": True},
    ],
)
def test_an_option_is_replayed(device, architecture, options):
    model = tiny(architecture, device)
    assert assert_same(model, cases_for(model), **options).replays > 10


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"use_cache": False}, "one token at a time"),
        ({"output_attentions": True}, "attentions"),
    ],
)
def test_an_option_is_eager_and_says_why(device, one_warning, options, words):
    model = tiny("llama", device, attn_implementation="eager")
    with one_warning(words, marked=False):
        stats = assert_same(model, cases_for(model), **options)
    assert (stats.replays, stats.eager) == (0, {"unsupported": 60})


@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 3}, {"guidance_scale": 1.5}])
def test_passes_of_other_kinds_may_come_between_replays(device, options):
    model = tiny("llama", device)
    assert assert_same(model, [prompts(model, [9])], max_new_tokens=40, **options).replays


def test_prompts_of_one_token_and_of_embeddings(device):
    model = tiny("llama", device)
    embeddings = {"inputs_embeds": torch.randn(2, 6, 64, device=device)}
    assert assert_same(model, [prompts(model, [1]), embeddings]).replays == 30


def test_a_text_that_outgrows_its_bucket(device, monkeypatch):
    monkeypatch.setattr(hipgraph._accelerate, "_MOST_EXPECTED_TOKENS", 4)
    model = tiny("gemma3_text", device)
    assert assert_same(model, [prompts(model, [120, 100])]).captures == 2


def test_the_encoders_length_shares_a_bucket(device):
    model = tiny("t5", device)
    cases = [{"input_ids": prompts(model, [length])["input_ids"]} for length in (31, 4, 17, 32)]
    assert assert_same(model, cases).captures == 2


def test_scores_states_and_the_cache_last_and_continue(device):
    model = tiny("gemma3_text", device)
    first, other = prompts(model, [8]), prompts(model, [11])
    outputs = {"return_dict_in_generate": True, "output_logits": True, "output_hidden_states": True}

    def converse():
        turn = model.generate(**first, max_new_tokens=9, **outputs)
        model.generate(**other, max_new_tokens=20, **outputs)
        cache = turn.past_key_values
        kept = [(layer.keys.clone(), layer.get_seq_length()) for layer in cache.layers]
        ids = torch.cat([turn.sequences, other["input_ids"]], 1)
        reply = model.generate(ids, past_key_values=cache, max_new_tokens=9)
        return turn.logits, turn.hidden_states, kept, reply

    expected, engine = converse(), hipgraph.accelerate(model)
    assert_close(converse(), expected, atol=1e-4, rtol=1e-4)
    assert engine.stats().replays > 30


def test_a_streamer_hears_each_token_from_another_thread(device):
    model, heard = tiny("llama", device), []
    inputs = prompts(model, [6])
    [expected] = generate_all(model, [inputs])

    class Streamer(transformers.generation.BaseStreamer):
        def put(self, value):
            heard.extend(value.flatten().tolist())

        def end(self):
            heard.append("end")

    engine = hipgraph.accelerate(model)
    for _ in range(2):
        thread = threading.Thread(
            target=generate_all, args=(model, [inputs]), kwargs={"streamer": Streamer()}
        )
        thread.start()
        thread.join()
    assert heard == [*expected[0].tolist(), "end"] * 2 and engine.stats().replays == 30


def test_a_call_during_another_is_eager(device, one_warning):
    model, inner = tiny("llama", device), []
    inputs, other = prompts(model, [6]), prompts(model, [9])
    expected = generate_all(model, [inputs, other])

    def meanwhile(ids, scores):
        if ids.shape[1] == 12:
            thread = threading.Thread(target=lambda: inner.extend(generate_all(model, [other])))
            thread.start()
            thread.join()
        return scores

    hipgraph.accelerate(model)
    with one_warning("another `generate` call", marked=False):
        outer = generate_all(model, [inputs], logits_processor=[meanwhile])
    assert_close(outer + inner, expected)


def test_a_call_under_a_dispatch_mode_is_eager(device, one_warning):
    model = tiny("llama", device)
    cases = [prompts(model, [6])]
    expected, engine = generate_all(model, cases), hipgraph.accelerate(model)
    with one_warning("dispatch mode", marked=False), FlopCounterMode(display=False):
        assert_close(generate_all(model, cases), expected)
    assert engine.stats().replays == 0


def test_a_call_that_is_interrupted_leaves_the_model_usable(device):
    model = tiny("llama", device)
    inputs = prompts(model, [6])
    expected, engine = generate_all(model, [inputs]), hipgraph.accelerate(model)

    def interrupt(ids, scores):
        if ids.shape[1] == 12:
            raise KeyboardInterrupt
        return scores

    with pytest.raises(KeyboardInterrupt):
        generate_all(model, [inputs], logits_processor=[interrupt])
    assert "forward" not in vars(model)
    assert_close(generate_all(model, [inputs]), expected)
    assert engine.stats().captures == 1


def test_a_replaced_weight_takes_effect_and_is_freed(device):
    model = tiny("llama", device)
    cases, old = cases_for(model), weakref.ref(model.lm_head.weight.untyped_storage())
    assert_same(model, cases)
    model.lm_head.weight = torch.nn.Parameter(torch.randn(VOCABULARY, 64, device=device))
    results = generate_all(model, cases[:1])
    assert old() is None
    hipgraph.restore(model)
    assert_close(results, generate_all(model, cases[:1]))


@pytest.mark.parametrize("is_of_the_class", [False, True])
def test_a_replaced_forward_takes_effect(device, monkeypatch, is_of_the_class):
    model = tiny("llama", device)
    cases, owner = [prompts(model, [6])], type(model) if is_of_the_class else model
    assert_same(model, cases)
    usual = owner.forward

    @functools.wraps(usual)
    def forward(*args, **kwargs):
        output = usual(*args, **kwargs)
        output.logits = -output.logits
        return output

    monkeypatch.setattr(owner, "forward", forward)
    results = generate_all(model, cases)
    hipgraph.restore(model)
    assert_close(results, generate_all(model, cases))


@pytest.mark.parametrize("is_of_a_layer", [True, False])
def test_a_patch_of_the_librarys_code_takes_effect(device, monkeypatch, one_warning, is_of_a_layer):
    model, source = tiny("llama", device), transformers.models.llama.modeling_llama
    cases = [prompts(model, [6])]
    assert_same(model, cases)
    if is_of_a_layer:
        monkeypatch.setattr(source.LlamaMLP, "forward", lambda _, states: -states)
    else:
        monkeypatch.setattr(source, "apply_rotary_pos_emb", lambda q, k, *_: (-q, k))
    name = "LlamaMLP.forward" if is_of_a_layer else "apply_rotary_pos_emb"
    with one_warning(f"`{name}`", marked=False):
        results = generate_all(model, cases)
    hipgraph.restore(model)
    assert_close(results, generate_all(model, cases))


def test_a_changed_setting_takes_effect(device, one_warning):
    model = tiny("llama", device)
    cases = [prompts(model, [6])]
    assert_same(model, cases)
    model.model.layers[0].self_attn.scaling = 4.0
    with one_warning("scaling` was 0.25, then 4.0", marked=False):
        results = generate_all(model, cases)
    hipgraph.restore(model)
    assert_close(results, generate_all(model, cases))


def test_a_hook_sees_each_step_once(device, one_warning):
    model, seen = tiny("llama", device), []
    hipgraph.accelerate(model)
    generate_all(model, [prompts(model, [6])])
    model.model.norm.register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    with one_warning("`model.norm` has a hook", marked=False):
        generate_all(model, [prompts(model, [6])])
    assert seen == [6] + [1] * 15


@pytest.mark.parametrize("is_in_place", [True, False])
def test_state_outside_the_cache_advances_once_a_step(device, one_warning, is_in_place):
    class Counting(torch.nn.Module):
        def forward(self, states):
            self.count = self.count.add_(1) if is_in_place else self.count + 1
            return states * self.count.cos()

    model = tiny("llama", device)
    model.model.norm, inputs = Counting(), prompts(model, [6])
    model.model.norm.count = torch.zeros((), device=device)
    expected = generate_all(model, [inputs])
    model.model.norm.count.zero_()
    hipgraph.accelerate(model)
    with one_warning("eagerly", marked=False):
        assert_close(generate_all(model, [inputs]), expected)
    assert model.model.norm.count == 16


def test_dropout_draws_what_it_drew_before(device, one_warning):
    model = tiny("gpt2", device).train()
    with one_warning("random numbers", marked=False):
        assert assert_same(model, cases_for(model), do_sample=True).replays == 0


def test_it_can_be_undone_and_is_not_copied(device):
    model = tiny("llama", device)
    cases, attributes = [prompts(model, [6])], set(vars(model))
    hipgraph.accelerate(model)
    engine = hipgraph.accelerate(model)
    expected = generate_all(model, cases)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.lm_head.weight.neg_()
    for other in copies:
        assert_close(generate_all(other, cases), expected)
    hipgraph.restore(model)
    generate_all(model, cases)
    assert set(vars(model)) == attributes
    assert (engine.stats().replays, engine.stats().entries) == (15, 0)


def test_a_dropped_model_is_freed(device):
    model = tiny("llama", device)
    assert_same(model, [prompts(model, [6])])
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    del model
    gc.collect()
    assert weight() is None


def test_a_cache_over_the_limit_is_eager(device, one_warning):
    model = tiny("llama", device)
    engine = hipgraph.accelerate(model, max_bytes=1000)
    with one_warning("raise `max_bytes`", marked=False):
        generate_all(model, cases_for(model))
    assert engine.stats().eager == {"over_budget": 60}


def test_a_model_on_the_cpu_is_eager(one_warning):
    model = tiny("llama", "cpu")
    with one_warning("the model is on cpu", marked=False):
        assert assert_same(model, [prompts(model, [6])]).eager == {"cpu": 15}


def test_only_a_model_that_generates_is_taken():
    with pytest.raises(TypeError, match="hipgraph.Engine"):
        hipgraph.accelerate(torch.nn.Linear(1, 1))


@pytest.mark.gpu
def test_memory_is_level_over_a_thousand_calls(device):
    model, choice, limit = tiny("llama", device, num_hidden_layers=2), random.Random(0), 30 << 20
    lengths = [choice.choices([4, 60, 200, 400], k=choice.randint(1, 6)) for _ in range(100)]
    cases = [prompts(model, it) | {"max_new_tokens": choice.randint(1, 8)} for it in lengths]
    expected, engine = (
        [model.generate(**it) for it in cases],
        hipgraph.accelerate(model, max_bytes=limit),
    )
    gc.collect()  # Earlier tests' models must not be freed in the middle.
    torch.cuda.empty_cache()
    start, reserved, levels = torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), []
    for _ in range(10):
        for case, tokens in zip(cases, expected):
            assert torch.equal(model.generate(**case), tokens)
            assert max(engine.stats().bytes, torch.cuda.memory_allocated() - start) <= limit
        # What is reserved wanders by a segment or two, with where blocks happen to lie.
        levels.append(torch.cuda.memory_allocated() - start)
    print(engine.stats(), levels)
    assert engine.stats().evictions > 50 and len(set(levels[2:])) == 1
    engine.invalidate()
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (start, reserved)


@pytest.mark.download
def test_smollm2_gives_the_same_text(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [
        [{"role": "user", "content": text}] for text in ("Why is the sky blue?", "Count to ten.")
    ]
    options = {"add_generation_prompt": True, "padding": True, "return_tensors": "pt"}
    cases = [tokenizer.apply_chat_template(it, **options).to(device) for it in (chats[:1], chats)]
    tokens = 200 if device == "cuda" else 12
    assert assert_same(model, cases, max_new_tokens=tokens).replays >= 22
