import logging
import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from resrun.data.lists.dataset import plain_label
from resrun.data.lists.layouts import read_dataset
from resrun.data.lists.options import ListOptions
from resrun.errors import DataError

ROWS = [("cat/a.png", "3"), ("cat/b  c.JPG", "3"), ("dog/d, e.png", "10"), ("dog/café’s.png", "2")]  # noqa: RUF001
FILES = [path for path, _ in ROWS]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "resrun")


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def read(text, encoding="utf-8", **options):
    Path("list.txt").write_bytes(text.encode(encoding))
    return read_dataset(Path("list.txt"), ListOptions(**options))


def rows(dataset):
    return list(zip(dataset.paths, dataset.labels, strict=True))


def error_of(text, **options):
    with pytest.raises(DataError) as caught:
        read(text, **options)
    return str(caught.value)


def written(top, row):
    return top + "".join(row.format(path=path, label=label, n=n) + "\n" for n, (path, label) in enumerate(ROWS))


@pytest.mark.parametrize(
    "title", ["", "My images, spring 2024\n\n", "# made by a script\n", "Label list\n", "Images\n"]
)
@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("", "{path},{label}"),
        ("", "./{path}, {label}"),
        ("", "{path} {label}"),
        ("", "  {path}    {label}  "),
        ("", "{path} , {label} "),
        ("", "{path}\t{label}"),
        ("", "{path};{label}"),
        ("", "{path}|{label}"),
        ("", '"{path}","{label}"'),
        ("", '"{path}" {label}'),
        ("", "{path},{label},,\n,,,\n"),
        ("", "{n}\t{label}.000000\t{path}"),
        ("", "{n};{label},000000;{path}"),
        ("", "{n}   {label}   {path}"),
        ("", "{label},{path}"),
        ("", "{label} {path}"),
        ("", "{n},{path},{label}"),
        ("", "{path},{label},{n}"),
        ("", "{path},640,480,{label}"),
        ("", "{path} 640 480 {label}"),
        ("path,label\n", "{path},{label}"),
        ("path,label,notes\n,-,-\n", "{path},{label},"),
        ("path label\n", "{path} {label}"),
        ("file name label\n", "{path} {label}"),
        ("path split label\n", "{path} train {label}"),
        ("# path,label\n", "{path},{label}"),
        ("Filename,Label,Species\n", "{path},{label},Lantana"),
        ("Filename,Label,Species\n", "{path},{label},"),
        ("Species;LABEL;File Name\n", "Lantana;{label};{path}"),
        ("sep=;\nBild;Klasse\n", "{path};{label}"),
        ("Bild,Label,Art\n", "{path},{label},Lantana"),
        ("Nr.,image,breed,width\n", "{n},{path},{label},640"),
        (",image,breed\n", "{n}7,{path},{label}"),
        (",0,1\n", "{n},{path},{label}"),
        ("0,1\n", "{path},{label}"),
        ('"file" "label"\n', '"{n}" "{path}" {label}'),
        ('"file","label"\n', '"{n}","{path}",{label}'),
        ("path,label,notes\n", '{path},{label},"two\nlines"'),
        ("path,label\n", "{path},{label}\npath,label"),
        ("```csv\n", "{path},{label}\n```"),
    ],
)
def test_every_spelling_gives_the_same_data_set(title, header, row):
    touch(*FILES)
    assert rows(read(written(title + header, row))) == ROWS


