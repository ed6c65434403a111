"""Users' text on its way to a terminal or a table."""

import re

# Control characters, and those that reverse the direction of writing.
_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str, *, lines: bool = False) -> str:
    """`text` with its control characters spelled out; with `lines`, line breaks stay."""
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    return text if lines else text.replace("\n", "\\n")


def spreadsheet_cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) + printable(value)
