"""The public interface as {owner: {member: facts}}, and what a change to it would break."""

import builtins
import dataclasses
import inspect
import json
import math
import tomllib
from contextlib import suppress
from pathlib import Path

import typer

import resrun
from resrun import functional, nn
from resrun.cli.main import build_app

PRIVATE_CONSTRUCTORS = {"ClassScore", "Epoch", "Evaluation", "Model", "Prediction", "Result", "TrainingResult"}
WIDER_TYPES = {("integer", "float"), ("path", "text")}


def current():
    return dict(_python()) | dict(_scripts())


def to_text(interface):
    """JSON with a line for each member."""

    def block(owner, members):
        lines = ",".join(f"\n    {json.dumps(name)}: {json.dumps(facts)}" for name, facts in members.items())
        return f"  {json.dumps(owner)}: {{{lines}\n  }}"

    return "{\n" + ",\n".join(block(*entry) for entry in interface.items()) + "\n}\n"


def breaks(old, new):
    """A sentence for each way in which a program written against `old` could fail with `new`."""
    found = [f"{owner} is gone" for owner in old if owner not in new]
    for owner in filter(new.__contains__, old):
        before, now = old[owner], new[owner]
        found += [f"{owner}: {name} is gone" for name in before if name not in now]
        for name, facts in now.items():
            if facts.get("required") and not before.get(name, {}).get("required"):
                found.append(f"{owner}: {name} is now required")
            elif name in before and not _accepts_as_much(before[name], facts):
                found.append(f"{owner}: {name} was {before[name]} and is now {facts}")
    return found


def _accepts_as_much(old, new):
    kept = old.keys() - {"required", "type", "choices", "min", "max"}
    types = old.get("type"), new.get("type")
    return (
        all(fact in new and new[fact] == old[fact] for fact in kept)
        and (types[0] == types[1] or types in WIDER_TYPES)
        and ("choices" not in new or ("choices" in old and set(old["choices"]) <= set(new["choices"])))
        and new.get("min", -math.inf) <= old.get("min", -math.inf)
        and new.get("max", math.inf) >= old.get("max", math.inf)
    )


def _python():
    modules = resrun, nn, functional
    public = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    for module in modules:
        yield module.__name__, {name: {} for name in module.__all__}
    classes = {value: name for name, value in (vars(builtins) | public).items() if inspect.isclass(value)}
    model = resrun.create(nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)), backend="Interpreter")
    # Attributes that a constructor sets show only on an instance.
    instances = {type(each): each for each in (model, resrun.Trainer(model), resrun.ImageError("name", "cause"))}
    for name, value in public.items():
        if inspect.isclass(value):
            bases = [classes[base] for base in value.__mro__[1:-1] if base in classes]
            yield name, {f"is a {base}": {} for base in bases} | _members(value, instances.get(value))
            yield from _methods(name, value)
        elif callable(value):
            yield f"{name}()", parameters(value)


def _own_names(subject):
    names = (name for name in dir(subject) if name in ("__call__", "__getitem__") or not name.startswith("_"))
    return [name for name in names if name not in dir(Exception)]


def _members(cls, instance):
    members = {name: {} for name in _own_names(cls)}
    for name in _own_names(instance):
        members[name] = {}
        with suppress(AttributeError):
            if not callable(value := getattr(instance, name)) or name in vars(instance):
                setattr(instance, name, value)
                members[name] = {"writable": True}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    names = [field.name for field in fields if not field.name.startswith("_")]
    return members | {name: {"field": position} for position, name in enumerate(names)}


def _methods(name, cls):
    if name.removeprefix("resrun.") not in PRIVATE_CONSTRUCTORS:
        with suppress(ValueError):  # an exception that keeps the built-in constructor
            yield f"{name}()", parameters(cls)
    for member in _own_names(cls):
        if inspect.isroutine(method := getattr(cls, member)) and member != "__getitem__":
            takes_self = inspect.isfunction(inspect.getattr_static(cls, member))
            yield f"{name}.{member}()", parameters(method, skip=takes_self)


def parameters(function, skip=0):
    """A parameter's kind is told by whether it has a position and whether it is a keyword."""
    members = {}
    for position, each in enumerate(list(inspect.signature(function).parameters.values())[skip:]):
        if each.kind == each.VAR_POSITIONAL:
            members["*"] = {"position": position}
        elif each.kind == each.VAR_KEYWORD:
            members["**"] = {}
        else:
            facts = {} if each.kind == each.KEYWORD_ONLY else {"position": position}
            facts |= {} if each.kind == each.POSITIONAL_ONLY else {"keyword": True}
            facts |= {"required": True} if each.default is each.empty else {"default": repr(each.default)}
            members[each.name] = facts
    return members


def _scripts():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for name in project["scripts"]:
        only = {"resnet-runtime": "classify", "resnet-training": "train"}.get(name)
        yield from commands(name, typer.main.get_command(build_app(only)))


def commands(name, command, parent=None):
    context = command.context_class(command, parent=parent, **command.context_settings)
    members = {flag: {} for flag in context.help_option_names}
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        facts = _option(each)
        if each in arguments:
            members[f"argument {arguments.index(each) + 1}"] = facts
        else:
            members |= dict.fromkeys(each.opts, facts) | dict.fromkeys(each.secondary_opts, facts | {"negates": True})
    yield f"$ {name}", members
    for child in command.list_commands(context) if hasattr(command, "list_commands") else ():
        yield from commands(f"{name} {child}", command.get_command(context, child), context)


def _option(option):
    facts = {"type": "switch"} if getattr(option, "is_flag", False) else _value(option)
    facts |= {"repeats": True} if option.multiple or option.nargs == -1 else {}
    default = str(option.default) if isinstance(option.default, Path) else option.default
    return facts | ({"required": True} if option.required else {"default": default})


def _value(option):
    if choices := option.type_descriptor.choices:
        return {"type": "text", "choices": list(choices)}
    ends = {end: value for end in ("min", "max") if (value := getattr(option, end)) is not None}
    return {"type": {int: "integer", float: "float", Path: "path"}.get(option.type_descriptor.item_type, "text")} | ends
