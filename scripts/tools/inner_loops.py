"""Read the kernels' inner loops for CPUs that are not here: inner_loops.py [--cpu NAME] [--set NAME] [--listings DIR]

It compiles each set of kernels for each CPU, and finds the loops that multiply. For each, it counts the spills, and
llvm-mca simulates it. The peak is the same multiplications alone, with nothing to wait for. Every load is taken to hit
the first cache, so this finds bad code, and says nothing of a network's speed.

It needs llc and llvm-mca on the PATH, of llvmlite's LLVM version or later, as in conda-forge's llvm-tools.
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from resrun.kernels.isa import INSTRUCTION_SETS, InstructionSet
from resrun.kernels.library import compiler_environment
from resrun.kernels.sets import KERNEL_SETS, isa_for

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"


def record(name: str, dot: str, bfloat16_dot: str = "portable", strip_vectors: int = 8) -> InstructionSet:
    return replace(INSTRUCTION_SETS[name], dot=dot, bfloat16_dot=bfloat16_dot, strip_vectors=strip_vectors)


CPUS = {
    "znver4": (X86, record("avx512", "vnni", "vdpbf16ps", strip_vectors=4)),
    "sapphirerapids": (X86, record("avx512", "vnni")),
    "alderlake": (X86, record("avx2", "vnni")),
    "neoverse-n1": (ARM, record("neon", "sdot")),
    "neoverse-v1": (ARM, record("neon", "i8mm", "bfdot")),
    "apple-m1": (ARM, record("neon", "sdot")),
}
VECTOR_SETS = [name for name in KERNEL_SETS if "amx" not in name]
MULTIPLIES = re.compile(r"(\{vex\}\s+)?(vfmadd\w+ps|vpdp\w+|vdpbf16ps|vpmadd\w+|fmla|u?sdot|sudot|usmmla|bfdot)\b")
SPILLS = re.compile(r"\b\d+-byte (Folded )?(Spill|Reload)")
LEAST_MULTIPLIES = 4
ITERATIONS = 30
FLOOR = 0.85


class Loop(NamedTuple):
    kernel: str
    lines: list[str]

    @property
    def multiplies(self) -> list[str]:
        return [line for line in self.lines if MULTIPLIES.match(line)]


def cross_compile(cpu: str, kernel_set: str) -> str:
    """The optimised IR. It leaves this process unable to run any compiled code."""
    import llvmlite.binding as llvm

    from resrun.kernels import isa, library

    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.get_process_triple, llvm.get_host_cpu_name = lambda: CPUS[cpu][0], lambda: cpu
    library.host_features = list  # the CPU's name implies them
    isa.host_features = lambda: ["+avx2", "+avx512f"]
    os.environ.update(NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES="")
    from numba.core import codegen

    from resrun.kernels import compiler

    codegen.JITCodeLibrary._finalize_specific = lambda _: None
    codegen.JITCodeLibrary.get_pointer_to_function = lambda own, _: own._ensure_finalized() or id(own)
    codegen.JITCPUCodegen.set_env = lambda *_: None
    compiler.configure()
    return str(compiler.link_set(kernel_set))


def assembly(cpu: str, kernel_set: str) -> str:
    command = sys.executable, __file__, "--ir", "--cpu", cpu, "--set", kernel_set
    environment = compiler_environment(kernel_set, CPUS[cpu][1])
    child = subprocess.run(command, env=environment, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{kernel_set} did not compile for {cpu}:\n{child.stderr[-1000:]}")
    # llvmlite can read inline assembly only for the CPU that it runs on.
    command = "llc", "-O3", f"-mcpu={cpu}"
    return subprocess.run(command, input=child.stdout, stdout=subprocess.PIPE, text=True, check=True).stdout


def product_loops(text: str) -> Iterator[Loop]:
    """The blocks that branch back to their own start, and that mostly multiply."""
    kernel, label, lines = "", "", []
    for line in map(str.strip, text.splitlines()):
        if named := re.match(r"([\w.$]+):", line):
            label, lines = named[1], []
            kernel = label[7:].removesuffix("Args") if label.startswith("resrun_") else kernel
        elif line and not line.startswith((".", "#", "//")):
            lines.append(line)
            if re.match(r"(j\w+|b|b\.\w+|cbn?z|tbn?z)\s", line):
                loop = Loop(kernel, lines)
                if re.search(rf"{re.escape(label)}\b", line) and is_product(loop):
                    yield loop
                label, lines = "none", []


def is_product(loop: Loop) -> bool:
    """A product's sums stay in registers, whereas a transform stores its results."""
    stores = [line for line in loop.lines if re.match(r"st[rpu1]|vmov\w+\s+%[xyz]mm\d+, [^%]", line)]
    converts = any(re.match("v?cvt|[sf]cvt", line) for line in loop.lines)
    return len(loop.multiplies) >= LEAST_MULTIPLIES and all(map(SPILLS.search, stores)) and not converts


