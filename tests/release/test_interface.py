"""What a release made public can only grow. To mend a failure here, change the code and not the pin."""

import json
from typing import Annotated, Literal

import pytest
import typer

from tests.release.interface import breaks, commands, current, parameters
from tests.release.stored import RELEASES

# Changed on purpose. CHANGELOG.md has the upgrade step of each.
NEW_DEFAULTS = [("resrun.audit()", "model", "'convnext_tiny'"), ("$ resrun audit", "--model", "convnext_tiny")]


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_all_that_was_released_is_still_there(release):
    pinned = json.loads((release / "interface.json").read_text())
    for owner, name, default in NEW_DEFAULTS:
        if owner in pinned:
            pinned[owner][name]["default"] = default
    assert breaks(pinned, current()) == []


@pytest.mark.parametrize(
    ("later", "is_broken"),
    [
        pytest.param(lambda a, b=1, d=0, *, e=0, c=2: 0, False, id="added"),
        pytest.param(lambda a=0, b=1, c=2: 0, False, id="relaxed"),
        pytest.param(lambda a, b=1: 0, True, id="removed"),
        pytest.param(lambda x, b=1, *, c=2: 0, True, id="renamed"),
        pytest.param(lambda a, d=0, b=1, *, c=2: 0, True, id="moved"),
        pytest.param(lambda a, *, b=1, c=2: 0, True, id="keyword only"),
        pytest.param(lambda a, /, b=1, *, c=2: 0, True, id="positional only"),
        pytest.param(lambda a, b, *, c=2: 0, True, id="made required"),
        pytest.param(lambda a, b=1, *, c=2, d: 0, True, id="new and required"),
        pytest.param(lambda a, b=1, *, c=3: 0, True, id="another default"),
    ],
)
def test_a_changed_signature_is_judged(later, is_broken):
    released = {"f()": parameters(lambda a, b=1, *, c=2: 0)}
    assert bool(breaks(released, {"f()": parameters(later)})) == is_broken


def command_with(flags=("--top", "-t"), number=int, least=1, default=1, fits=("crop", "pad"), switch="--bn/--no-bn"):
    def run(
        paths: Annotated[list[str], typer.Argument()],
        top: Annotated[number, typer.Option(*flags, min=least)] = default,
        fit: Annotated[Literal[fits], typer.Option()] = "crop",
        bn: Annotated[bool, typer.Option(switch)] = False,
    ): ...

    (app := typer.Typer()).command()(run)
    return dict(commands("run", typer.main.get_command(app)))


@pytest.mark.parametrize(
    ("change", "is_broken"),
    [
        ({"flags": ("--top", "-t", "--best")}, False),
        ({"least": 0}, False),
        ({"number": float}, False),
        ({"fits": ("squash", "crop", "pad")}, False),
        ({"flags": ("--top",)}, True),
        ({"switch": "--bn"}, True),
        ({"least": 2}, True),
        ({"default": 5}, True),
        pytest.param({"default": ...}, True, id="required"),
        ({"fits": ("crop", "squash")}, True),
    ],
    ids=str,
)
def test_a_changed_flag_is_judged(change, is_broken):
    assert bool(breaks(command_with(), command_with(**change))) == is_broken


def test_a_lost_command_or_base_class_is_named():
    assert breaks({"$ run": {}, "Error": {"is a ValueError": {}}}, {"Error": {}}) == [
        "$ run is gone",
        "Error: is a ValueError is gone",
    ]
