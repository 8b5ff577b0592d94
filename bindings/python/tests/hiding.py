"""State that the package's search cannot find, as if it were inside a C extension."""

from itertools import repeat


def hidden(value):
    """Returns a function that returns `value`."""
    return repeat(value).__next__
