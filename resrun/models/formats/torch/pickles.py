"""Reading a pickle as plain data. Nothing that it names is imported or called.

`pickle.Unpickler` with a list of allowed names would still allocate whatever the file asks for, and hash whatever it
nests. So pickletools splits the stream into instructions, and the few that build containers are followed here.
"""

import pickletools
from dataclasses import dataclass
from typing import IO, Any

from resrun.errors import ModelError
from resrun.models.formats.open_file import Damaged

# A tensor takes about 30, and a logged loss 1. That leaves room for long histories, and ends in seconds.
MAX_INSTRUCTIONS = 1_000_000
MAX_BYTES = 256 << 20  # tensors are stored outside the pickle, but NumPy arrays are inside it
_MAX_TEXT = 512  # longer text names nothing. It is the data of an array, and is dropped

_NUMBERS = {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
_TEXTS = {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_UNUSED = {"NONE", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8", "EXT1", "EXT2", "EXT4"}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "EMPTY_TUPLE": 0, "APPEND": 1, "SETITEM": 2}


class TooLarge(ModelError):
    """A file passes a limit. The reader that knows the file adds a remedy."""


@dataclass(frozen=True, slots=True)
class Global:
    """The name of a class or function."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Reference:
    """What pickle calls a persistent id: something that is stored outside the pickle."""

    key: Any


class Call(dict[str, Any]):
    """A stand-in for an object that unpickling would construct. It holds the items set on it, as a dict does."""

    __slots__ = "arguments", "function", "state"

    def __init__(self, function: object, arguments: object) -> None:
        self.function = function.name if isinstance(function, Global) else ""
        self.arguments: tuple[Any, ...] = arguments if isinstance(arguments, tuple) else ()
        self.state: Any = None


class PickleReader:
    """Reads the pickles of one file, which share its limit. Every key becomes text, and a set becomes a list.

    What it returns may be cyclic or very deep, so never print, hash or compare a container.
    """

    def __init__(self) -> None:
        self.references: list[Reference] = []
        self._instructions = 0

    def load(self, stream: IO[bytes]) -> Any:
        """The next pickle in `stream`, whose reads must be limited."""
        self._stack: list[Any] = []
        self._below_marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        try:
            for opcode, argument, _ in pickletools.genops(stream):
                self._spend(1)
                self._follow(opcode.name, argument)
            return self._stack.pop()
        except (ValueError, LookupError, OverflowError):
            raise Damaged("its pickle is cut short or broken") from None

    def _spend(self, instructions: int) -> None:
        self._instructions += instructions
        if self._instructions > MAX_INSTRUCTIONS:
            raise TooLarge(f"its pickle has over {MAX_INSTRUCTIONS:,} instructions")

    def _follow(self, code: str, argument: Any) -> None:
        match code:
            case "BINPUT" | "LONG_BINPUT" | "PUT" | "MEMOIZE":
                slot = len(self._memo) if argument is None else argument
                if not 0 <= slot <= MAX_INSTRUCTIONS:  # scattered slots could be chosen to collide
                    raise ValueError
                self._memo[slot] = self._stack[-1]
            case "MARK":
                self._below_marks.append(self._stack)
                self._stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._operands(code)
                if isinstance(self._stack[-1], list):
                    self._stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._operands(code)
                _set_items(self._stack[-1], items)
            case "BUILD":
                state = self._stack.pop()
                if isinstance(self._stack[-1], Call):
                    self._stack[-1].state = state
            case "POP" if self._stack:
                self._stack.pop()
            case "POP" | "POP_MARK":
                self._operands(code)
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._value(code, argument)  # first, since it may swap the stack
                self._stack.append(value)

    def _value(self, code: str, argument: Any) -> Any:
        if code in _NUMBERS:
            return argument if abs(argument) < 1 << 63 else None
        if code in _TEXTS:
            return argument if len(argument) <= _MAX_TEXT else None
        if code in _UNUSED:
            return None
        match code:
            case "BINGET" | "LONG_BINGET" | "GET":
                return self._memo[argument]
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "EMPTY_TUPLE":
                return tuple(self._operands(code))
            case "NEWTRUE" | "NEWFALSE":
                return code == "NEWTRUE"
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._operands(code)
            case "EMPTY_DICT":
                return {}
            case "DICT":
                return _set_items({}, self._operands(code))
            case "DUP":
                return self._stack[-1]
            case "GLOBAL":
                return _global(argument)
            case "STACK_GLOBAL":
                name, module = self._stack.pop(), self._stack.pop()
                return _global(f"{module} {name}") if isinstance(module, str) and isinstance(name, str) else None
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                if code == "NEWOBJ_EX":
                    self._stack.pop()  # keyword arguments
                arguments = self._stack.pop()
                return self._call(self._stack.pop(), arguments)
            case "INST" | "OBJ":
                self._operands(code)
                return Call(None, None)
            case "BINPERSID" | "PERSID":
                self.references.append(Reference(self._stack.pop() if argument is None else argument))
                return self.references[-1]
        raise ValueError  # out-of-band buffers, which no file holds

    def _operands(self, code: str) -> list[Any]:
        """Take the instruction's own number of values off the stack, or else all since the last mark."""
        if code in _OPERANDS:
            return [self._stack.pop() for _ in range(_OPERANDS[code])][::-1]
        values, self._stack = self._stack, self._below_marks.pop()
        return values

    def _call(self, function: object, arguments: object) -> Call:
        call = Call(function, arguments)
        match call.function, call.arguments:
            case "collections.OrderedDict", (list(pairs),):  # Python 2 passed the items as an argument
                self._spend(len(pairs))
                for pair in pairs:
                    if isinstance(pair, list | tuple):
                        _set_items(call, list(pair[:2]))
        return call


def _global(module_and_name: str) -> Global:
    return Global(module_and_name[:_MAX_TEXT].replace(" ", "."))


def _set_items(target: Any, keys_and_values: list[Any]) -> Any:
    if isinstance(target, dict):
        pairs = zip(keys_and_values[::2], keys_and_values[1::2], strict=True)
        target.update((str(key), value) for key, value in pairs if isinstance(key, str | int))
    return target
