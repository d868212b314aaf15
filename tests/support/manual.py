"""The commands that a page shows, with what they print."""

import doctest
import re


def commands_in(text):
    """Each line after a `$` in a console block, with the output under it."""
    blocks = re.findall(r"^```console\n(.*?)^```", text, re.S | re.M)
    return [each for block in blocks for each in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M)]


def matches(shown, printed):
    """`...` stands for any text."""
    return doctest.OutputChecker().check_output(shown, printed, doctest.ELLIPSIS)