@pytest.mark.parametrize("header", ["", "Filename,Label\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_encodings_and_line_ends(encoding, newline, header):
    touch(*FILES)
    dataset = read(written(header, "{path},é{label}").replace("\n", newline), encoding)
    assert rows(dataset) == [(path, f"é{label}") for path, label in ROWS]
    assert dataset.lines[-1] == 4 + bool(header)


@pytest.mark.parametrize("label", ["猫", "кошка", "Ñ±§×", "🐈", "قطة"])  # noqa: RUF001
def test_utf8_is_trusted_however_odd_it_looks(label):
    touch(f"{label}.png")
    assert rows(read(f"{label}.png,{label}")) == [(f"{label}.png", label)]


def test_one_accent_far_down_a_long_list():
    touch("a.png", "é.png")
    for encoding in ("utf-8", "cp1252"):
        assert read("a.png,1\n" * 1001 + "é.png,é\n" + "a.png,1\n" * 70, encoding).labels[1001] == "é"


@pytest.mark.parametrize(
    "text",
    [
        "a.png great dane\nb c.png tench, Tinca\n",
        'a.png, great dane\nb c.png, "tench, Tinca"\n',
        "path label\na.png great dane\nb c.png tench, Tinca\n",
        "great dane\ta.png\ntench, Tinca\tb c.png\n",
    ],
)
def test_labels_of_several_words(text):
    touch("a.png", "b c.png")
    assert rows(read(text)) == [("a.png", "great dane"), ("b c.png", "tench, Tinca")]


def test_labels_that_count_up_are_still_labels():
    touch("a.png", "b.png", "c.png")
    assert list(read("a.png,0\nb.png,1\nc.png,2\n").labels) == ["0", "1", "2"]
    assert list(read("3,a.png\n7,b.png\n9,c.png\n").labels) == ["3", "7", "9"]


@pytest.mark.parametrize(
    "text",
    [
        "id,label\n2,1\n3,1\n1,2\n",
        "2,1\n3,1\n1,2\n",
        "label,id\n1,2\n1,3\n2,1\n",
        ",id,label\n1,2,1\n2,3,1\n3,1,2\n",
        "Kennung;Klasse\n2;1\n3;1\n1;2\n",
        "id,label,url\n2,1,x/p.jpg\n3,1,x/q.jpg\n1,2,x/r.jpg\n",
    ],
)
def test_ids_with_no_suffix(text):
    touch("train/1.jpg", "train/2.PNG", "train/3.jpg")
    assert rows(read(text, root="train")) == [("train/2.PNG", "1"), ("train/3.jpg", "1"), ("train/1.jpg", "2")]


@pytest.mark.parametrize("text", ["id,label\nabc,photo\nxyz,photo\n", "abc,photo\nxyz,photo\n"])
def test_a_missing_first_id_is_not_taken_for_a_header(text):
    touch("xyz.png")
    assert "no such file: 'abc'" in error_of(text)


def test_ids_in_another_folder_point_to_root():
    touch("train/abc.png")
    message = error_of("id,label\nabc,cat\n")
    assert "line 2: no such file: 'abc'" in message
    assert "--root" in message


def test_an_ambiguous_label_column_names_the_option():
    touch("a.png")
    text = "file,breed,colour\na.png,pug,fawn\n"
    assert "--label-column 'colour': 1 class, such as 'fawn'" in error_of(text)
    assert rows(read(text, label_column="Colour")) == [("a.png", "fawn")]
    assert rows(read(text, label_column="2")) == [("a.png", "pug")]
    assert rows(read("a.png pug fawn\n", label_column="2")) == [("a.png", "pug")]
    for wrong in ("size", "1", "4"):
        assert "its header is 'file', 'breed', 'colour'" in error_of(text, label_column=wrong)


def test_an_ambiguous_path_column_names_the_option():
    touch("a.png", "b.png")
    text = "left,right,label\na.png,b.png,3\n"
    assert "columns 1 and 2 both name images; choose one with --path-column" in error_of(text)
    assert rows(read(text, path_column="right")) == rows(read(text, path_column="2")) == [("b.png", "3")]
    assert rows(read("mask,image,label\na.png,b.png,3\n")) == [("b.png", "3")]
    assert "no column 'middle'" in error_of(text, path_column="middle")


def test_row_numbers_are_not_ids_beside_names_of_converted_images():
    touch("0.png", "1.png", "0_mask.png", "1_mask.png")
    text = "id,filename,label\n0,1.jpg,cat\n1,0.jpg,dog\n"
    assert "could mean 0.png or 1.png, as '1.jpg' does not exist" in error_of(text)
    assert rows(read(text.replace(".jpg", ".png"))) == [("1.png", "cat"), ("0.png", "dog")]
    by_id = [("0.png", "cat"), ("1.png", "dog")]
    assert rows(read(text, path_column="1")) == by_id
    assert rows(read("id,filename,label\n0,0.jpg,cat\n1,1.jpg,dog\n")) == by_id
    assert rows(read("image,mask,label\n0,0_mask.png,cat\n1,1_mask.png,dog\n")) == by_id


@pytest.mark.parametrize(("header", "row"), [("", "{path}"), ("path\n", "{path}"), ("", "{n},{path}")])
def test_with_no_labels_the_parent_folders_give_them(header, row, caplog):
    touch(*FILES)
    assert list(read(written(header, row)).labels) == ["cat", "cat", "dog", "dog"]
    assert "name of its folder" in caplog.text


def test_no_labels_and_no_folders():
    touch("a.png")
    assert "line 1: 'a.png' has no label, and no folder" in error_of("a.png\n")


def test_all_faults_are_reported_together():
    touch("a.png")
    text = 'gone.png,1\n\na.png,1\na.png\n,1\na.png,1,2\nb\x1b.png,1\na.png,1\na.png,"1\na.png,1\n'
    assert error_of(text).splitlines()[:6] == [
        "list.txt has 5 problems:",
        "  line 1: no such file: 'gone.png'",
        "  line 5: no path in ',1'",
        "  line 6: 3 fields, where the list has 2: 'a.png,1,2'",
        "  line 7: no such file: 'b\\x1b.png'",
        "  line 9: a quote is never closed in 'a.png,\"1'",
    ]


def test_a_stray_quote_in_an_unused_column_loses_no_rows_silently():
    touch("a.png", "b.png")
    assert "line 2: a quote is never closed" in error_of('path,label,notes\na.png,1,"big\nb.png,2,"small\n')


def test_the_report_is_bounded():
    message = error_of("".join(f"{'x' * 500}{n}.png,1\n" for n in range(500)))
    assert "has 500 problems" in message
    assert "and 460 more" in message
    assert len(message) < 12_000


def test_repeats_are_kept_and_a_few_conflicts_are_left_out(caplog):
    touch(*(f"{n}.png" for n in range(40)))
    dataset = read("".join(f"{n}.png,{n % 2}\n" for n in range(40)) + "./0.png,0.0\n1.png,2\n")
    assert list(dataset.paths) == ["0.png", *(f"{n}.png" for n in range(2, 40)), "0.png"]
    assert "left out 1 image under several labels: '1.png' is '1' on line 2 and '2' on line 42" in caplog.text


@pytest.mark.parametrize(("labels", "odd"), [("12", ""), ("12", "N/A"), ("12", "?"), ("ab", "nan"), ("ab", "#N/A")])
def test_an_unlabelled_row_is_left_out_and_counted(labels, odd, caplog):
    touch(*FILES)
    assert rows(read(f"{FILES[0]};{labels[0]}\n{FILES[1]};{odd}\n{FILES[2]};{labels[1]}\n")) == [
        (FILES[0], labels[0]),
        (FILES[2], labels[1]),
    ]
    assert "left out 1 row with no label, such as line 2" in caplog.text


@pytest.mark.parametrize(("label", "encoding"), [("кошка", "cp1251"), ("小狗", "gbk"), ("γάτα", "cp1253")])
def test_another_code_page_is_refused_and_not_garbled(label, encoding):
    touch("a.png")
    assert "UTF-8" in error_of(f"a.png,{label}", encoding=encoding)
    assert rows(read(f"a.png,{label}")) == [("a.png", label)]


def test_a_missing_field_between_spaces_is_refused():
    touch("a.png", "b.png")
    assert "line 3: a field is missing" in error_of("path site label\na.png s1 cat\nb.png dog\n")


def test_a_clean_list_logs_nothing(caplog):
    touch(*FILES)
    read(written("path,label\n", "{path},{label}"))
    assert not caplog.text


@pytest.mark.parametrize("text", ["3", "03", "+3", "3.", "3.000000", "3,000000", "3.00e+00", "3E+0", "\uff13"])
def test_spellings_of_an_integer(text):
    assert plain_label(text) == "3"


@pytest.mark.parametrize("text", ["3.5", "1,000", "1e5", "n04548280", "3 4", "m²", "9" * 5000])
def test_other_labels_stay_as_written(text):
    assert plain_label(text) == text


def test_spaces_and_accents_are_plain():
    assert plain_label("chat\xa0 tigre\u0301") == "chat tigré"


def test_subset():
    touch(*FILES)
    subset = read(written("path,label\n", "{path},{label}")).subset(np.array([3, 0, -2])).subset([0, 2])
    assert rows(subset) == rows(pickle.loads(pickle.dumps(subset))) == [ROWS[3], ROWS[2]]
    assert [subset.where(0), subset.where(1), len(subset)] == ["line 5", "line 4", 2]
    with pytest.raises(IndexError):
        subset.subset([2])


def test_a_row_keeps_little_more_than_its_path():
    touch("a.png")
    read("a.png,1\n" * 2)  # Imports and caches are not counted.
    tracemalloc.start()
    dataset = read("a.png,1\n" * 5000)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 40 * len(dataset)


def test_a_folder_of_classes(caplog):
    touch("d/cat/a.png", "d/cat/young/b.JPEG", "d/07/c.png", "d/loose.png", "d/empty/notes.txt")
    touch("d/.ipynb_checkpoints/a.png", "d/__MACOSX/cat/a.png", "d/cat/._a.png")
    dataset = read_dataset("d/")
    assert rows(dataset) == [("d/07/c.png", "7"), ("d/cat/a.png", "cat"), ("d/cat/young/b.JPEG", "cat")]
    assert dataset.subset([1]).where(0) == "'d/cat/a.png'"
    assert "left out 1 image in the top folder" in caplog.text
    assert "left out 1 subfolder with no images: 'empty'" in caplog.text
    assert "3 hidden" in caplog.text


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["d/notes.txt"], "holds no labelled images"),
        (["d/a.png"], "Put each class in a subfolder"),
    ],
)
def test_a_folder_without_classes(files, message):
    touch(*files)
    with pytest.raises(DataError, match=message):
        read_dataset("d")


def test_real_lists(shared_data):
    flowers = read_dataset(shared_data / "flowers" / "train.txt")
    assert len(flowers) == 498
    assert all(Path(path).parent.name == label for path, label in rows(flowers))
    assert read_dataset(shared_data / "imagenet" / "list.txt").labels[0] == "300"
    assert len(read_dataset(shared_data / "photos")) == 27
