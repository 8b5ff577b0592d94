"""Writes what Jinja2 makes of a table of chat templates, for the tests to compare with.

    python scripts/template_table.py          # rewrites tests/fixtures/templates.jsonl
    python scripts/template_table.py --check  # fails if that file is out of date

It needs only jinja2, which it sets up as transformers does. The first line of the file
is the conversation. Each other line is a template and its text, or null where Jinja2
raises an error.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from datetime import datetime
from itertools import product
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

TABLE = Path(__file__).resolve().parent.parent / "tests/fixtures/templates.jsonl"

MESSAGES = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": 'It\'s <b>2 & 2</b>, "café" 🌊?'},
    {"role": "assistant", "content": "<think>\nsum\n</think>\n\nFour."},
    {"role": "user", "content": ""},
]

# In the tables below, a semicolon or a line break separates one entry from the next.

# One value of each kind. `tools` is None, and `absent` is undefined.
VALUES = """
tools; absent; true; 0; 3; 2.5; ''; 'Ab c'; []; [2, 1]; (1, 'a'); {}; {'b': 1, 'a': none}
"""

# Each is applied to every one of VALUES, as `x`.
OF_ANY_VALUE = """
x; x is defined; x is undefined; x is none; x is boolean; x is true; x is false; x is integer
x is float; x is number; x is string; x is mapping; x is iterable; x is sequence
not x; x or 'else'; x ~ '!'; [x]; x == 0; x == ''; x != none; x in [0, '', none]; x.role is defined
x | string; x | length; x | list; x | tojson; x | default('d'); x | default('d', true); x | trim
x | upper; x | int; x | float; x | join('-'); x | items | list; x | first; x | last
x | select | list; x | map('string') | list; x | selectattr('role') | list
'<%s>' % x; '<%r>' % (x,); '<{}>'.format(x); 'a' + x; 'a' in x; x[0]; x[1:]
"""

STRINGS = r"""
''; ' a  b\tc \n'; 'é,b,,é'; "they're 2nd-RATE"; 'a\r\nb\rc\n\n'
"""

# Each is applied to every one of STRINGS, as `x`.
OF_ANY_STRING = """
x.split(); x.split(','); x.split(',', 1); x.split(none, 1); x.split(maxsplit=1); x.split('')
x.split(sep=',', maxsplit=0); x.rsplit(); x.rsplit(',', 1); x.rsplit(none, 1); x.rsplit(',', -1)
x.splitlines(); x.splitlines(true); x.partition(','); x.rpartition(','); x.strip(); x.lstrip()
x.rstrip(); x.strip('é '); x.removeprefix('é,'); x.removesuffix(',é'); x.find('b'); x.find('é', 1)
x.find('', 99); x.rfind('é'); x.rfind(',', 0, -2); x.index('b'); x.rindex(','); x.count(',')
x.count(''); x.count(',', 2); x.startswith('é'); x.startswith(('a', ' ')); x.startswith('b', 2)
x.endswith(('é', 'E')); x.endswith('b', 0, 3); x.replace(',', '--'); x.replace(',', '', 1)
x.upper(); x.lower(); x.title(); x.capitalize(); x.swapcase(); x.istitle(); x.islower()
x.isalpha(); x.isspace(); x.ljust(9, '.'); x.rjust(9); x.center(9, '*'); x.zfill(8)
x.join(['1', '2']); x[::-1]; x[-1:]; x[1:-1:2]; x | title; x | capitalize; x | center(9)
x | indent; x | indent(2, true); x | indent('> ', blank=true); x | replace('b', 'B'); x | reverse
x | wordcount; x | truncate(5, true, '~', 0); x | escape; x | safe
"""

EXPRESSIONS = r"""
messages; messages | tojson; messages[1] | tojson(indent=2); messages[1].content | tojson(true)
messages[-1]['role']; messages[9] is defined; messages[9].role; messages[::-1][0]; documents
add_generation_prompt; bos_token + eos_token; pad_token is defined; messages.0.role
messages[2].content.split('</think>')[-1].lstrip('\n'); 'tool_calls' in messages[0]
messages | map(attribute='role') | unique | join(', '); messages | map(attribute='x', default=1) | list
messages | selectattr('role', 'equalto', 'user') | list | length
messages | rejectattr('role', 'in', ['user', 'system']) | first
messages | selectattr('content') | map(attribute='content') | map('length') | sum
messages | sort(attribute='role', reverse=true) | map(attribute='role') | list
messages | groupby('role') | map('first') | list; messages[0] | dictsort
messages[0].get('name'); messages[0].get('name', 1); messages[0].keys() | list
messages[0].values() | list; messages[0].items() | list; messages[0].copy()
messages.index(messages[2]); messages.index(1); messages.count(messages[0]); messages[:1].copy()
messages.append(1); messages.pop(); messages[0].update({'a': 1}); messages[0].pop('role')
dict(a=1, b=[2]); dict({'a': 1}, b=2); dict([('a', 1)]); range(3) | list; range(5, 0, -2) | list
raise_exception('no'); strftime_now('%%'); strftime_now('%Y-%m-%d %H:%M') | length; absent()
raise_exception is callable; 'a' is callable; strftime_now is defined; 'a' | absent; 'a'.absent()

