"""A file of class names: a name on each line, a table, JSON or a Python literal."""

import ast
import csv
import json
import os
import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import NamedTuple

from resrun.data.lists.text import PADDING, ListText, csv_rows
from resrun.errors import DataError
from resrun.system.text import printable

MOST_NAME_BYTES = 10**8
# The longest text that is parsed: ImageNet-21k's names take under 1 MB. Python's parser needs
# some hundred bytes for each character.
_MAX_LITERAL_CHARACTERS = 2 << 20
_MAX_JSON_CHARACTERS = 16 << 20

# In order of preference: a mapping states each index, where a list may be in another order.
CLASS_KEYS = (
    *("class_to_idx", "idx_to_class", "class_to_index", "index_to_class", "id2label", "label2id"),
    *("classes", "CLASSES", "class_names", "classnames", "label_names", "categories", "labels"),
    *("class2idx", "idx2class", "class2id", "id2class", "label2idx", "idx2label", "label_to_idx", "idx_to_label"),
    *("label_to_id", "id_to_label", "class_indices", "class_map", "class_mapping", "label_map", "label_mapping"),
    *("class_list", "label_list", "class_labels", "target_names", "names", "vocab"),
)

_INTEGER = re.compile(r"[0-9]{1,9}")
_WORDNET_ID = re.compile(r"n[0-9]{8}")
_AFTER_WORDNET_ID = re.compile(r"n[0-9]{8}[\s,:]+(.+)")
_NUMBER_FIRST = re.compile(r"(?P<number>[0-9]{1,9})(?P<mark>\s*[:,;=|]\s*|[.)]?\s+(?:-\s+)?)(?P<name>.+)")
_NUMBER_LAST = re.compile(r"(?P<name>.*[^\s:,;=|])(?P<mark>\s{0,99}[:,;=|]\s*|\s+)(?P<number>[0-9]{1,9})")
_ASSIGNMENT = re.compile(r"\A\w+\s*=\s*(?=[\[{(])")
_NAME_TITLES = "name", "label|class|categor|species|breed|title|description"  # the better first
_NUMBER_TITLE = re.compile(r"^$|^#$|(?<![a-z])id|id(?![a-z])|index|number|label|class|categor|target|unnamed")
_TITLE = re.compile(r"([\s_#:-]*(class(es)?|labels?|categor(y|ies)|names?|ids?|idx|index|display|wnid|synset))+:?")
_ONE_A_LINE = "Save the names alone, one on each line, in the order of the classes"


class NamesFile(NamedTuple):
    names: tuple[str, ...]  # in the order of their numbers, or else of the file
    numbers: tuple[int, ...] = ()  # ascending, if the file states them. They may start at 1, or have gaps


def read_class_names(path: str) -> tuple[str, ...]:
    return read_names_file(path).names


def read_names_file(path: str) -> NamesFile:
    """Read a class-names file in any encoding that a list may have. Raises DataError if it is ambiguous."""
    too_large = os.path.isdir(path) or (os.path.isfile(path) and os.path.getsize(path) > MOST_NAME_BYTES)
    lines = [] if too_large else [line.strip(PADDING.replace("\t", "")) for line in ListText(path).lines()]
    if not (lines := [line for line in lines if line.strip(PADDING)]) or any("\0" in line for line in lines):
        raise DataError(f"{path} is not a text file with a class name on each line")
    try:
        return _from_literal(lines) or _from_table(lines) or _from_lines(lines, path.lower().endswith((".csv", ".tsv")))
    except (DataError, csv.Error) as error:
        raise DataError(f"cannot read class names from {path}: {printable(str(error))}. {_ONE_A_LINE}") from None


def parsed(text: str) -> object:
    """The value of JSON or of a Python literal, or None."""
    for parse, limit in (json.loads, _MAX_JSON_CHARACTERS), (ast.literal_eval, _MAX_LITERAL_CHARACTERS):
        if len(text) <= limit:
            try:
                return parse(text.strip())
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return None


def names_in(value: object) -> NamesFile | None:
    """The names in a list, or in a mapping from index to name or the reverse. A name may be `[id, name]`."""
    if isinstance(value, list | tuple):
        names = tuple(map(_name_of, value))
        return NamesFile(names) if names and all(names) else None
    if not isinstance(value, Mapping):
        return None
    # The values' type shows which way the mapping goes. The keys' cannot, since JSON stores integer keys as text.
    is_by_name = all(isinstance(index, Integral) for index in value.values())
    keys, values = (value.values(), value.keys()) if is_by_name else (value.keys(), value.values())
    names = tuple(map(_name_of, values))
    numbers = [str(key) if isinstance(key, str | Integral) else "" for key in keys]
    if not (names and all(names)):
        return None
    if all(map(_WORDNET_ID.fullmatch, numbers)) and numbers == sorted(numbers):
        return NamesFile(names)
    return _by_number(numbers, names) or (None if is_by_name else _by_number(names, numbers))


def _name_of(value: object) -> str:
    match value:
        case str(name) | [str(name)]:
            return str(name)
        case [str(key), str(name)] if re.search("[0-9]", key):
            return name
    return ""


def _by_number(numbers: Sequence[str], names: Sequence[str]) -> NamesFile | None:
    """The names sorted by their numbers. None unless the numbers are distinct integers."""
    if not all(map(_INTEGER.fullmatch, numbers)) or len(set(map(int, numbers))) < len(numbers):
        return None
    ordered = sorted(zip(map(int, numbers), names, strict=True))
    return NamesFile(tuple(name for _, name in ordered), tuple(number for number, _ in ordered))


