"""Kernels for x86 CPUs that may not be this one: python -m tests.kernels.foreign SET [CPU]

With a CPU, it prints their assembly. Without, it writes an object for this CPU, in which Intel's definition of
vpdpbusd stands in for the instruction.
"""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from resrun.kernels import library


def compiled(kernel_set, isa, *cpu):
    command = sys.executable, "-m", __name__, kernel_set, *cpu
    environment = library.compiler_environment(kernel_set, isa)
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment)


def _defined_vpdpbusd(b, text, constraints, result, sums, unsigned, signed):
    assert "vpdpbusd" in text
    unsigned, signed = b.bitcast(unsigned, result), b.bitcast(signed, result)
    for byte in range(4):
        up, down = (result([bits] * result.count) for bits in (24 - 8 * byte, 24))
        sums = b.add(sums, b.mul(b.lshr(b.shl(unsigned, up), down), b.ashr(b.shl(signed, up), down)))
    return sums


def main(kernel_set, cpu=None):
    os.environ.update({"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""} if cpu else {})
    import llvmlite.binding as llvm

    from resrun.kernels import compiler
    from resrun.kernels.intrinsics import codes, integer_tile

    compiler.configure()
    if cpu:
        llvm.get_host_cpu_name, library.host_features = lambda: cpu, list
        print(library.target_machine().emit_assembly(compiler.link_set(kernel_set)))
    else:
        integer_tile.emit_assembly, codes.ISA = _defined_vpdpbusd, replace(codes.ISA, dot="portable")
        sys.stdout.buffer.write(library.target_machine().emit_object(compiler.link_set(kernel_set)))


if __name__ == "__main__":
    main(*sys.argv[1:])
