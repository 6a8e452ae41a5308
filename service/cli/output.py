"""Writing to a terminal or a script. Users' text is escaped here, and never read as markup."""

import json
import sys
import time
from collections.abc import Iterable, Sequence

from rich.cells import cell_len, set_cell_size

from tensorlib._core.index import Shape

Cell = str | tuple[str, str]  # text, or text and its style


def safe(text: str) -> str:
    """Text that cannot move the cursor, start a line or turn the line's direction."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def cut(text: str, most: int) -> str:
    """Safe text that takes at most so many cells of a terminal."""
    text = safe(text[: 4 * most])
    return text if cell_len(text) <= most else set_cell_size(text, most - 3).rstrip() + "..."


def print_json(value: object) -> None:
    print(json.dumps(value), flush=True)


def note(text: str) -> None:
    """A remark for a person, kept out of what a script reads."""
    print(safe(text), file=sys.stderr, flush=True)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def shape_text(shape: Shape) -> str:
    return f"[{', '.join(map(str, shape))}]"


def duration(seconds: float) -> str:
    for length, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= length:
            return f"{int(seconds // length)}{unit}"
    return f"{max(0, int(seconds))}s"


def moment(when: float) -> str:
    ago = time.time() - when
    relative = f"{duration(ago)} ago" if ago >= 0 else f"in {duration(-ago)}"
    return f"{time.strftime('%Y-%m-%d %H:%M:%S', time.localtime(when))} ({relative})"


def table(
    rows: Iterable[Sequence[Cell]],
    header: Sequence[str] = (),
    right: str = "",
    least: Sequence[int] = (),
) -> None:
    """Aligned columns, one line a row. ``right`` has a ">" for each column that is set right, and
    ``least`` has the least widths of the first columns.

    rich's own table cuts or folds long names, and takes a minute for a large store.
    """
    lines = [[(title, "bold") for title in header]] if header else []
    for row in rows:
        lines.append([(safe(c), "") if isinstance(c, str) else (safe(c[0]), c[1]) for c in row])
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*lines, strict=True)]
    widths[: len(least)] = map(max, widths, least)
    system = None
    if sys.stdout.isatty():
        from rich.console import COLOR_SYSTEMS, Console
        from rich.style import Style

        terminal = Console()
        system = None if terminal.no_color else COLOR_SYSTEMS.get(terminal.color_system or "")
    for line in lines:
        cells = []
        for i, (text, style) in enumerate(line):
            padding = " " * (widths[i] - cell_len(text))
            if style and system:
                text = Style.parse(style).render(text, color_system=system)
            cells.append(padding + text if right[i : i + 1] == ">" else text + padding)
        print("  ".join(cells).rstrip())


def facts(pairs: Iterable[tuple[str, Cell]]) -> None:
    table([(label, "dim"), value] for label, value in pairs)
