"""Reads the examples in the manual."""

import re


def blocks(page):
    """Return the language and the text of each fenced block."""
    found = re.findall(r"^( *)```(\w*)\n(.*?)^ *```", page.read_text(), re.MULTILINE | re.DOTALL)
    return [(kind, re.sub(f"(?m)^{indent}", "", text)) for indent, kind, text in found]
