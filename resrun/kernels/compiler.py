"""Compiles one set of kernels to an object file on standard output: `python -m resrun.kernels.compiler SET`.

The object needs neither Numba nor Python, so the process that runs it never imports Numba.
"""

import sys
from importlib import import_module
from typing import Any

import llvmlite.binding as llvm

from resrun.kernels import runner
from resrun.kernels.intrinsics.entry import c_function, kernel_entry
from resrun.kernels.intrinsics.threads import X86
from resrun.kernels.library import RUNNER, symbol_name, target_machine
from resrun.kernels.sets import KERNEL_SETS

C_MATH = "erff", "exp", "expf", "log", "logf", "powf", "sqrt", "sqrtf", "tanhf"  # every process has these


def link_set(name: str) -> Any:
    """One LLVM module that exports the runner and the set's kernels."""
    entries = {RUNNER: c_function(runner.run)}
    for arguments, place in KERNEL_SETS[name].items():
        module, function = place.split(".")
        kernel = getattr(import_module(f"resrun.kernels.{module}"), function)
        entries[symbol_name(arguments)] = kernel_entry(kernel, arguments)
    linked, *others = (_exporting(entry, symbol) for symbol, entry in entries.items())
    for other in others:
        linked.link_in(other)
    return linked


def _exporting(entry: Any, symbol: str) -> Any:
    """The entry point's LLVM module, inlined and optimised so that it exports only `symbol`."""
    module = llvm.parse_assembly(entry.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == entry.native_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    builder = llvm.create_pass_builder(target_machine(), _pipeline())
    builder.getModulePassManager().run(module, builder)
    needed = [function.name for function in module.functions if function.is_declaration]
    if foreign := [name for name in needed if not name.startswith("llvm.") and name not in C_MATH]:
        raise RuntimeError(f"{symbol} can raise or allocate, for it calls {', '.join(foreign)}")
    return module


def _pipeline() -> Any:
    options = llvm.create_pipeline_tuning_options(speed_level=3)
    options.loop_vectorization = options.slp_vectorization = False  # the kernels vectorise themselves
    return options


def configure() -> None:
    llvm.initialize_native_asmparser()
    llvm.set_option("resrun", "-unroll-runtime=false")  # the kernels unroll what pays; the rest are short loops
    if X86:  # a short loop that straddles three lines of code runs 7% slower than one in two
        llvm.set_option("resrun", "-x86-experimental-pref-innermost-loop-alignment=6")


if __name__ == "__main__":
    configure()
    sys.stdout.buffer.write(target_machine().emit_object(link_set(sys.argv[1])))
