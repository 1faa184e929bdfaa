"""Each kind of Python object, as the data set that it gives."""

import io
import itertools
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import psutil
import pytest
from PIL import Image

from resrun.data.images.decode import open_picture
from resrun.data.images.rows import sha256_of
from resrun.data.lists.labels import new_classes
from resrun.data.lists.layouts import read_dataset, read_for_training
from resrun.data.lists.options import ListOptions
from resrun.data.lists.tags import tags_of
from resrun.data.objects import table
from resrun.data.objects.reading import Objects
from resrun.errors import DataError, ImageError, OutputError, UsageError
from resrun.runtime.observer import Observer

ARRAYS = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)
LABELS = ["rose", "daisy", "rose", "tulip", "daisy", "rose"]
NAMES = ["tulip", "rose", "daisy"]
CODES = list(map(NAMES.index, LABELS))


def encoded(array, format="PNG", **options):
    Image.fromarray(array).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


FILES = list(map(encoded, ARRAYS))
STORED = [{"bytes": data, "path": None} for data in FILES]


def objects(value):
    return Objects(value, "data", Observer().over)


def read(value, **options):
    return read_for_training(objects(value), None, ListOptions(**options), holds_out=False)[0]


def pixels(image):
    with open_picture(image) as picture:
        return np.asarray(picture)


def assert_rows(dataset, rows, labels=LABELS):
    assert list(dataset.labels) == [labels[row] for row in rows]
    np.testing.assert_array_equal(list(map(pixels, dataset.paths)), ARRAYS[list(rows)])


def saved():
    for row, data in enumerate(FILES):
        Path(f"{row}.png").write_bytes(data)
    return [f"{row}.png" for row in range(len(FILES))]


def hub(images=STORED, labels=CODES, feature=None, **more):
    dataset = datasets.Dataset.from_dict({"image": images, "label": labels, **more})
    return dataset.cast_column("image", datasets.Image()).cast_column(
        "label", feature or datasets.ClassLabel(names=NAMES)
    )


class Indexable:
    def __init__(self, item, count=6):
        self.item, self.count = item, count

    def __len__(self):
        return self.count

    def __getitem__(self, row):
        return self.item(row)


class Pipe:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


def one_buffer(buffer=np.empty_like(ARRAYS[0])):  # noqa: B008
    def item(row):
        buffer[:] = ARRAYS[row]
        return buffer, LABELS[row]

    return item


def closed_afterwards():
    for path, label in zip(saved(), LABELS, strict=True):
        with Image.open(path) as image:
            yield image, label


def through_parquet(**options):
    hub().remove_columns("label").add_column("label", LABELS).to_parquet("data.parquet")
    return pd.read_parquet("data.parquet", **options)


def mapped():
    np.save("images.npy", ARRAYS)
    return np.load("images.npy", mmap_mode="r"), LABELS


def zipped():
    Path("in").mkdir()
    for path in saved():
        shutil.move(path, "in")
    archive = shutil.make_archive("photos", "zip", "in")
    return hub([{"bytes": None, "path": f"zip://{row}.png::{archive}"} for row in range(6)])


def pairs(images):
    return list(zip(images, LABELS, strict=True))


