"""`report.html`: one file with no script, which loads nothing."""

import base64
from collections.abc import Iterator
from html import escape
from importlib import resources

from ma2rl.study.report.document import Block, Cell, Document, Paragraph, Picture, Table

CONTENT_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def render(document: Document) -> str:
    style = resources.files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    links, sections = [], []
    for section in document.sections:
        title = escape(section.title)
        anchor = title.lower().replace(" ", "-")
        links.append(f'<a href="#{anchor}">{title}</a>')
        blocks = "\n".join(map(_block, section.blocks))
        sections.append(f'<section id="{anchor}">\n<h2>{title}</h2>\n{blocks}\n</section>\n')
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{CONTENT_POLICY}">
<title>{escape(document.title)}</title>
<style>
{style}</style>
</head>
<body>
<header>
<h1>{escape(document.title)}</h1>
<p>{escape(document.summary)}</p>
</header>
<nav>{" ".join(links)}</nav>
<main>
{"".join(sections)}</main>
</body>
</html>
"""


def _block(block: Block) -> str:
    match block:
        case Paragraph():
            return f"<p>{escape(block.text)}</p>"
        case Picture():
            source = f"data:image/svg+xml;base64,{base64.b64encode(block.svg).decode()}"
            content = f'<img src="{source}" alt="{escape(block.caption)}">'
        case Table():
            content = "\n".join(_table(block))
    caption = f"<figcaption>{escape(block.caption)}</figcaption>"
    return f'<figure>{caption}\n<div class="scrolls">{content}</div></figure>'


def _table(table: Table) -> Iterator[str]:
    yield "<table><thead><tr>"
    for column, title in enumerate(table.header):
        kind = "label" if column < table.labels else "number"
        yield f'<th scope="col" class="{kind}">{escape(title)}</th>'
    yield "</tr></thead><tbody>"
    previous = None
    for row in table.rows:
        # Rows that share their first label form a group, under one rule.
        kind = "continues" if row[0] == previous else "opens"
        labels = (f'<th scope="row">{_content(cell)}</th>' for cell in row[: table.labels])
        yield f'<tr class="{kind}">{"".join([*labels, *map(_number, row[table.labels :])])}</tr>'
        previous = row[0]
    yield "</tbody></table>"


def _number(cell: Cell) -> str:
    shade = "" if cell.shade is None else f' style="--shade: {cell.shade:.2f}"'
    return f"<td{shade}>{_content(cell)}</td>"


def _content(cell: Cell) -> str:
    text = f"<strong>{escape(cell.text)}</strong>" if cell.best else escape(cell.text)
    return f"{text} <small>{escape(cell.detail)}</small>" if cell.detail else text
