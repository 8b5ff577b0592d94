"""A tiny model that reasons, calls a tool and answers, always in the same words.

Its next token depends only on the last one. So its template ends each prompt with a white space
character that cues the reply.
"""

import json
import math
import shutil
import struct
from array import array
from itertools import pairwise
from pathlib import Path

LLAMA = Path("tests/fixtures/llama")
END = "<|im_end|>"

THOUGHT = "Ask the harbour."
SECOND_THOUGHT = "That will do."
ANSWER = "High water is at six."

TEMPLATE = r"""
{%- if tools %}
    {{- '<|im_start|>system\nCall these in <tool_call></tool_call> tags: ' }}
    {{- tools | tojson + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}
        {{- '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}
    {%- endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson + '}\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {%- set calls = tools and messages[-1].role != 'tool' %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is false %}
        {{- '<think>\n\n</think>\n\n' + ('\r' if calls else ' ') }}
    {%- elif calls %}
        {{- '\t' }}
    {%- endif %}
{%- endif %}"""


def write_model(folder: Path, tool: str, arguments: list[str]) -> None:
    """Writes a model that calls `tool`, with a token for each piece of `arguments`."""
    call = ["<tool_call>\n", f'{{"name": "{tool}", "arguments": ', *arguments]
    answer = ["High water", " is at", " six", ".", END]
    # In each script, a token is followed by the next.
    scripts = [
        ["\t", "<think>\n", "Ask the", " harbour.", "\n</think>\n\n", call[0]],
        ["\r", *call, "}\n</tool_call>", END],
        ["\n", "<think>\nThat", " will do.\n", "</think>\n\n", answer[0]],
        [" ", *answer],
        # For a message that is continued from a colon.
        [":", " six"],
    ]
    shutil.copytree(LLAMA, folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)

    tokenizer = json.loads((LLAMA / "tokenizer.json").read_text())
    vocab: dict[str, int] = tokenizer["model"]["vocab"]
    # Byte-level BPE spells white space with these letters.
    spelling = str.maketrans(" \n\t\r", "ĠĊĉč")
    following: dict[int, int] = {}
    for script in scripts:
        ids = [vocab.setdefault(it.translate(spelling), len(vocab)) for it in script]
        following.update(pairwise(ids))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    config = json.loads((LLAMA / "config.json").read_text()) | {
        "vocab_size": len(vocab),
        "tie_word_embeddings": False,
        "max_position_embeddings": 65536,
    }
    (folder / "config.json").write_text(json.dumps(config))
    write_weights(folder, len(vocab), config["hidden_size"], following)


def write_weights(
    folder: Path, rows: int, width: int, following: dict[int, int]
) -> None:
    """A token's embedding picks its follower's row of the head, and the layers add nothing."""
    embedding = array("f", [0.0]) * (rows * width)
    head = array("f", embedding)
    for column, (token, follower) in enumerate(following.items()):
        embedding[token * width + column] = 1
        head[follower * width + column] = 10
    tensors = {
        "model.embed_tokens.weight": ([rows, width], embedding),
        "lm_head.weight": ([rows, width], head),
        "model.norm.weight": ([width], array("f", [1.0]) * width),
    }

    original = (LLAMA / "model.safetensors").read_bytes()
    [length] = struct.unpack_from("<Q", original)
    for name, entry in json.loads(original[8 : 8 + length]).items():
        if name.startswith("model.layers."):
            tensors[name] = (
                entry["shape"],
                array("f", [0.0]) * math.prod(entry["shape"]),
            )

    entries, data = {}, b""
    for name, (shape, values) in tensors.items():
        start, data = len(data), data + values.tobytes()
        offsets = [start, len(data)]
        entries[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    contents = struct.pack("<Q", len(header)) + header + data
    (folder / "model.safetensors").write_bytes(contents)