{'b': [1, {}], 'a': []} | tojson(indent=0); {'b': [1, {}], 'a': []} | tojson(indent='\t')
{'b': [1, 2], 'a': {'d': 1, 'c': 2}} | tojson(sort_keys=true); [1, [2]] | tojson(indent=-1)
{'b': [1, 2]} | tojson(separators=(',', ':')); {'b': [1, 2]} | tojson(indent=1, separators=[' ,', '='])
{'b': 'é', 'a': 1} | tojson(false, none, none, true); {'é': '🌊'} | tojson(ensure_ascii=true)
[1] | tojson(indent=none, ensure_ascii=false); [1] | tojson(2); [1] | tojson(width=2)
[1] | tojson(true, ensure_ascii=true); [1] | tojson(separators=(',',)); {(1, 2): 3} | tojson
{2: 1, 2.5: 2, true: 3, none: 4} | tojson; {10: 1, 9: 2} | tojson(sort_keys=true)
'\x00\x1f\x7f\b\f/\\\u2028' | tojson; '\x7f\u2028' | tojson(ensure_ascii=true)
[1.0, -0.0, 0.1, 1e15, 1e16, 1.5e300, 0.0001, 0.00001, 2 ** 70] | tojson
['nan' | float, 'inf' | float, '-inf' | float] | tojson; namespace(a=1) | tojson

'x%s' % 'a'; '%s and %s' % ('a', 1); '%(b)s %(a)d' % {'a': 1, 'b': 'c'}; '%d%%' % 5; '%s' % ()
'%5s|%-5s|%.1s' % ('a', 'b', 'cd'); '%05d %+d %x %o' % (42, 1, 255, 8); '%.2f %e %g' % (2.5, 1e3, 0.5)
'%d' % 2.7; '%d' % 'a'; '%s %s' % 'a'; '%s' % ('a', 'b'); 'a' % 1; '%c' % 65; '%s' % 'a' ~ 'b'
'%s!' % messages[0].role | upper; '%s-%s' | format(1, 'a'); '%(a)s' | format(a=1); '%r' % "it's"
'{} {}'.format(1, 'a'); '{1}{0}{{}}'.format('a', 'b'); '{a:>4}|{b:.2f}'.format(a='x', b=1)
'{0[role]}'.format(messages[0]); '{:,}'.format(1234567); '{}'.format()

