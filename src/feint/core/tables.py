"""Tables as plain text that fits a terminal."""

import io
from collections.abc import Sequence

from feint.core.text import printable

WIDTH = 80


def text_table(header: Sequence[str], rows: Sequence[Sequence[str]], title: str = "") -> str:
    """Long cells wrap. Without a `header`, there is no rule."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(
        box=box.SIMPLE_HEAD if header else None,
        show_header=bool(header),
        show_edge=False,
        padding=(0, 1, 0, 0),
        pad_edge=False,
    )
    for name in header or [""] * max(map(len, rows), default=0):
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(file=(text := io.StringIO()), width=WIDTH, color_system=None, force_jupyter=False)
    console.print(*[Text(printable(title))] * bool(title), table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())
