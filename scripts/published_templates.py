"""Prints what Jinja2 makes of a folder of chat templates, over a range of conversations.

    python scripts/published_templates.py FOLDER

An ignored test in `src/model/text/chat/tests.rs` runs this and compares; see `docs/templates.md`.
The first line maps the name of each conversation to its variables. Each other line is a
file's name, its source, and its text for each conversation, or null where Jinja2 raises
an error.
"""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from template_table import DEFAULTS, render

Json = dict[str, Any]

ODD_TEXT = (
    ' \t"Café" & <b>it\'s</b> 中文 🌊 \\n {{ x }} 100%s\r\n\n\u2028end\xa0\x1f \n'
)


def turn(role: str, content: object, **more: object) -> Json:
    return {"role": role, "content": content, **more}


def tool(name: str, description: str, properties: Json, **more: object) -> Json:
    parameters = {"type": "object", "properties": properties, **more}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def field(kind: object, description: str, **more: object) -> Json:
    return {"type": kind, "description": description, **more}


def call(number: int, name: str, arguments: object) -> Json:
    function = {"name": name, "arguments": arguments}
    # Mistral's templates want an id of nine characters.
    return {"id": f"call{number:05}", "type": "function", "function": function}


def result(number: int, name: str, content: object) -> Json:
    return turn("tool", content, tool_call_id=f"call{number:05}", name=name)


CLOCK = tool("clock", "Tells the time.", {})
TIDE = tool(
    "tide",
    'The tide at a <port>, in\n\nmetres or "feet" & ½\'s.\n',
    {
        "port": field("string", "Such as Málaga.\nOr 釜山."),
        "unit": field("string", "Of height", enum=["m", "ft"], default="m"),
        "Days": field("integer", "", minimum=1, default=3),
        "exact": field("boolean", "No rounding", default=False),
    },
    required=["port"],
)
ROUTE = tool(
    "route",
    "Plans a voyage.",
    {
        "stops": field(
            "array",
            "In order",
            items={
                "type": "object",
                "properties": {
                    "name": field("string", "A port", nullable=True),
                    "depth": field("number", "Metres", default=2.0, minimum=0.5),
                },
                "required": ["name"],
            },
        ),
        "tags": field("array", "Free text", items={"type": "string"}, default=[]),
        "boat": field("object", "Its sizes", additionalProperties={"type": "number"}),
    },
    required=["stops", "boat"],
    additionalProperties=False,
)
FIT = tool(
    "fit",
    "Fits a curve.",
    {
        "label": field(["string", "null"], "If any", default=None),
        "order": {"anyOf": [{"type": "integer"}, {"type": "null"}], "enum": [1, None]},
        "seed": {"oneOf": [field("string", "A word"), {"type": "integer"}]},
    },
)

STEP = tool("step", "Moves on.", {"by": field("number", "Far", default=1e-05)})
PORT = {"type": "object", "properties": {"name": field("string", ODD_TEXT)}}
MOOR = tool(
    "moor",
    ODD_TEXT,
    {"port": {"$ref": "#/$defs/Port", "description": "Where"}},
    **{"$defs": {"Port": PORT}},
)

SYSTEM = turn("system", "Be brief.")
ASK = turn("user", "When is high tide?")
REPLY = turn("assistant", "At noon.")
AGAIN = turn("user", "And tomorrow?")
AT_PORT = {"port": 'Má"la\nga', "Days": 2, "exact": True}
TIDE_CALL = call(1, "tide", AT_PORT)
TIDE_RESULT = result(1, "tide", '{"height": 1.5}')
CALLS = [
    call(
        1, "route", {"stops": [{"name": None, "depth": 2.0}], "boat": {}, "tags": ["é"]}
    ),
    call(2, "fit", {"label": None, "seed": 0.1 + 0.2}),
    call(3, "clock", {}),
]
RESULTS = [result(1, "route", ODD_TEXT), result(2, "fit", ""), result(3, "clock", "9")]
REASONS = {"reasoning_content": "\nThe moon.\n", "thinking": "The moon."}

