"""Other ways to write a target's region, as boxes: under a header's titles, or as VOT's masks."""

import re
from collections.abc import Callable, Sequence

from feint.core.errors import InputError
from feint.core.vision.boxes import Box

_ROLES = {
    "{x}": r"{x}|{x}(min|tl|left|top|start)|(min|tl|left|top|topleft|start){x}|{low}",
    "{x}end": r"{x}(max|br|right|bottom|end)|(max|br|right|bottom|bottomright|end){x}|{high}",
    "{x}centre": r"(c|cent(er|re)|mid){x}|{x}(c|cent(er|re)|mid)",
    "{x}size": "{size}",
}
_AXES = (
    {"x": "x", "low": "l|left", "high": "r|right", "size": "w|width"},
    {"x": "y", "low": "t|top", "high": "b|bottom", "size": "h|height"},
)
_PATTERNS = {role.format(**axis): text.format(**axis) for axis in _AXES for role, text in _ROLES.items()}
_FORMS: dict[tuple[str, ...], Callable[..., Box]] = {
    ("x", "y", "xsize", "ysize"): Box,
    ("x", "y", "xend", "yend"): lambda x, y, right, bottom: Box(x, y, right - x, bottom - y),
    ("xcentre", "ycentre", "xsize", "ysize"): Box.around,
}

ToBox = Callable[[Sequence[float]], Box]


def declared_form(header: str, where: str, *, remark: bool = False) -> ToBox | None:
    """How to read four numbers under this line, if it is a header. A `remark` may be about anything."""
    if short := re.search(r"(?<![a-z])(xyxy|ltrb|tlbr|cxcywh)(?![a-z])", header.lower()):
        if short[1] == "tlbr":  # trackers use it for left, top, right, bottom, and others as it is spelt
            raise InputError(f"{where}: 'tlbr' may start with x or with y; name the four columns")
        header = "cx,cy,w,h" if short[1] == "cxcywh" else "x1,y1,x2,y2"
    header = re.split(r"[:=]", header)[-1].strip()  # as in "format: x1, y1, x2, y2"
    cells = re.split(r"\s*[,;\t]\s*", header)
    titles = [
        re.sub(r"[\W_]|^b?box|px$|pixels$", "", each.lower())
        for each in (cells if cells[1:] else header.split())
    ]
    if len(titles) != 4:
        return None
    roles = [_role(title, titles) for title in titles]
    for form, make in _FORMS.items():
        if set(roles) == set(form):
            return lambda row: make(*(row[roles.index(role)] for role in form))
    if not remark and any(role and role[0] == "x" for role in roles):
        raise InputError(
            f"{where}: the columns must be x, y, width, height; corners (x1, y1, x2, y2); "
            f"or a centre (cx, cy, width, height), not '{header}'"
        )
    return None


def _role(title: str, titles: Sequence[str]) -> str | None:
    if re.fullmatch(r"[xy][0-2]", title):  # the corners are x0 and x1, or x1 and x2
        before = (title[0], f"{title[0]}{int(title[1]) - 1}")
        return f"{title[0]}end" if title[1] == "2" or any(name in titles for name in before) else title[0]
    return next((role for role, pattern in _PATTERNS.items() if re.fullmatch(pattern, title)), None)


def mask_box(numbers: Sequence[float] | None, where: str) -> Box:
    """The box round a VOT mask: left, top, width and height of a patch, then its runs of zeros and ones."""
    whole = numbers and len(numbers) > 4 and all(number.is_integer() for number in numbers)
    if not (numbers and whole and min(numbers[2:]) >= 0 and sum(numbers[4:]) <= numbers[2] * numbers[3]):
        raise InputError(f"{where}: a mask is m, then left, top, width, height and run lengths that fit them")
    left, top, width, _, *runs = numbers
    columns, rows, start = [], [], 0.0
    for index, length in enumerate(runs):
        if index % 2 and length:
            (row, column), (last_row, last_column) = divmod(start, width), divmod(start + length - 1, width)
            rows += [row, last_row]
            columns += [column, last_column] if row == last_row else [0, width - 1]
        start += length
    if not rows:
        return Box(0, 0, 0, 0)
    return Box(left + min(columns), top + rows[0], max(columns) - min(columns) + 1, rows[-1] - rows[0] + 1)
