"""Kernels for x86 CPUs that may not be this one: python -m tests.kernels.foreign SET [CPU]

With a CPU, it prints their assembly. Without, it writes an object for this CPU, in which Intel's definitions of
vpdpbusd, vpdpwssd and AMX stand in for the instructions.
"""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from llvmlite import ir

from resrun.kernels import library
from resrun.kernels.sets import isa_for
from tests.kernels import amx as defined_amx


def compiled(kernel_set, isa, *cpu):
    command = sys.executable, "-m", __name__, kernel_set, *cpu
    environment = library.compiler_environment(kernel_set, isa)
    environment |= {"NUMBA_CPU_NAME": cpu[0], "NUMBA_CPU_FEATURES": ""} if cpu else {}
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)


def emulate(kernel_sets, isa):
    """From now on, these sets run on this CPU for that record."""
    for name in kernel_sets:
        if (key := (name, isa_for(name, isa))) not in library._LOADED:
            library._LOADED[key] = library.Library(compiled(name, isa), name)


def _defined_dot(b, text, constraints, result, *operands):
    if not text:  # it only pins a value to a register
        return operands[0]
    bits, first_down = (8, b.lshr) if "vpdpbusd" in text else (16, b.ashr)
    assert bits == 8 or "vpdpwssd" in text
    kind = ir.VectorType(ir.IntType(32), result.count)
    sums, first, second = (b.bitcast(each, kind) for each in operands)
    for start in range(0, 32, bits):
        up, down = (kind([shift] * kind.count) for shift in (32 - bits - start, 32 - bits))
        sums = b.add(sums, b.mul(first_down(b.shl(first, up), down), b.ashr(b.shl(second, up), down)))
    return b.bitcast(sums, result)


def main(kernel_set, cpu=None):
    import llvmlite.binding as llvm

    from resrun.kernels import compiler
    from resrun.kernels.intrinsics import amx, bfloat16, int8_tile, row_ops

    compiler.configure()
    if cpu:
        llvm.get_host_cpu_name, library.host_features = lambda: cpu, list
        print(library.target_machine().emit_assembly(compiler.link_set(kernel_set)))
    else:
        int8_tile.emit_assembly = bfloat16.emit_assembly = _defined_dot
        amx.emit_assembly, compiler.C_MATH = defined_amx.emit_call, (*compiler.C_MATH, defined_amx.SYMBOL)
        row_ops.ISA = replace(row_ops.ISA, dot="portable")
        bfloat16.ISA = replace(bfloat16.ISA, bfloat16_dot="portable")
        sys.stdout.buffer.write(library.target_machine().emit_object(compiler.link_set(kernel_set)))


if __name__ == "__main__":
    main(*sys.argv[1:])
