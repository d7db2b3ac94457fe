"""`report.md`, in GitHub's dialect."""

import re
from collections.abc import Iterable

from ma2rl.study.report.document import (
    FIGURE_FOLDER,
    Block,
    Cell,
    Document,
    Paragraph,
    Picture,
    Table,
)

# What can start markup, a formula or a bare link. An underscore inside a word cannot.
SPECIAL = re.compile(r"[\\`*\[\]<>|$&~#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def render(document: Document) -> str:
    parts = [f"# {_text(document.title)}", _text(document.summary)]
    for section in document.sections:
        parts += [f"## {_text(section.title)}", *map(_block, section.blocks)]
    return "\n\n".join(parts) + "\n"


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return _text(block.text)
        case Picture():
            caption = _text(block.caption)
            return f"![{caption}]({FIGURE_FOLDER}/{block.name}.svg)\n\n{caption}"
        case Table():
            rule = ["---"] * block.labels + ["---:"] * (len(block.header) - block.labels)
            rows = [map(_text, block.header), rule, *(map(_cell, row) for row in block.rows)]
            return f"{_text(block.caption)}\n\n" + "\n".join(map(_row, rows))


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _cell(cell: Cell) -> str:
    text = f"**{_text(cell.text)}**" if cell.best else _text(cell.text)
    return f"{text} {_text(cell.detail)}".rstrip()


def _text(text: str) -> str:
    return SPECIAL.sub(r"\\\g<0>", " ".join(text.split()))