7 % 3; -7 % 3; 7 % -3; 7.5 % 2; 1 % 0; (messages | length) % 3; (messages | length) % -3
7 // 2; -7 // 2; 7 // -2; 7.0 // 2; 7 / 2; 4 / 2; 1 / 0; 2 ** 10; 2 ** -1; 2 ** 0.5; 1 + 2 * 3 - 4
0.1 + 0.2; 1e15; 1e16; 0.00001; [1e16, 1.0]; 1e16 ~ ''; 1_000; 0x1f; true + 1; 1 == 1.0; true == 1
1 < 2 < 3; 'a' < 'B'; [1, 2] < [1, 3]; 'ab' * 2; 2 * [1]; [1] + [2]; (1,) + (2,); (1,); [1] == (1,)
'a' 'b'; 1 if false; 1 if false else 2 if true else 3; 0 and 1; 'a' not in 'abc'; not 'a' in 'b'
None; True; ["it's", 'a"b', 'a\'"\n\\', 'é\x01']; '\u00e9\t'; '\d'; '\/'
2.5 | round; 3.5 | round; 2.567 | round(2); 2.1 | round(0, 'ceil'); 2.9 | round(method='floor')
7 | round; -2 | abs; '12' | int; ' 12 ' | int; '2.9' | int; 'x' | int(7); 'ff' | int(base=16)
'1.5' | float; 'x' | float(1.5); 4 is even; 4 is odd; 9 is divisibleby 3; 1 is in [1]; 2 is gt 1
none is sameas none; 'ab' is lower; 'A1' is upper; '1' is lower; 'trim' is filter; 'odd' is test
['b', 'A', 'a'] | sort; ['b', 'A', 'a'] | sort(case_sensitive=true); ['a', 'A'] | unique | list
[3, 1] | min; ['a', 'B'] | max; [] | max; [1, 2] | sum(start=3); [{'n': 2}] | sum(attribute='n')
messages | join(',', attribute='role'); messages | max(attribute='role'); [1, none] | join
[1, 2, 3] | batch(2) | list; [1, 2, 3] | batch(2, 0) | list; [1, 2, 3] | slice(2) | list
[1, 2, 3] | reject('odd') | list; [1, 2] | reverse | list; [1, 2] | count; 'xax' | trim('x')
'aaa' | replace('a', 'b', 2); absent | d('d'); '' | default('d', boolean=true)
'one two three four' | truncate(12); 'one two three four' | truncate(length=9, leeway=0)
'-7'.zfill(4); '12'.isdigit(); '½'.isdigit(); '12'.isdecimal(); 'a1'.isalnum(); 'Ab Cd'.istitle()
'\x1fa\xa0'.strip(); 'a\x0bb\u2028c'.splitlines(); 'ab'.center(5); 'a'.partition('')
(messages + []).count(messages[0]); (messages + [])[-1]; messages[1:] == messages[1:] + []; (1, 2)[1:]
range(3) is sequence; messages[:1] + messages[3:]; [1] + [] == [1]; messages[1:][-1].role; ([1] + [2]) * 2
messages | selectattr('role', 'ne', 'user') | map(attribute='content') | join('\n') | trim | length
messages[0]['role'] in ['user', 'system']; 'role' in messages[0]; messages[0].content is not string
messages | last | tojson; absent | default(none); absent | default; absent | length > 0; 1 is not none
messages | selectattr('name', 'undefined') | list | length; messages | map('tojson') | join | length
strftime_now('%d %b %Y') | length; strftime_now('%B %-d, %A') is string; '{!r}'.format('a'); -1 | abs
'aaa'.rsplit('aa'); '<a href="/">&' | e | e; none | sort; ' 1.5 ' | float; '%(a)s' % {}; 'a%' % ()
'%s' % true; '%d' % true; 'a' % []; '%5r|%-3d|%i' % ('a', 1, 2); 'a\n\tb'.expandtabs(); range(2) is iterable
messages[0].items() is iterable; messages[1:] is sequence; (messages + []) is sequence; 'abc'[1:] is string
(messages | reverse) is iterable; messages[1:] | tojson; messages[1:].index(messages[2]); [1, 2, 3][::-2]
'ß'.upper(); 'aB'.casefold(); 'a\tb'.expandtabs(4)
"""

TEMPLATES = [
    "{% if tools is iterable %}T{% endif %}",
    "{% if tools is defined and tools is not none and tools | length > 0 %}T{% endif %}",
    "{% for tool in tools %}T{% endfor %}",
    "{% for tool in absent %}T{% else %}E{% endfor %}",
    "a\n  {% if true %}\n  b\n  {% endif %}\n  {# c #}\nd\n\n",
    "a \n {%- if true -%} \n b {%+ endif +%}\n  {{ 1 }}\n {{- 2 -}} \n",
    "a\r\n{% if true %}\r\nb\rc{{ 'd\r\ne' }}{% endif %}\r",
    "{% raw %}{{ 1 % 2 }}{% generation %}{% endraw %}{{ '{% generation %}' }}",
    "a\n  {% generation %}\n b\n  {%- endgeneration -%}\n c",
    "{% set a = 1 %}{% generation %}{% set a = 2 %}{% endgeneration %}{{ a }}",
    "{% set generation = 1 %}{{ generation }}",
    "{% if 0 %}a{% elif [] %}b{% else %}c{% endif %}",
    "{% if false %}{{ 1 | absent }}{% endif %}a",
    "{% if true %}",
    "{% for m in messages %}{{ loop.index }}{{ loop.revindex0 }}{{ loop.last }}{% endfor %}",
    "{% for m in messages if m.role == 'user' %}{{ loop.length }}{{ loop.last }}{% endfor %}",
    "{% for m in messages %}{{ loop.previtem is defined }}{{ loop.nextitem }}{% endfor %}",
    "{% for m in messages %}{{ loop.cycle('a', 'b') }}{{ loop.changed(m.role[0]) }}{% endfor %}",
    "{% for m in messages %}{{ loop.cycle() }}{% endfor %}",
    "{% for c in 'abc' %}{{ loop.last }}{{ loop.length }}{% endfor %}",
    "{% for n in range(9) %}{% if n % 2 %}{% continue %}{% endif %}{{ n }}{% endfor %}",
    "{% for n in range(9) %}{% if n > 2 %}{% break %}{% endif %}{{ n }}{% endfor %}",
    "{% for key, value in messages[0].items() %}{{ key }}={{ value }}{% endfor %}",
    "{% for n in [1, [2]] recursive %}{{ loop(n) if n is iterable else n }}{% endfor %}",
    "{% set a = 0 %}{% for m in messages %}{% set a = a + 1 %}{{ a }}{% endfor %}{{ a }}",
    "{% set a, b = 1, 2 %}{% with c = a + b %}{{ c }}{% endwith %}{{ c }}",
    "{% set a | upper %}b{{ 1 }}{% endset %}{{ a }}{% filter trim %} c {% endfilter %}",
    "{% set n = namespace(a=0) %}{% for m in messages %}{% set n.a = n.a + 1 %}{% endfor %}{{ n.a }}",
    "{% set n = namespace({'a': 1}, b=2) %}{% set n.c %}3{% endset %}{{ [n.a, n['b'], n.c] }}",
    "{% set n = namespace() %}{% set n.a, n.b = 1, 2 %}{{ n.a }}{{ n.b }}{{ n.c is defined }}",
    "{% set n = namespace() %}{{ [n is mapping, n is iterable, not n, n == namespace(), n == n] }}",
    "{% set n = namespace(a=[]) %}{% set n.a = n.a + [1] %}{% set n.a = n.a + [2] %}{{ n.a }}",
    "{% set m = messages[0] %}{% set m.role = 'user' %}",
    "{% macro f(a, b=2) %}{{ a }}{{ b }}{% endmacro %}{{ f(1) }}{{ f(b=3, a='%s' % 4) | length }}",
    "{% macro f(n) %}{{ n }}{{ f(n - 1) if n }}{% endmacro %}{{ f(30) }}",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}",
    "{% macro f() %}<{{ caller(1) }}>{% endmacro %}{% call(a) f() %}{{ a }}{% endcall %}",
    "{% macro f() %}{% endmacro %}{{ [f is callable, f is mapping, f is iterable] }}",
    "{% block a %}{{ '%s' % 1 }}{% endblock %}",
    "{% set comma = joiner(',') %}{% for m in messages %}{{ comma() }}a{% endfor %}",
    "{% set c = cycler('a', 'b') %}{{ c.next() }}{{ c.next() }}{{ c.next() }}",
    "{% include 'config.json' %}",
]


def entries(table: str) -> list[str]:
    return [entry for line in table.splitlines() if line for entry in line.split("; ")]


def templates() -> Iterator[str]:
    for values, expressions in (VALUES, OF_ANY_VALUE), (STRINGS, OF_ANY_STRING):
        for expression, value in product(entries(expressions), entries(values)):
            yield "{% set x = " + value + " %}{{ " + expression + " }}"
    for expression in entries(EXPRESSIONS):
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


def rows() -> Iterator[Any]:
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[GenerationTag, "jinja2.ext.loopcontrols"],
    )
    jinja.filters["tojson"] = to_json
    jinja.globals.update(
        raise_exception=refuse, strftime_now=datetime.now().astimezone().strftime
    )
    yield MESSAGES
    for template in templates():
        try:
            text = jinja.from_string(template).render(
                messages=MESSAGES,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                bos_token="<s>",
                eos_token="</s>",
            )
        except Exception:  # noqa: BLE001 - a template can raise any of Python's errors.
            text = None
        yield [template, text]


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
