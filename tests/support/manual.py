"""The commands that a page shows, with what they print."""

import re


def commands_in(text):
    """Each line after a `$` in a console block, with the output under it."""
    blocks = re.findall(r"^```console\n(.*?)^```", text, re.S | re.M)
    return [each for block in blocks for each in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block, re.M)]