def kind_of(loop: Loop, isa: InstructionSet) -> str:
    """Only a `main` loop can reach the peak. The `rest` takes what is left of a depth, or a group too narrow for that.

    Skipping has a load for each multiplication and a bit scan for each row, and portable bfloat16 unpacks its operands.
    """
    if isa.product_dtype == "bfloat16" and isa.bfloat16_dot == "portable":
        return "portable"
    if loop.kernel.startswith("Sparse"):
        return "skipping"
    return "main" if len(loop.multiplies) > isa.tile_rows * isa.tile_vectors else "rest"


def simulate(cpu: str, lines: list[str]) -> dict[str, float]:
    command = "llvm-mca", f"-mtriple={CPUS[cpu][0]}", f"-mcpu={cpu}", f"-iterations={ITERATIONS}", "-json"
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return json.loads(report)["CodeRegions"][0]["SummaryView"]


def cycles_and_peak(cpu: str, loop: Loop) -> tuple[float, float]:
    """For one turn. The second run takes away the filling and draining of the pipeline."""
    once, twice = (simulate(cpu, loop.lines * turns)["TotalCycles"] for turns in (1, 2))
    in_registers = [re.sub(r"\S*\(.*\)(\{\w+\})?, (%\w+)", r"\2, \2", line) for line in loop.multiplies]
    return (twice - once) / ITERATIONS, simulate(cpu, in_registers)["BlockRThroughput"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cpu", choices=CPUS, action="append", help="default: all")
    parser.add_argument("--set", choices=VECTOR_SETS, action="append", help="default: all")
    parser.add_argument("--listings", type=Path, help="keep the assembly in this folder")
    parser.add_argument("--ir", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    jobs = [(cpu, name) for cpu in options.cpu or CPUS for name in options.set or VECTOR_SETS]
    jobs = [(cpu, name) for cpu, name in jobs if name != "int8-winograd" or CPUS[cpu][1].has_fast_int16]
    if options.ir:
        print(cross_compile(*jobs[0]))
        return
    row = "{:16}{:19}{:20}{:13}{:10}{:>11}{:>14}{:>8}{:>8}{:>9}{}".format
    print(row("CPU", "set", "kernel", "by", "loop", "multiplies", "instructions", "spills", "cycles", "of peak", ""))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for (cpu, name), text in zip(jobs, pool.map(lambda job: assembly(*job), jobs), strict=True):
            if options.listings:
                (options.listings / f"{cpu}-{name}.s").write_text(text)
            for loop in product_loops(text):
                cycles, peak = cycles_and_peak(cpu, loop)
                counts = len(loop.multiplies), len(loop.lines), sum(map(bool, map(SPILLS.search, loop.lines)))
                result = f"{cycles:.1f}", f"{peak / cycles:.0%}", " low" * (peak < FLOOR * cycles)
                way = MULTIPLIES.match(loop.multiplies[0])[2], kind_of(loop, isa_for(name, CPUS[cpu][1]))
                print(row(cpu, name, loop.kernel, *way, *counts, *result), flush=True)


if __name__ == "__main__":
    main()
