"""Writes what Jinja2 makes of a table of chat templates, for the tests to compare with.

    python scripts/template_table.py          # rewrites tests/fixtures/templates.jsonl
    python scripts/template_table.py --check  # fails if that file is out of date

It needs only jinja2, which it sets up as transformers does. The first line of the file
is the variables. Each other line is a template and its text, or null where Jinja2
raises an error.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

TABLE = Path(__file__).resolve().parent.parent / "tests/fixtures/templates.jsonl"

DEFAULTS: dict[str, Any] = {
    "tools": None,
    "documents": None,
    "add_generation_prompt": True,
    "bos_token": "<s>",
    "eos_token": "</s>",
}

MESSAGES = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": 'It\'s <b>2 & 2</b>, "café" 🌊?'},
    {"role": "assistant", "content": "<think>\nsum\n</think>\n\nFour."},
    {"role": "user", "content": ""},
]

# In the tables below, a semicolon or a line break separates one entry from the next.

# One value of each kind. `tools` is None, and `absent` is undefined.
VALUES = "tools; absent; true; 3; 2.0; 0.00001; ' a '; [2, 1]; {'b': 1, 'a': none}"

# Each is applied to every one of VALUES, as `x`.
OF_ANY_VALUE = "x; x is iterable; x is sequence; x | string; x | trim; x | tojson"

STRINGS = (
    r"""''; '\x1f a\xa0 b\x1cc \n\x1f'; "they're 2nd-RATE"; 'a\r\nb\rc\u2028\nd\n'"""
)

# Each is applied to every one of STRINGS, as `x`.
OF_ANY_STRING = r"""
x.strip(); x.lstrip(); x.rstrip(); x.strip('\nat'); x | trim; x | trim('\nat'); x.title()
x.split(); x.splitlines() | tojson; x.splitlines(true) | tojson
x | indent; x | indent(2, true); x | indent(width=1, first=true, blank=true)
"""

EXPRESSIONS = r"""
messages | tojson; messages[1] | tojson(indent=2); messages[1:] | tojson(ensure_ascii=true)
{'b': [1, {}], 'a': []} | tojson(indent=0); {'b': [1, {}], 'a': []} | tojson(indent='\t')
{'b': [1, 2], 'a': {'d': 1, 'c': 2}} | tojson(sort_keys=true, separators=(',', ':'))
{'b': [1, 2]} | tojson(indent=1, separators=[' ,', '=']); [1] | tojson(separators=(',',))
['é'] | tojson(indent=none, ensure_ascii=false); [1] | tojson(width=2)
{2: 1, 2.5: 2, true: 3, none: 4} | tojson; {(1, 2): 3} | tojson
'\x00\x1f\x7f\b\f/\\\u2028' | tojson; '\x7f\u2028' | tojson(ensure_ascii=true)
[1.0, -0.0, 0.1, 1e15, 1e16, 1.5e300, 0.0001, 0.00001, 2 ** 70] | tojson
['nan' | float, 'inf' | float, '-inf' | float] | tojson

