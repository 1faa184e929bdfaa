import pytest

from resrun.models.notes import names_from


@pytest.mark.parametrize(
    "value",
    [
        ["7", "cat"],
        ("7", "cat"),
        {1: "cat", 0: "7"},
        {"cat": 1, "7": 0},
        '{"1": "cat", "0": "7"}',
        " {0: '7', 1: 'cat'}",
        "['7', 'cat']",
    ],
)
def test_each_form_gives_the_names_in_order(value):
    assert names_from(value, 2) == ("7", "cat")
    assert names_from(value, 3) is None


@pytest.mark.parametrize(
    "value",
    [None, 2, "ab", [0, 1], ["a", ""], {"a", "b"}, {"a": 1, "b": 2}, {"a": 0, "b": 0}, "[" * 10**5, "{[]: 1}"],
    ids=lambda value: repr(value)[:20] if not isinstance(value, set) else "set",
)
def test_anything_else_names_nothing(value):
    assert names_from(value, 2) is None