def _from_literal(lines: list[str]) -> NamesFile | None:
    text = _ASSIGNMENT.sub("", "\n".join(lines).strip())
    if not (text.startswith(("[", "{", "(")) and text.endswith(("]", "}", ")"))):
        return None
    value = parsed(text)
    if isinstance(value, dict):  # a config, or a data set's description
        value = next((value[key] for key in CLASS_KEYS if isinstance(value.get(key), dict | list)), value)
    if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):  # as COCO's categories
        return _from_columns([(str(key), [str(row.get(key, "")) for row in value]) for key in value[0]])
    if not (found := names_in(value)) and (value is not None or text.startswith("{")):
        raise DataError("it is neither a list of names, nor a mapping that gives each name an index of its own")
    return found


def _from_table(lines: list[str]) -> NamesFile | None:
    """The names, if the lines are a delimited table with a header row."""
    for delimiter in (mark for mark in "\t,;|" if mark in lines[0]):
        header, *rows = csv_rows(lines, delimiter)
        if not rows or len(header) < 2:
            continue
        columns = [(title, ["".join(row[at : at + 1]) for row in rows]) for at, title in enumerate(header)]
        is_numbered = any(not _INTEGER.fullmatch(title) and _by_number(cells, cells) for title, cells in columns)
        is_titled = any(_TITLE.fullmatch(title.lower()) for title in header)
        if (is_numbered and len(rows) > 1) or (is_titled and not any(map(_INTEGER.fullmatch, header))):
            if any(any(row[len(header) :]) for row in rows):
                raise DataError("a row has more cells than the header")
            return _from_columns(columns)
    return None


def _from_columns(columns: list[tuple[str, list[str]]]) -> NamesFile:
    """From titled columns: the one that holds the names, ordered by the one that numbers them, if any."""
    texts = [(title, cells) for title, cells in columns if all(cells) and not all(map(_INTEGER.fullmatch, cells))]
    texts = [column for column in texts if not all(map(_WORDNET_ID.fullmatch, column[1]))] or texts
    texts = [column for column in texts if _are_distinct(column[1])] or texts
    titled = ([column for column in texts if re.search(words, column[0].lower())] for words in _NAME_TITLES)
    if len(texts := next(filter(None, titled), texts)) != 1:
        choices = " or ".join(f"{title} ({cells[0]}, ...)" for title, cells in texts)
        raise DataError(f"the names could be in {choices}" if texts else "no column has a name in every row")
    names = texts[0][1]
    numbered = [(title, found) for title, cells in columns if (found := _by_number(cells, names))]
    stated = [each for each in numbered if _NUMBER_TITLE.search(each[0].lower())]
    stated = stated or [each for each in numbered if _is_consecutive(each[1].numbers)]
    stated = [each for each in stated if each[0] and "unnamed" not in each[0].lower()] or stated  # pandas' row numbers
    if len({found for _, found in stated}) > 1:
        raise DataError(f"the classes' numbers could be in {' or '.join(title for title, _ in stated)}")
    return stated[0][1] if stated else NamesFile(tuple(names))


def _from_lines(lines: list[str], is_csv: bool) -> NamesFile:
    first, *rest = lines = [line.strip(PADDING) for line in lines]
    if rest and _TITLE.fullmatch(first.lower()):
        # One plain word, such as `label`, may be a class.
        is_title = is_csv or first.lower() not in ("class", "label", "category", "name", "id", "index", "display")
        lines = rest if is_title or _numbered_lines(rest) else lines
    names, numbers = _numbered_lines(lines) or (tuple(lines), ())
    synsets = tuple(match[1] for name in names if (match := _AFTER_WORDNET_ID.fullmatch(name)))
    names = synsets if len(synsets) == len(names) else names
    return NamesFile(tuple(_unquoted(name) for name in names), numbers)


def _numbered_lines(lines: list[str]) -> NamesFile | None:
    """The names and numbers, if each line is like `0 cat`, or each like `cat: 0`."""
    readings = []
    for pattern in _NUMBER_FIRST, _NUMBER_LAST:
        matches = [match for line in lines if (match := pattern.fullmatch(line))]
        if len(matches) < len(lines):
            continue
        found = _by_number([match["number"] for match in matches], [match["name"] for match in matches])
        # After a mere space, the number may belong to the name, as in `grade 1` and `10 o'clock`.
        is_marked = all(match["mark"].strip(" ") and not match["name"][0].isdigit() for match in matches)
        if found and (is_marked or (_is_consecutive(found.numbers) and _are_distinct(found.names))):
            readings.append((found, [int(match["number"]) - found.numbers[0] for match in matches]))
    consecutive = [reading for reading in readings if _is_consecutive(reading[0].numbers)]
    if len(consecutive) > 1 and consecutive[0][1] != consecutive[1][1]:
        raise DataError(f"the classes' numbers could be at the start of each line or at its end, as in {lines[0]}")
    return (consecutive or readings)[0][0] if readings else None


def _unquoted(name: str) -> str:
    found = re.fullmatch(r"""(["'])(.+)\1,?""", name)
    return found[2].replace('""', '"') if found else name


def _is_consecutive(numbers: Sequence[int]) -> bool:
    return numbers[0] <= 1 and numbers[-1] - numbers[0] == len(numbers) - 1


def _are_distinct(names: Sequence[str]) -> bool:
    return len(set(names)) >= 0.99 * len(names)  # ImageNet has two cranes and two maillots