dict(a=1); dict({'a': 1}, b=2); dict(messages[0] | items | list + [('role', 1)]); dict([1])
raise_exception('no'); strftime_now('%%'); strftime_now('%Y-%m-%d %H:%M') | length
messages[2].content.split('</think>')[-1].lstrip('\n'); messages[0].get('name', 1)
messages.append(1); messages[0].update({'a': 1}); '%s-%d' | format('a', 1); 1e16
"""

# The differences that remain, which the tests list with our results.
DIFFERENCES = r"""
'%s' % 'a'; 'a b'.rsplit(); 'a b'.split(maxsplit=1); 'a' | center; '<' | escape; 'a' | int
[1] | tojson(true); 0.00001 ~ ''; [0.00001]; ['\xa0']; [absent]; '\/'; '½'.isdigit()
'a' | safe + '<'; {'items': 1}.items == 1; namespace() is mapping; none | list
"""

TEMPLATES = [
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {# c #}\nd\n\n",
    "a\r\n{% if true %}\r\nb\rc{{ 'd\r\ne' }}{% endif %}\r",
    "{% for n in range(9) %}{% if n % 2 %}{% continue %}{% endif %}{{ n }}{% endfor %}",
    "{% for n in range(9) %}{% if n > 2 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{% include 'config.json' %}",
    "{% for tool in tools %}T{% endfor %}",
    "é{# it's #}{ {{ {'a': {'b': '\\'}'}} }}{%- for a, b in\ntools-%}{% endfor %}",
    "{% for tool in absent %}T{% else %}E{% endfor %}",
    "{% for tool in tools or [1] %}T{% endfor %}",
    "{% for c in 'abc' %}{{ loop.last }}{{ loop.length }}{% endfor %}",
    "{% for c in ['a', 'ab', 'x'] if c in 'abc' %}{{ c }}{% endfor %}",
    "{% for c in ['a', 'ab', 'x'] if c is in 'abc' %}{{ c }}{% endfor %}",
    "{% for key, value in messages[0].items() +%}\n{{ key }}={{ value }}{% endfor %}",
    "{% for n in [1, [2]] recursive %}{{ loop(n) if n is iterable else n }}{% endfor %}",
    "a\n  {% generation %}\n b\n  {%- endgeneration -%}\n c",
    "{% set a = 1 %}{%generation%}{% set a = 2 %}{% endgeneration %}{{ a }}",
    "{% set generation = 1 %}{{ generation }}",
    "{% raw %}{{ ' {% generation %}{% endraw %}{% generation %}a{% endgeneration %}",
    "{% raw %}endraw {% for a in b %}{% endraw %}",
    "{{ '{% generation %}' }}{% set a = \"%}{% for a in b %}\" %}{{ a }}",
    "{% generation",
    "{{ 'a }}",
]


def entries(table: str) -> list[str]:
    return [entry for line in table.splitlines() if line for entry in line.split("; ")]


def templates() -> Iterator[str]:
    for values, expressions in (VALUES, OF_ANY_VALUE), (STRINGS, OF_ANY_STRING):
        for expression, value in product(entries(expressions), entries(values)):
            yield "{% set x = " + value + " %}{{ " + expression + " }}"
    for expression in entries(EXPRESSIONS + DIFFERENCES):
        yield "{{ " + expression + " }}"
    yield from TEMPLATES


class GenerationTag(Extension):
    """`{% generation %}` marks text for training. Its body is rendered in a scope of its own."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(
            parser.parse_statements(("name:endgeneration",), drop_needle=True)
        )


def to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value,
        ensure_ascii=ensure_ascii,
        indent=indent,
        separators=separators,
        sort_keys=sort_keys,
    )


def refuse(message: str) -> NoReturn:
    raise TemplateError(message)


@cache
def compiled(source: str) -> Template:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[GenerationTag, "jinja2.ext.loopcontrols"],
    )
    jinja.filters["tojson"] = to_json
    jinja.globals.update(
        raise_exception=refuse, strftime_now=datetime.now().astimezone().strftime
    )
    return jinja.from_string(source)


def render(source: str, variables: dict[str, Any]) -> str | None:
    try:
        return compiled(source).render(variables)
    except Exception:  # noqa: BLE001 - a template can raise any of Python's errors.
        return None


def rows() -> Iterator[Any]:
    variables = DEFAULTS | {"messages": MESSAGES}
    yield variables
    for template in templates():
        yield [template, render(template, variables)]


def main() -> None:
    parser = argparse.ArgumentParser(description="Writes the table of chat templates.")
    parser.add_argument(
        "--check", action="store_true", help="compare, and write nothing"
    )
    check = parser.parse_args().check
    table = "".join(json.dumps(row) + "\n" for row in rows()).encode()
    if not check:
        TABLE.write_bytes(table)
    elif TABLE.read_bytes() != table:
        sys.exit(f"{TABLE} is out of date; run {sys.argv[0]} without --check")


if __name__ == "__main__":
    main()