KINDS = {
    "paths": lambda: pairs(map(Path, saved())),
    "bytes": lambda: pairs(FILES),
    "open files": lambda: pairs(map(io.BytesIO, FILES)),
    "pipes": lambda: pairs(map(Pipe, FILES)),
    "PIL": lambda: pairs(map(Image.fromarray, ARRAYS)),
    "mixed": lambda: pairs([saved()[0], FILES[1], ARRAYS[2], Image.open("3.png"), STORED[4], Path("5.png")]),
    "generator of one buffer": lambda: map(one_buffer(), range(6)),
    "generator of closed images": closed_afterwards,
    "generator of PIL": lambda: iter(pairs(map(Image.fromarray, ARRAYS))),
    "indexable": lambda: Indexable(one_buffer()),
    "dicts": lambda: Indexable(lambda row: {"id": row, "pixels": ARRAYS[row], "class": LABELS[row]}),
    "dict of columns": lambda: {"label": LABELS, "photo": FILES},
    "array": lambda: (ARRAYS, np.array(LABELS)),
    "array with bytes for labels": lambda: (ARRAYS, np.array(LABELS, "S")[:, None]),
    "memmap": mapped,
    "lazy columns": lambda: (hub()["image"], LABELS),
    "series": lambda: (pd.Series(FILES, range(6, 0, -1)), pd.Series(LABELS, range(6, 0, -1), "category")),
    "frame of paths": lambda: pd.DataFrame({"label": LABELS, "file": saved()}, index=range(9, 3, -1)),
    "frame of ids": lambda: pd.DataFrame({"id": [Path(p).stem for p in saved()], "breed": LABELS}).set_index("id"),
    "frame with no titles": lambda: pd.DataFrame(pairs(saved())),
    "frame of bytes": lambda: pd.DataFrame(
        {"md5": [os.urandom(16).hex().encode() for _ in FILES], "x": FILES, "y": LABELS}
    ),
    "frame with masks": lambda: pd.DataFrame({"mask": FILES[::-1], "image": FILES, "kind": LABELS}),
    "frame of PIL": lambda: pd.DataFrame(pairs(map(Image.fromarray, ARRAYS)), columns=["image", "label"]),
    "parquet": through_parquet,
    "parquet in Arrow": lambda: through_parquet(dtype_backend="pyarrow"),
    "Dataset": lambda: hub(embedding=[[0.5, 0.25]] * 6, boxes=[{"x": [1]}] * 6),
    "Dataset in a format": lambda: hub().with_format("numpy", columns=["label"]),
    "Dataset of paths": lambda: hub(saved()),
    "Dataset of a zip": zipped,
    "Dataset of binary": lambda: datasets.Dataset.from_dict({"jpg": FILES, "label": LABELS}),
    "Dataset with another title": lambda: hub(shop=list("aabbcc")).rename_column("label", "flower"),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_gives_its_images_and_labels(kind):
    dataset = read(KINDS[kind]())
    assert_rows(dataset, range(6))
    assert_rows(dataset, range(6))  # as in the next epoch
    assert [path.row for path in dataset.paths] == list(range(6))


def test_two_pairs_are_not_images_and_labels():
    for value in tuple(pairs(FILES)[:2]), tuple(pairs(saved())[:2]), (FILES[:2], LABELS[:2]), (saved()[:2], LABELS[:2]):
        assert_rows(read(value), range(2))


def test_a_dataset_is_read_in_its_own_order():
    whole = datasets.concatenate_datasets([hub(number=range(6)).select(part) for part in (range(2), range(2, 6))])
    whole.save_to_disk("stored", num_shards=3)
    for dataset in whole, datasets.load_from_disk("stored"):
        kept = dataset.filter(lambda number: number != 3, input_columns="number")
        for each in dataset.shuffle(1), dataset.select([5, 0, 5, 2]), dataset.select(range(1, 5)), kept.shuffle(2):
            assert_rows(read(each), list(each["number"]))


def test_a_datasets_images_are_its_stored_files():
    """The library's decoder would drop a 16-bit image's depth, and could not name a truncated one's fault."""
    dataset = read(hub([*STORED[:4], {"bytes": FILES[4][:70], "path": "cut.png"}, None]))
    Path("0.png").write_bytes(FILES[0])
    assert sha256_of(dataset.paths[0]) == sha256_of("0.png")
    for row, cause in (4, "truncated"), (5, "the row has no image"):
        with pytest.raises(ImageError, match=rf"^data\[{row}\]: .*{cause}"):
            pixels(dataset.paths[row])


def test_declared_names_are_whole_and_minus_one_is_no_label(caplog):
    names = ["NA", "[big] cat|dog", "tench, Tinca tinca"]
    for multi_label in False, True:
        dataset = read(
            hub(labels=[0, -1, 1, 2, None, 0], feature=datasets.ClassLabel(names=names)), multi_label=multi_label
        )
        assert new_classes(dataset, multi_label) == tuple(names)
        assert_rows(dataset, [0, 2, 3, 5], [names[0], "", *names[1:], "", names[0]])
    assert "left out 2 rows with no label, such as row 1" in caplog.text
    assert list(read(hub(), label_order="as-written").labels) == list(map(str, CODES))


def test_lists_of_labels():
    names = ['5" nail', "golden retriever", "it's, too"]
    codes = [[0, 1], [1], [], [2, 0], [1, 2], [0]]
    expected = [tuple(sorted(names[code] for code in own)) for own in codes]
    multi_hot = np.array([[code in own for code in range(3)] for own in codes])
    for value, tags in [
        (hub(labels=codes, feature=datasets.List(datasets.ClassLabel(names=names))), expected),
        ((ARRAYS, list(map(set, expected))), expected),
        (pd.DataFrame({"image": FILES, "tags": list(map(np.array, expected))}), expected),
        ((ARRAYS, pd.DataFrame(multi_hot, columns=names)), expected),
        ((ARRAYS, multi_hot.astype(np.float32)), [tuple(map(str, sorted(own))) for own in codes]),
    ]:
        dataset = read(value, multi_label=True)
        assert [tags_of(dataset)[label] for label in dataset.labels] == tags
        with pytest.raises(DataError, match="multi-label"):
            new_classes(read(value))


def test_splits():
    parts = {"train": hub().select([0, 1, 2]), "validation": hub().select([3, 4]), "test": hub().select([5, 3])}
    by_column = pd.DataFrame({"image": FILES, "label": LABELS, "split": [*["train"] * 3, "val", "val", "test"]})
    for value, test in (datasets.DatasetDict(parts), [5, 3]), (by_column, [5]):
        training, validation = read_for_training(objects(value), None, ListOptions(), holds_out=False)
        assert_rows(training, [0, 1, 2])
        assert_rows(validation, [3, 4])
        assert_rows(read_dataset(objects(value)), test)
    assert read_dataset(objects(parts)).paths[1] == "data['test'][1]"
    assert_rows(read_dataset(objects(parts | {"test": hub(labels=[-1] * 6)})), [3, 4])
    assert_rows(read({"everything": hub()}), range(6))


def test_folders_named_for_splits_do_not_divide_the_callers_rows():
    paths = [f"{'train' if row < 3 else 'val'}/{row}.png" for row in range(6)]
    for old, new in zip(saved(), paths, strict=True):
        os.renames(old, f"home/{new}")
    assert_rows(read(pairs(paths), root="home"), range(6))


@pytest.mark.parametrize(
    "columns",
    [
        {"colour": list("rgbrgb"), "shape": list("ssttuu")},
        {"label": LABELS, "verified": [1, 0, 1, 1, 0, 1]},
        {"label": LABELS, "split": ["train", "val", "later", "train", "val", "train"]},
        {"a": [1, 1, 0, 0, 1, 0], "b": [1, 0, 1, 1, 0, 1]},
        {"target": [0.1, 0.25, 0.3, 0.47, 0.5, 0.61]},
    ],
    ids=lambda columns: " ".join(columns),
)
def test_a_frame_is_refused_in_the_words_of_its_csv(columns):
    frame = pd.DataFrame({"path": saved(), **columns})
    frame.to_csv("data", index=False)
    with pytest.raises(DataError) as of_csv:
        read_dataset("data")
    os.remove("data")
    with pytest.raises(DataError) as of_frame:
        read(frame)
    words = str(of_csv.value)
    for row in range(6):
        words = words.replace(f"line {row + 2}:", f"row {row}:")
    assert str(of_frame.value) == words


def test_a_frame_takes_the_options_of_a_list():
    columns = {"front": FILES, "back": FILES[::-1], "a": LABELS, "b": list("xxyyzz"), "shop": [1, 1, None, 2, 2, 3]}
    dataset = read(pd.DataFrame(columns), path_column="front", label_column="a", group_column="shop")
    assert_rows(dataset, range(6))
    assert (list(dataset.groups), dataset.columns) == (["1.0", "1.0", "", "2.0", "2.0", "3.0"], ("a",))


@pytest.mark.skipif(sys.platform != "linux", reason="other file systems refuse the name")
def test_a_path_may_hold_any_character():
    paths = [f" {name}.png" for name in ("a\nb", "c\td", os.fsdecode(b"\xff"), '"e', "#f", "g,h")]
    for old, new in zip(saved(), paths, strict=True):
        os.rename(old, new)
    assert_rows(read(pairs(paths)), range(6))


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: 5, UsageError, "data cannot be int"),
        (list, DataError, "data has no images"),
        (lambda: iter(()), DataError, "read only once"),
        (lambda: hub().select([]), DataError, "data has no images"),
        (lambda: FILES, DataError, "has images, but no labels"),
        (lambda: ARRAYS, DataError, "has images, but no labels"),
        (lambda: hub().remove_columns("label"), DataError, "no column of labels"),
        (lambda: (ARRAYS, LABELS[1:]), DataError, "differ in length: 6 and 5"),
        (lambda: (ARRAYS[0], "rose"), UsageError, "each be a list or an array"),
        (lambda: (ARRAYS / 255, LABELS), UsageError, r"data\[0\] has the shape \(5, 7, 3\), but .* not float64"),
        (lambda: (ARRAYS.transpose(0, 3, 1, 2), LABELS), UsageError, "height, width, channels"),
        (lambda: itertools.repeat((ARRAYS, CODES)), UsageError, "no transform that batches"),
        (lambda: list(zip(CODES, FILES, strict=True)), UsageError, "int in place of an image"),
        (lambda: list(zip(LABELS, ARRAYS, strict=True)), UsageError, r"data\[0\] has the label array"),
        (lambda: (ARRAYS, np.full((6, 2), 0.5)), UsageError, "A label is a name, an integer"),
        (lambda: (ARRAYS, np.linspace(0, 1, 6)), UsageError, r"data\[1\] has the label"),
        (lambda: [*pairs(FILES), (FILES[0], "rose", 1)], UsageError, r"data\[6\] must be an \(image, label\) pair"),
        (lambda: pairs([*saved()[:4], "gone.png", FILES[5]]), DataError, "row 4: no such file: 'gone.png'"),
        (lambda: Indexable(lambda row: (FILES[row], 1 // (3 - row))), DataError, r"data\[3\] raised ZeroDivision"),
        (lambda: pd.DataFrame({"a": LABELS, "b": LABELS}), DataError, "no column of images"),
        (lambda: pd.DataFrame({"a": FILES, "b": FILES, "label": LABELS}), DataError, "choose one with path_column"),
        (lambda: hub().to_iterable_dataset(), UsageError, "without streaming=True"),
        (lambda: hub().with_transform(dict), UsageError, r"data.with_format\(None\)"),
        (lambda: hub().cast_column("image", datasets.Image("L")), UsageError, "the mode 'L'"),
        (lambda: {"train_a": hub(), "train_b": hub()}, DataError, "could each be the train split"),
        (lambda: {"day": hub(), "night": hub()}, DataError, r"Give one: data\['day'\]"),
    ],
)
def test_refusals(make, error, words):
    with pytest.raises(error, match=words):
        read(make())


def test_an_endless_iterator_is_refused(monkeypatch):
    monkeypatch.setattr(table, "MOST_ROWS", 500)
    with pytest.raises(DataError, match="over 500 rows"):
        read(itertools.cycle(pairs(saved())))
    nearly_full = shutil.disk_usage(".")._replace(free=10_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(OutputError, match="over half of its free space"):
        read(itertools.cycle(pairs(FILES)))


def test_a_callers_object_is_called_by_one_thread_at_a_time():
    inside, item = threading.Lock(), one_buffer()

    def slow(row):
        assert inside.acquire(blocking=False)
        time.sleep(0.001)
        inside.release()
        return item(row)

    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(pixels, list(read(Indexable(slow)).paths) * 5))
    np.testing.assert_array_equal(found, np.tile(ARRAYS, (5, 1, 1, 1)))


def test_an_object_that_samples_at_random_is_not_trusted():
    rows = itertools.count()
    dataset = read(Indexable(lambda _: (ARRAYS[0], next(rows))))
    with pytest.raises(ImageError, match="its label has changed"):
        pixels(dataset.paths[2])


@pytest.mark.parametrize("format", ["PNG", "JPEG", "WEBP"])
def test_a_lazy_pil_image_stays_unloaded_and_has_its_files_digest(format):
    Path("photo").write_bytes(encoded(ARRAYS[0], format))
    with Image.open("photo") as image:
        (name,) = read([(image, "rose")]).paths
        np.testing.assert_array_equal(pixels(name), pixels("photo"))
        assert sha256_of(name) == sha256_of("photo")
        assert image._im is None
        image.load()
        assert sha256_of(name) == sha256_of("photo")


def test_an_iterators_pil_images_keep_their_orientation_and_transparency():
    (exif := Image.Exif())[0x0112] = 6
    turned = Image.open(io.BytesIO(encoded(ARRAYS[0], "JPEG", exif=exif)))
    turned.load()
    images = [turned, Image.fromarray(np.dstack([ARRAYS[1], ARRAYS[2, ..., 0]])).quantize()]
    listed, streamed = (read(kind([(image, "a") for image in images])).paths for kind in (list, iter))
    for image, first, second in zip(images, listed, streamed, strict=True):
        np.testing.assert_array_equal(pixels(second), pixels(image))
        assert sha256_of(first) == sha256_of(second)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's mappings")
@pytest.mark.parametrize("kind", ["Dataset", "memmap"])
def test_a_mapped_file_does_not_stay_resident(kind):
    images = np.random.default_rng(0).integers(0, 256, (400, 128, 256, 3), np.uint8)  # 39 MB
    if kind == "memmap":
        np.save("images.npy", images)
        value = np.load("images.npy", mmap_mode="r"), [0, 1] * 200
    else:
        hub([{"bytes": encoded(each, "BMP"), "path": None} for each in images], [0, 1] * 200).save_to_disk("stored")
        value = datasets.load_from_disk("stored").shuffle(0)
    assert len(set(map(sha256_of, read(value).paths))) == 400
    maps = [each for each in psutil.Process().memory_maps() if each.path.startswith(os.getcwd())]
    assert sum(each.size for each in maps) > 39e6
    assert sum(each.rss for each in maps) < 4e6


def test_changes_to_a_copy_on_write_map_are_kept():
    np.save("images.npy", np.zeros_like(ARRAYS))
    (images := np.load("images.npy", mmap_mode="c"))[:] = ARRAYS
    assert_rows(read((images, LABELS)), range(6))
    np.testing.assert_array_equal(images, ARRAYS)


def test_neither_library_is_imported():
    program = "import sys, resrun; resrun.train; assert not {'pandas', 'datasets', 'pyarrow'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True, cwd=Path(__file__).parents[3])
