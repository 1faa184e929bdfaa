"""Finding the state dict in whatever was saved around it, and taking wrappers' prefixes off its names."""

import logging
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from resrun.errors import ModelError
from resrun.system.text import some_of

log = logging.getLogger("resrun")

MAX_DEPTH = 6  # of the containers around a state dict, and of the prefixes on its names
MAX_STATE_DICTS = 1000
MAX_TENSORS = 20_000  # in the chosen one; ResNet-200 has 1,200

# In order of preference. "" is the checkpoint itself.
_USUAL_KEYS = ("state_dict", "model_state_dict", "model_state", "model", "net", "network", "module", "weights", "")
_WRAPPERS = frozenset(("module", "_orig_mod", "model", "net", "network", "_forward_module", "_fsdp_wrapped_module"))
_INNER_WRAPPERS = re.compile(r"(?<![^.])(module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_AVERAGE = re.compile(r"(^|[_.])(ema|swa|averaged)($|[_.])", re.IGNORECASE)
_TRAINING_ONLY = re.compile(r"(^|[_.])(criterion|loss|opt|optim|optimi[sz]ers?)($|[_.])", re.IGNORECASE)
_HEAD = re.compile(r"(^|[_.])(classifier|head|fc|linear)($|[_.])", re.IGNORECASE)
_PROFILER_COUNTS = re.compile(r"(^|\.)total_(ops|params)$")  # thop leaves these in every module
_SCALARS, _CONTAINERS = (str, int, float, type(None)), (dict, list, tuple, Mapping)

State = dict[str, Any]


class NoStateDict(ModelError):
    """The file holds no state dict. `seen` has the values that it holds instead."""

    def __init__(self, message: str, seen: Iterable[object] = ()) -> None:
        super().__init__(message)
        self.seen = seen


def unwrap(root: object, is_tensor: Callable[[Any], bool], label: str, part: str = "") -> State:
    """Find the state dict in `root`, and strip wrappers' prefixes from its names. `part` picks a key or a prefix."""
    found = _state_dicts(root, is_tensor)
    for step in filter(None, part.split("#")):
        found = _named(found, step)
    # A loss's class weights are not a candidate for the model.
    found = {key: state for key, state in found.items() if not _TRAINING_ONLY.search(key)} or found
    found = _with_head_joined(found)
    key = _preferred(found)
    if len(found[key]) > MAX_TENSORS:
        raise ModelError(f"its state dict has over {MAX_TENSORS:,} tensors")
    if others := found.keys() - {key}:
        log.info(
            "%s has several state dicts. Using %s and not %s; add #KEY to a file's name to choose.",
            label,
            key or "the outer one",
            some_of({other or "the outer one" for other in others}),
        )
    return _without_prefixes(found[key], label)


def _state_dicts(root: object, is_tensor: Callable[[Any], bool]) -> dict[str, State]:
    """Each mapping with a weight or a bias in it, by its keys joined with dots. Optimisers' states have neither."""
    found, outer = {}, State()
    seen, queue = {id(root): root}, deque[tuple[tuple[str, ...], object]]([((), root)])
    while queue:
        path, container = queue.popleft()
        tensors = {}
        for key, value in _entries(container):
            if is_tensor(value):
                tensors[str(key)] = value
            elif id(value) not in seen and not isinstance(value, _SCALARS):
                seen[id(value)] = value
                if len(path) < MAX_DEPTH and isinstance(value, _CONTAINERS) and value:
                    queue.append(((*path, str(key)), value))
        if any(name.rpartition(".")[2] in ("weight", "bias") for name in tensors):
            found[".".join(path)] = tensors
        if len(found) > MAX_STATE_DICTS:
            raise ModelError(f"it has over {MAX_STATE_DICTS:,} state dicts")
        if not path and isinstance(container, Mapping):
            outer = tensors
    if not (found or outer) or (not found and len(seen) > 1):
        keys = {str(key) for key in root} if isinstance(root, Mapping) else set()
        holds = f"its keys are {some_of(keys, 6)}" if keys else "it has no tensors by name"
        raise NoStateDict(f"it holds no state dict: {holds}", seen.values())
    return found or {"": outer}


def _entries(container: object) -> Iterable[tuple[object, object]]:
    if isinstance(container, Mapping):
        return container.items()
    return enumerate(container) if isinstance(container, list | tuple) else ()


def _named(found: dict[str, State], part: str) -> dict[str, State]:
    prefix = f"{part.removesuffix('.')}."
    by_key = {key: state for key, state in found.items() if f"{key}.".startswith(prefix)}
    by_prefix = {key: inner for key, state in found.items() if (inner := _under(state, prefix))}
    if not (by_key or by_prefix):  # messages give a prefix as it is without its wrappers, and it may follow a key
        for key, state in found.items():
            if inner := _under(_without_prefixes(state, ""), prefix.removeprefix(f"{key}.")):
                by_prefix[key] = inner
    if not (by_key or by_prefix):
        choices = {key for key in found if key} | {_head(name) for name in next(iter(found.values()))}
        raise ModelError(f"it has no key or prefix {part!r}. It has {some_of(choices, 8)}")
    return by_key or by_prefix


def _with_head_joined(found: dict[str, State]) -> dict[str, State]:
    """A body and its head that were saved side by side become one state dict, with their keys as prefixes."""
    trained = sorted((key for key in found if not _AVERAGE.search(key)), key=lambda key: len(found[key]))
    if len(trained) != 2:
        return found
    head, body = trained
    is_whole = body.partition(".")[0] in _USUAL_KEYS and any(map(_HEAD.search, found[body]))
    if is_whole or _HEAD.search(body) or not _HEAD.search(head):
        return found
    parts = ((key, _without_prefixes(found[key], "")) for key in (body, head))
    joined = {f"{key}.{name}".lstrip("."): tensor for key, state in parts for name, tensor in state.items()}
    return {f"{body} with {head}": joined} | {key: state for key, state in found.items() if key not in trained}


def _preferred(found: Mapping[str, State]) -> str:
    """The key to use: trained weights before an EMA, whose BatchNorm statistics may be stale, then the usual keys."""

    def rank(key: str) -> tuple[bool, list[int]]:
        steps = [_USUAL_KEYS.index(step) if step in _USUAL_KEYS else len(_USUAL_KEYS) for step in key.split(".")]
        return bool(_AVERAGE.search(key)), steps

    best = min(map(rank, found))
    tied = [key for key in found if rank(key) == best]
    if len(tied) > 1:
        largest = max(tied, key=lambda key: len(found[key]))
        raise ModelError(
            f"it has several state dicts, under {some_of(tied, 6)}. "
            f"Choose one by adding #{largest} to a file's name, or pass that state dict itself"
        )
    return tied[0]


def _head(name: str) -> str:
    return name.partition(".")[0]


def _under(state: State, prefix: str) -> State:
    return {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}


def _without_prefixes(state: State, label: str) -> State:
    state = {name: tensor for name, tensor in state.items() if not _PROFILER_COUNTS.search(name)}
    for _ in range(MAX_DEPTH):
        heads = set(map(_head, state))
        beside = {head for head in heads if _AVERAGE.search(head) or _TRAINING_ONLY.search(head)}
        if len(kept := heads - beside) != 1 or not kept <= _WRAPPERS or kept & state.keys():
            break
        (wrapper,) = kept
        if beside and label:
            log.info("%s has %s beside %s, which alone is used.", label, some_of(beside), wrapper)
        state = _under(state, f"{wrapper}.")
    plain = {_INNER_WRAPPERS.sub("", name): tensor for name, tensor in state.items()}
    return plain if len(plain) == len(state) else state