CHATS = {
    "one turn": [ASK],
    "system": [SYSTEM, ASK],
    "turns": [ASK, REPLY, AGAIN],
    "system and turns": [SYSTEM, ASK, REPLY, AGAIN, REPLY, ASK],
    "two users": [ASK, AGAIN],
    "last is a reply": [ASK, REPLY],
    "odd text": [turn(it, ODD_TEXT) for it in ("system", "user", "assistant", "user")],
    "empty": [turn(it, "") for it in ("system", "user", "assistant", "user")],
    "names": [ASK | {"name": "Zoë"}, REPLY | {"name": "bot"}, AGAIN],
    "think tags": [ASK, turn("assistant", "<think>\nMoon.\n</think>\n\nNoon."), AGAIN],
    "reasoning": [ASK, REPLY | REASONS, AGAIN],
    "text parts": [turn("user", [{"type": "text", "text": it} for it in ("a ", "b")])],
}
TOOL_CHATS = {
    "offered": [ASK],
    "offered, system": [SYSTEM, ASK, REPLY, AGAIN],
    "call": [ASK, turn("assistant", "", tool_calls=[TIDE_CALL]), TIDE_RESULT],
    "call, no content": [
        ASK,
        turn("assistant", None, tool_calls=[TIDE_CALL]),
        TIDE_RESULT,
    ],
    "call, reasoning": [
        ASK,
        REPLY | REASONS | {"tool_calls": [TIDE_CALL]},
        TIDE_RESULT,
    ],
    "call as text": [
        ASK,
        turn("assistant", "", tool_calls=[call(1, "tide", json.dumps(AT_PORT))]),
        TIDE_RESULT,
    ],
    "result as object": [
        ASK,
        turn("assistant", "", tool_calls=[TIDE_CALL]),
        result(1, "tide", {"height": 1.5, "error": None}),
    ],
    "call with floats": [
        ASK,
        turn("assistant", "", tool_calls=[call(1, "step", {"by": 1e-05, "to": 1e16})]),
        result(1, "step", "Done."),
    ],
    "calls": [
        SYSTEM,
        ASK,
        turn("assistant", "", tool_calls=CALLS),
        *RESULTS,
        REPLY,
        AGAIN,
    ],
}
OPTIONS: dict[str, Json] = {
    "": {},
    ", thinking": {"enable_thinking": True, "thinking": True},
    ", no thinking": {"enable_thinking": False, "thinking": False},
    ", effort": {"reasoning_effort": "high"},
    ", documents": {"documents": [{"title": "Tides", "text": ODD_TEXT}]},
    ", no prompt": {"add_generation_prompt": False},
}
TOOL_SETS = {
    "none": [],
    "flat": [TIDE],
    "nested": [CLOCK, TIDE, ROUTE],
    "unions": [FIT],
    "floats": [STEP],
    "references": [MOOR],
}


def conversations() -> Iterator[tuple[str, Json]]:
    for name, messages in CHATS.items():
        for suffix, options in OPTIONS.items():
            yield name + suffix, DEFAULTS | options | {"messages": messages}
    for name, messages in TOOL_CHATS.items():
        for kind, tools in TOOL_SETS.items():
            yield (
                f"{name}, tools {kind}",
                DEFAULTS | {"messages": messages, "tools": tools},
            )


def main() -> None:
    parser = argparse.ArgumentParser(description="Renders a folder of chat templates.")
    parser.add_argument("folder", type=Path, help="holds *.jinja")
    folder = parser.parse_args().folder
    variables = dict(conversations())
    print(json.dumps(variables))
    for file in sorted(folder.glob("*.jinja")):
        source = file.read_bytes().decode()
        texts = {name: render(source, each) for name, each in variables.items()}
        print(json.dumps([file.name, source, texts]))


if __name__ == "__main__":
    main()
