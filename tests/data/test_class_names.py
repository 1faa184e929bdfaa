from pathlib import Path

import pytest

import resrun
from resrun.data.class_names import read_class_names, read_names_file
from tests.commands import call
from tests.models.tiny import seeded_state

NAMES, FROM_0, FROM_1 = ("ant", "bee, wild", "cat"), (0, 1, 2), (1, 2, 3)


def written(text, name="names.txt"):
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize(
    ("text", "numbers"),
    [
        ("ant\nbee, wild\ncat\n", ()),
        ("class_name\nant\nbee, wild\ncat\n", ()),
        ("{0: 'ant',\n 1: 'bee, wild',\n 2: \"cat\"}\n", FROM_0),
        ("CLASSES = (\n'ant',  # first\n'bee, wild', 'cat',\n)", ()),
        ('{"cat": 2, "ant": 0, "bee, wild": 1}', FROM_0),
        ('{"cat": "3", "ant": "1", "bee, wild": "2"}', FROM_1),
        ('{"3": "cat", "1": "ant", "2": "bee, wild"}', FROM_1),
        ('{"0": ["n00000003", "ant"], "2": ["n00000001", "cat"], "1": ["n00000002", "bee, wild"]}', FROM_0),
        ('{"n00000001": "ant", "n00000002": "bee, wild", "n00000003": "cat"}', ()),
        ('{"model_type": "resnet", "id2label": {"0": "ant", "1": "bee, wild", "2": "cat"}}', FROM_0),
        ('[{"id": 7, "name": "cat"}, {"id": 1, "name": "ant"}, {"id": 2, "name": "bee, wild"}]', (1, 2, 7)),
        ('ClassId,SignName\n2,cat\n0,ant\n1,"bee, wild"\n', FROM_0),
        ("name;id;images\nant;1;30\nbee, wild;2;20\ncat;3;10\n", FROM_1),
        ("\tlabel\n0\tant\n1\tbee, wild\n2\tcat\n", FROM_0),
        (',0\n0,ant\n1,"bee, wild"\n2,cat\n', FROM_0),
        (',class_id,class_name,group_name,notes\n0,3,cat,b,\n1,1,ant,a,\n2,2,"bee, wild",a,\n', FROM_1),
        ('wnid,name\nn00000001,ant\nn00000002,"bee, wild"\nn00000003,cat\n', ()),
        ('name,images\nant,30\n"bee, wild",20\ncat,10\n', ()),
        ("id name\n1 ant\n2 bee, wild\n3 cat\n", FROM_1),
        ("names:\n  0: ant\n  1: bee, wild\n  2: cat\n", FROM_0),
        ("cat 2\nant 0\nbee, wild 1\n", FROM_0),
        ('ant,1\n"bee, wild",2\ncat,3\n', FROM_1),
        ("2 cat\n0 ant\n1 bee, wild\n", FROM_0),
        ("0,n00000001,ant\n1,n00000002,bee, wild\n2,n00000003,cat\n", FROM_0),
        ("10\tant\n20\tbee, wild\n30\tcat\n", (10, 20, 30)),
    ],
)
def test_each_form_gives_the_names_and_their_numbers(text, numbers):
    assert read_names_file(written(text)) == (NAMES, numbers)


@pytest.mark.parametrize(
    "names",
    [
        ("grade 2", "grade 0", "grade 1"),
        ("1 star", "2 stars", "3 stars"),
        ("10 o'clock", "3 o'clock", "12 noon"),
        ("Boeing 747", "Airbus 320", "Cessna 172"),
        ("16:9", "4:3", "1:1"),
        ("label", "bottle", "cap"),
        ("[blank]", "a", "[unknown]"),
        ("2", "0", "1"),
        ("tench, Tinca tinca", "goldfish, Carassius auratus", "hen"),
    ],
)
def test_names_that_only_look_like_more_stay_whole(names):
    assert read_names_file(written("\n".join(names))) == (names, ())


def test_a_csv_of_one_column_may_have_a_title():
    assert read_class_names(written('label\nant\n"bee, wild"\ncat\n', "names.csv")) == NAMES


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("id,english,latin\n0,ant,formica\n1,bee,apis\n2,cat,felis\n", r"english \(ant, ...\) or latin \(formica"),
        ("index,id,name\n0,2,ant\n1,0,bee\n2,1,cat\n", "numbers could be in index or id"),
        ("0 ant 2\n1 bee 0\n2 cat 1\n", "at the start of each line or at its end"),
        ("id,name\n0,ant\n1,bee, wild\n2,cat\n", "more cells than the header"),
        ('{"ant": 0,\n"bee": 0,\n"cat": 1}', "an index of its own"),
        ("{0: ant,\n1: bee,\n2: cat}", "neither a list"),
        ("{'ant',\n'bee',\n'cat'}", "neither a list"),
    ],
)
def test_a_file_with_two_readings_is_refused_and_the_advice_works(text, cause, tiny_file, pictures):
    with pytest.raises(resrun.Error, match=f"{cause}.*one on each line"):
        resrun.load(tiny_file, class_names=written(text))
    command = "classify", pictures / "a.png", "--model", tiny_file, "--class-names", "names.txt", "--topk", 3
    assert "one on each line" in call(*command).err
    assert resrun.load(tiny_file, class_names=written("\n".join(NAMES))).classes == NAMES
    assert "bee, wild" in call(*command).out


def test_numbers_name_the_classes_that_a_checkpoint_calls_by_them():
    saved = {"state_dict": seeded_state(), "class_to_idx": {"1": 0, "10": 1, "2": 2}}
    names = written('{"1": "one", "2": "two", "10": "ten"}')
    assert resrun.load(saved, class_names=names).classes == ("one", "ten", "two")
