"""An option is declared once, for its command and for Python."""

import inspect
import re

import pytest
import typer

import resrun
from resrun.cli.commands import COMMANDS
from resrun.cli.main import build_app
from resrun.jobs.options import options_of
from tests.commands import call


def flags_of(name):
    return {each.name: each for each in typer.main.get_command(build_app(name)).params}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_a_flag_for_each_option_of_its_request(name):
    command = COMMANDS[name]
    kinds = [each.annotation for each in inspect.signature(command.function).parameters.values()]
    options = {option.name for kind in kinds for option in options_of(kind)}
    assert options >= set(command.without.split())
    assert flags_of(name).keys() == options - set(command.without.split()) | {"version"}


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_80_columns_and_has_every_flag(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    text = call(name, "--help").out
    assert max(map(len, text.splitlines())) <= 80
    for flag in flags_of(name).values():
        assert flag.param_type_name == "argument" or flag.opts[0] in text.replace("[no-]", "")
        assert all(choice in flag.help or choice[:-1] in flag.help for choice in flag.type_descriptor.choices or ())


def test_train_has_its_common_options_first_and_glows_last():
    headings = re.findall(r"^(\w[\w ]*):$", call("train", "--help").out, re.MULTILINE)
    assert (headings[:2], headings[-2:]) == (["Arguments", "Options"], ["Glow", "Examples"])


def test_python_takes_the_commands_options_and_no_others():
    keywords, flags = inspect.signature(resrun.train).parameters, flags_of("train")
    for_the_terminal = {"report", "quiet", "version", *(n for n, f in flags.items() if f.rich_help_panel == "Glow")}
    assert keywords.keys() - {"backend", "on_epoch", "progress"} == flags.keys() - for_the_terminal
    assert flags["epochs"].help in resrun.train.__doc__
    with pytest.raises(TypeError, match="epoch"):
        resrun.train("list.txt", epoch=3)
