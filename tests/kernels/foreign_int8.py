"""The int8 kernels for x86 CPUs that may not be this one: python -m tests.kernels.foreign_int8 RECORD DOT [CPU]

With a CPU, it prints their assembly. Without, it writes an object for this CPU, in which Intel's definition of
vpdpbusd stands in for the instruction.
"""

import os
import subprocess
import sys
from pathlib import Path


def compiled(*arguments):
    command = [sys.executable, "-m", __name__, *arguments]
    return subprocess.run(command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, check=True).stdout


def _defined_vpdpbusd(b, name, result, sums, unsigned, signed):
    assert "vpdpbusd" in name
    for byte in range(4):
        up, down = (result([bits] * result.count) for bits in (24 - 8 * byte, 24))
        sums = b.add(sums, b.mul(b.lshr(b.shl(unsigned, up), down), b.ashr(b.shl(signed, up), down)))
    return sums


def main(record, dot, cpu=None):
    os.environ.update(RESRUN_ISA=record, RESRUN_DOT=dot, NUMBA_LOOP_VECTORIZE="0", NUMBA_SLP_VECTORIZE="0")
    os.environ.update({"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": ""} if cpu else {})
    import llvmlite.binding as llvm

    from resrun.kernels import isa

    isa.dot_products = lambda name: [dot]
    from resrun.kernels import compiler, library
    from resrun.kernels.intrinsics import integer_tile

    compiler.configure()
    if cpu:
        llvm.get_host_cpu_name, library.host_features = lambda: cpu, list
        print(library.target_machine().emit_assembly(compiler.link_set("int8")))
    else:
        integer_tile.call = _defined_vpdpbusd
        sys.stdout.buffer.write(library.target_machine().emit_object(compiler.link_set("int8")))


if __name__ == "__main__":
    main(*sys.argv[1:])
