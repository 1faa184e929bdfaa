"""Whatever a table's columns, the reader gives the labels that were written, or refuses. It never gives others."""

import csv
import json
import random
from pathlib import Path

import pytest

from resrun.data.lists.layouts import read_dataset
from resrun.data.lists.options import ListOptions
from resrun.errors import DataError

ROWS = 24
CLASSES = (["cat", "dog"], ["0", "1"], ["3", "10", "2"], ["great dane", "pug", "707-320"], ["rosé", "a, b", "向日葵"])
PATH_TITLES = "path", "Image Index", "filename", "Bild"
LABEL_TITLES = "label", "Finding Labels", "class_name", "species", "Klasse", "name"
EXTRAS = {
    "site": lambda rng, row: rng.choice(["north", "south", "east"]),
    "age": lambda rng, row: str(rng.randint(20, 25)),
    "blurry": lambda rng, row: str(rng.randint(0, 1)),
    "spacing": lambda rng, row: rng.choice(["0.143", "0.168"]),
    "score": lambda rng, row: f"{rng.random():.4f}",
    "patient": lambda rng, row: f"p{row // 2}",
    "index": lambda rng, row: str(row),
    "date": lambda rng, row: f"2024-03-{rng.randint(10, 28)}",
    "notes": lambda rng, row: rng.choice(["dark", "two of them", *[""] * 10]),
    "extra": lambda rng, row: "",
    "": lambda rng, row: "",
    "camera": lambda rng, row: "X100",
}


def random_table(rng):
    """Its paths, its labels, and its columns by title."""
    paths = [f"photos/{rng.choice(['', 'my '])}{row}.png" for row in range(ROWS)]
    classes = rng.choice(CLASSES)
    labels = rng.sample(classes * ROWS, ROWS - len(classes)) + classes
    columns = [(rng.choice(PATH_TITLES), paths), (rng.choice(LABEL_TITLES), labels)]
    extras = rng.sample(sorted(EXTRAS), rng.choice([0, 1, 1, 2, 3, 5]))
    columns += [(title, [EXTRAS[title](rng, row) for row in range(ROWS)]) for title in extras]
    label_column = columns[1]
    rng.shuffle(columns)
    return paths, labels, columns, columns.index(label_column)


def write(rng, columns):
    titles, rows = [title for title, _ in columns], [list(row) for row in zip(*(c for _, c in columns), strict=True)]
    if (delimiter := rng.choice([",", ",", ";", "\t", "|", " ", "json"])) == "json":
        Path("list.txt").write_text("".join(json.dumps(dict(zip(titles, row, strict=True))) + "\n" for row in rows))
        return
    rows = [titles] * rng.randint(0, 1) + rows
    if rng.random() < 0.3:  # as some programs drop the empty cells at a row's end
        rows = [row[: max(at + 1 for at, cell in enumerate(row) if cell)] for row in rows]
    with open("list.txt", "w", encoding=rng.choice(["utf-8", "utf-8-sig", "utf-16"]), newline="") as file:
        file.write(rng.choice(["", "", "Photos of spring\n\n"]))
        # Between bare spaces, an empty cell cannot be seen, and one word beside a label is a part of its name.
        is_visible = delimiter != " " or (
            all(all(cells) for _, cells in columns) and not {"camera", "patient"} & {*titles}
        )
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]) if is_visible else csv.QUOTE_ALL
        newline = rng.choice(["\n", "\r\n"])
        csv.writer(file, delimiter=delimiter, quoting=quoting, lineterminator=newline).writerows(rows)


@pytest.mark.parametrize("seed", range(4))
def test_the_labels_that_were_written_or_a_refusal_whose_advice_gives_them(seed):
    rng, read = random.Random(seed), 0
    Path("photos").mkdir()
    for row in range(ROWS):
        for name in f"{row}.png", f"my {row}.png":
            Path("photos", name).touch()
    for _ in range(100):
        paths, labels, columns, label_column = random_table(rng)
        write(rng, columns)
        try:
            dataset = read_dataset("list.txt")
            read += 1
        except DataError as refusal:
            advice = str(refusal)
            dataset = read_dataset("list.txt", ListOptions(label_column=str(label_column + 1)))
            assert "--label-column" in advice
        assert (list(dataset.paths), list(dataset.labels)) == (paths, labels), columns
    assert read > 50
