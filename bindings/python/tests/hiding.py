"""State that the package's search cannot find, as if it were inside a C extension."""

from functools import cache


def hidden(value):
    """Returns a function that returns `value`."""
    pending = [value]
    get = cache(lambda: pending.pop())
    get()
    return get
