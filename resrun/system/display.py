"""Rows of values as a notebook's HTML, and as a DataFrame."""

import html
from collections.abc import Iterable, Mapping, Sequence
from importlib import import_module
from typing import Any

from resrun.errors import UsageError
from resrun.system.text import printable

MOST_SHOWN = 20


class Markup(str):
    """A cell that is HTML already."""


def data_frame(columns: Sequence[str], rows: Iterable[Mapping[str, Any]], integers: Iterable[str] = ()) -> Any:
    """`integers` are columns that may have gaps, which pandas would otherwise turn into floats."""
    try:
        pandas = import_module("pandas")
    except ImportError:
        raise UsageError("to_pandas needs pandas: pip install pandas") from None
    cells = [[row.get(name) for name in columns] for row in rows]
    try:
        frame = pandas.DataFrame(cells, columns=columns)
    except UnicodeEncodeError:  # Arrow's strings cannot hold a file name that is not UTF-8
        plain = pandas.DataFrame(cells, columns=columns, dtype=object)
        texts = {name for row in cells for name, cell in zip(columns, row, strict=True) if isinstance(cell, str)}
        frame = plain.assign(**{name: plain[name].infer_objects() for name in columns if name not in texts})
    return frame.astype({name: "Int64" for name in integers if name in columns})


def html_table(caption: str, rows: Sequence[Mapping[str, Any]], count: int | None = None) -> str:
    """The caption, and the first of `count` rows. A column with no values is left out."""
    rows, more = rows[:MOST_SHOWN], (len(rows) if count is None else count) - MOST_SHOWN
    names = list(dict.fromkeys(name for row in rows for name in row))
    names = [name for name in names if any(row.get(name) not in (None, "") for row in rows)]
    header = "".join(f"<th>{_escaped(name)}</th>" for name in names)
    body = "".join(f"<tr>{''.join(f'<td>{_escaped(row.get(name))}</td>' for name in names)}</tr>" for row in rows)
    table = f"<table><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>" if rows else ""
    rest = f"<p>And {more:,} more. <code>.to_pandas()</code> gives them all.</p>" if more > 0 else ""
    # Notebooks would typeset the text between two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore"><p>{_escaped(caption)}</p>{table}{rest}</div>'


def _escaped(value: object) -> str:
    if isinstance(value, Markup):
        return value
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    text = html.escape(printable("" if value is None else str(value), keep="\n"))
    text = text.replace("$", "<span>$</span>")
    return f'<span style="white-space: pre">{text}</span>' if "\n" in text else text
