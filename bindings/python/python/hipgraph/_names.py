"""The globals and attributes that a function's code can reach."""

import dis
import re
from functools import lru_cache
from types import CodeType
from typing import NamedTuple

# What follows `getattr` when its name is a literal, and its default is one too or is left out.
_LITERAL_NAME = re.compile(r"\w+( LOAD_ATTR)* LOAD_CONST( LOAD_CONST| LOAD_SMALL_INT)? (PRE)?CALL")


class Names(NamedTuple):
    globals: frozenset[str]
    # With the code's strings, since any may be for `getattr`.
    attributes: frozenset[str]
    # Whether it may also reach attributes by names that it works out.
    is_open: bool


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    globals_: set[str] = set()
    attributes: set[str] = set()
    instructions, is_open = [*dis.get_instructions(code)], False
    for at, instruction in enumerate(instructions):
        if instruction.opcode in dis.hasname:
            is_global = instruction.opname.endswith(("_GLOBAL", "_NAME"))
            (globals_ if is_global else attributes).add(instruction.argval)
            if instruction.argval == "getattr":
                rest = " ".join(it.opname for it in instructions[at + 1 : at + 12])
                is_open |= not _LITERAL_NAME.match(rest)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = names_in(constant)
            globals_ |= inner.globals
            attributes |= inner.attributes
            is_open |= inner.is_open
        else:
            texts = constant if isinstance(constant, tuple) else [constant]
            attributes.update(text for text in texts if isinstance(text, str))
    return Names(frozenset(globals_), frozenset(attributes), is_open or "vars" in globals_)
