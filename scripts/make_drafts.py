"""Writes drafts.json beside each tiny model that has a draft (MTP) head.

    pip install torch "transformers>=5.27" gguf sentencepiece protobuf
    python scripts/make_drafts.py

transformers has no such head, so this builds one of its layers and norms, in float32.
The head's entry at position i joins token i + 1 with the hidden state at i, and guesses
token i + 2. That state is what the model's last norm gave, or after a draft the head's.

Round n has the drafts that follow the prompt and the first n tokens, counted from 1.
"""

import copy
import itertools
import tempfile
from pathlib import Path
from typing import Any

import gguf
import routing
import torch
from gguf_models import write_original
from gguf_weights import merge_gates, stored_name, unpacked_model
from hybrid_gguf_models import HYBRID_GGUF_MODELS
from make_references import FIXTURES, STORY, choose, greedy, write_json
from safetensors.torch import load_file
from tiny_files import read_model
from transformers import AutoTokenizer

PROMPT_TOKENS, NEW_TOKENS, DRAFTS = 40, 24, 3
# So many prompts are tried, for the one that is furthest from a tie.
CANDIDATES = 100
GGUF_NAMES = {
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}


def empty_head(model: Any) -> Any:
    """A model of one layer with no embedding, whose tensors have the head's names."""
    config = copy.deepcopy(model.config)
    config.num_hidden_layers, config.layer_types = 1, ["full_attention"]
    head, width = type(model.model)(config).eval(), config.hidden_size
    del head.embed_tokens
    head.fc = torch.nn.Linear(2 * width, width, bias=False)
    head.pre_fc_norm_embedding = copy.deepcopy(head.norm)
    head.pre_fc_norm_hidden = copy.deepcopy(head.norm)
    return head


def safetensors_head(model: Any, folder: Path) -> Any:
    head, stored = empty_head(model), load_file(folder / "model.safetensors")
    own = (name for name in stored if name.startswith("mtp."))
    head.load_state_dict({name.removeprefix("mtp."): stored[name] for name in own})
    return head


def gguf_head(model: Any, file: Path, architecture: str) -> Any:
    head, layer = empty_head(model), model.config.num_hidden_layers
    stored = {
        tensor.name: torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        for tensor in gguf.GGUFReader(file).tensors
    }
    merge_gates(stored, interleaved=False)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], layer + 1)
    for name, weight in head.named_parameters():
        if name in GGUF_NAMES:
            values = stored[f"blk.{layer}.{GGUF_NAMES[name]}"]
        else:
            usual = name.replace("layers.0", f"model.layers.{layer}")
            values = stored[stored_name(usual, names)]
        # A file holds the gains themselves.
        weight.data.copy_(values.reshape(weight.shape) - float("norm" in name))
    return head


def round_after(model: Any, head: Any, known: list[int]) -> dict[str, Any]:
    hidden = model.model(torch.tensor([known[:-1]])).last_hidden_state
    tokens, steps = known[1:], []
    for _ in range(DRAFTS):
        embedded = model.model.embed_tokens(torch.tensor([tokens]))
        halves = head.pre_fc_norm_embedding(embedded), head.pre_fc_norm_hidden(hidden)
        entries = head.fc(torch.cat(halves, -1))
        last = head(inputs_embeds=entries, use_cache=False).last_hidden_state[:, -1:]
        steps.append(choose(model.lm_head(last)[0, 0], None))
        hidden, tokens = torch.cat([hidden, last], 1), [*tokens, steps[-1].token]
    return {
        "drafts": [step.token for step in steps],
        "margins": [round(step.margin, 5) for step in steps],
    }


def write_drafts(model: Any, head: Any, source: Path, folder: Path) -> None:
    story = AutoTokenizer.from_pretrained(source)(STORY).input_ids

    def reply(start: int) -> tuple[float, list[int], list[int]]:
        prompt = story[start : start + PROMPT_TOKENS]
        with routing.recorded(model) as routes:
            steps = list(itertools.islice(greedy(model, prompt), NEW_TOKENS))
        tokens = [step.token for step in steps]
        ends = set(tokens) & set(model.generation_config.eos_token_id)
        is_varied = len(set(tokens)) >= NEW_TOKENS / 2
        is_sound = is_varied and not ends and routing.is_firm(routes)
        return is_sound * min(step.margin for step in steps), prompt, tokens

    margin, prompt, tokens = max(map(reply, range(CANDIDATES)))
    if not margin:
        raise SystemExit(f"each reply of {folder.name} ends, repeats or has a tie")
    known = (prompt + tokens[:count] for count in range(1, NEW_TOKENS))
    rounds = [round_after(model, head, it) for it in known]
    reference = {"prompt": prompt, "tokens": tokens, "rounds": rounds}
    write_json(reference, folder / "drafts.json")
    print(f"wrote {folder.name}, whose tokens lead by {margin:.3f} or more", flush=True)


def main() -> None:
    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for folder in (FIXTURES / "qwen3_5", FIXTURES / "qwen3_5_moe"):
        model = read_model(folder)
        write_drafts(model, safetensors_head(model, folder), folder, folder)
    for spec in HYBRID_GGUF_MODELS:
        if "--no-mtp" in spec.converter_flags:
            continue
        name = spec.tiny.name
        file = FIXTURES / "gguf" / name / f"{name}-{spec.mix}.gguf"
        with tempfile.TemporaryDirectory() as scratch:
            original = Path(scratch) / name
            write_original(spec, original)
            model = unpacked_model(original, file)
            write_drafts(model, gguf_head(model, file, name), original, file.parent)


if __name__ == "__main__":
    main()
