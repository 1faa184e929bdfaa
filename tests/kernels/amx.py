"""AMX's instructions as Intel defines them, for a CPU that has none. Kernels call `execute` in the place of each."""

import ctypes
import re
import threading
from functools import cache

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numba.core import cgutils

SYMBOL = "execute_amx"
_thread = threading.local()


def emit_call(b, text, constraints, result, *operands):
    word = ir.IntType(64)
    name = cgutils.global_constant(b.module, text, cgutils.make_bytearray(text.encode() + b"\0"))
    words = [each if each.type == word else b.ptrtoint(each, word) for each in (name, *operands, word(0), word(0))]
    b.call(cgutils.get_or_insert_function(b.module, ir.FunctionType(result, [word] * 3), SYMBOL), words[:3])


@cache
def _parsed(text):
    return text.split()[0], [int(number) for number in re.findall(r"%tmm(\d)", text)]


def _memory(address, pitch, rows, width):
    span = (ctypes.c_uint8 * ((rows - 1) * pitch + width)).from_address(address)
    return np.ndarray((rows, width), np.uint8, span, strides=(pitch, 1))


def _add_products(name, sums, rows, columns):
    if name == "tdpbusd":
        total, rows, columns = sums.view(np.int32), rows.astype(np.int32), columns.view(np.int8)
    else:
        assert name == "tdpbf16ps"
        total = sums.view(np.float32)
        rows, columns = ((each.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for each in (rows, columns))
    terms = columns.reshape(len(columns), total.shape[1], -1).swapaxes(1, 2).reshape(-1, total.shape[1])
    with np.errstate(all="ignore"):
        total += np.einsum("rk,kc->rc", rows, terms)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
def execute(text, address, index):
    name, numbers = _parsed(text.decode())
    if name == "ldtilecfg":
        settings = _memory(address, 0, 1, 64)[0]
        widths, heights = settings[16:32].view(np.uint16), settings[48:56]
        assert (settings[0], np.delete(settings, np.r_[0, 16:32, 48:56]).any()) == (1, False)
        assert widths.max() <= 64
        assert heights.max() <= 16
        _thread.tiles = [np.zeros(shape, np.uint8) for shape in zip(heights, widths, strict=True)]
    elif name == "tilerelease":
        del _thread.tiles
    elif name == "tilezero":
        _thread.tiles[numbers[0]][:] = 0
    elif name.startswith("tdp"):
        _add_products(name, *(_thread.tiles[number] for number in reversed(numbers)))
    else:
        tile = _thread.tiles[numbers[0]]
        memory = _memory(address, 4 * index, *tile.shape)
        np.copyto(*{"tileloadd": (tile, memory), "tileloaddt1": (tile, memory), "tilestored": (memory, tile)}[name])


llvm.add_symbol(SYMBOL, ctypes.cast(execute, ctypes.c_void_p).value)
