"""A list's title and header."""

import itertools
import logging
import re

from resrun.data.lists.layout import ListLayout, Row, column_at
from resrun.data.lists.options import ListOptions

log = logging.getLogger("resrun")

# Header names are compared in lower case, without spaces or punctuation.
PATH_NAME = re.compile(r"(image|img|photo|picture|file|full|rel|relative)(file)?(name|path)?s?|paths?|fname")
ID_NAME = re.compile(r"(image|img|photo|picture|file)?ids?|name")
LABEL_NAMES = (
    re.compile(r"labels?"),
    re.compile(r"(class|label|target|category)(id|idx|index|name)?|classes|y"),
)
_OTHER_NAME = re.compile(r"index|idx|no|nr|row|unnamed\d+|split|fold|width|height|date|notes?|comments?|remarks?|url")
_COORDINATE = re.compile(r"b?(box)?([xy](min|max|center|centre|[012])?|[wh]|left|top|right|bottom)|b?box")


def find_header(name: str, layout: ListLayout, rows: list[Row], options: ListOptions) -> tuple[ListLayout, list[Row]]:
    """The layout with its header and first line filled in, and the rows from that line on."""
    wanted = {title_key(column) for column in (options.path_column, options.label_column) if column}
    wanted = {title for title in wanted if not title.isdecimal()}

    def is_label_title(title: str) -> bool:
        key = title_key(title)
        return key in wanted or any(pattern.fullmatch(key) for pattern in LABEL_NAMES)

    def fits(row: Row) -> bool:
        if layout.delimiter != " ":
            return len(row.columns) > 1 or layout.width == 1  # "Images" above two columns is a title.
        # Any title splits at spaces, so there a header must show more: the right width, and a telling name.
        return len(row.columns) == layout.width and (
            any(map(is_label_title, row.columns)) or names_no_label(title_key(row.path))
        )

    def known_names(row: Row) -> int:
        return sum(title in wanted or _is_known_name(title) for title in map(title_key, row.columns))

    above = list(itertools.takewhile(lambda row: not row.names_an_image, rows))
    # Rows of missing ids can lie here too, and their labels can be words such as "photo".
    named = [row for row in above if fits(row) and known_names(row) and not _looks_like_data(row, layout, rows)]
    header = max(named, key=lambda row: (known_names(row), len(row.columns), row.line), default=None)
    start = rows.index(header) + 1 if header else 0
    if header is None:
        start = next((index for index, row in enumerate(rows) if _looks_like_data(row, layout, rows)), 0)
        if start and fits(rows[start - 1]) and len(rows[start - 1].columns) >= layout.width > 1:
            header = rows[start - 1]
    for row in rows[:start]:
        if row is not header:
            # In a list of ids, the title could be an id whose file is missing.
            level = logging.INFO if layout.has_suffixes or header else logging.WARNING
            log.log(level, "%s: line %d is taken as a title: %r", name, row.line, " ".join(row.columns)[:80])
    titles = tuple(header.columns) if header else ()
    is_one_short = 0 < len(titles) == layout.width - 1 and layout.path_column > 0
    if is_one_short and PATH_NAME.fullmatch(title_key(column_at(titles, layout.path_column - 1))):
        titles = ("", *titles)  # R leaves its row numbers out of the header.
    width = max(len(titles), layout.path_column + 1) if titles else layout.width
    first_line = rows[start - 1].line + 1 if start else 1
    return layout._replace(width=width, first_line=first_line, header=titles), rows[start:]


def title_key(title: str) -> str:
    return re.sub(r"[\W_]", "", title.casefold())


def _looks_like_data(row: Row, layout: ListLayout, rows: list[Row]) -> bool:
    """Whether a row near the top is an entry, perhaps a faulty one, that must not be dropped as a title."""
    if row.names_an_image:
        return True
    if PATH_NAME.fullmatch(title_key(row.path)) and layout.has_suffixes and "." not in row.path:
        return False  # Classes can be columns, with numbers for titles.
    if [column for column in row.columns if column] == [str(column) for column in range(sum(map(bool, row.columns)))]:
        return False  # pandas heads unnamed columns 0, 1, 2.
    if re.fullmatch(r"\S+\.\w{2,5}" if layout.has_suffixes else r"\S*\d\S*", row.path):
        return True
    labels = (other.columns[-1] for other in rows if other.names_an_image)
    return len(row.columns) == layout.width > 1 and row.columns[-1] in labels


def _is_known_name(title: str) -> bool:
    return names_no_label(title) or any(pattern.fullmatch(title) for pattern in LABEL_NAMES)


def names_no_label(title: str) -> bool:
    return any(pattern.fullmatch(title) for pattern in (PATH_NAME, ID_NAME, _OTHER_NAME, _COORDINATE))
