"""Detects a text file's encoding from its first bytes."""

import codecs

# The little-endian byte-order mark of UTF-32 starts with that of UTF-16, so UTF-32 is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)


def encoding_of(data: bytes) -> str:
    """Return the name of the codec for `data`. Decoding with that codec leaves any byte-order mark in the text."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    # Without a byte-order mark, assume that the first character is ASCII. In UTF-16, one of its two bytes is zero.
    if len(data) >= 2 and data[:2].count(0) == 1:
        return "utf-16-le" if data[0] else "utf-16-be"
    return "utf-8"
