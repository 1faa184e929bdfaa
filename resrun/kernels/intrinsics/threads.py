"""What the step runner needs from the machine: atomics, indirect calls and the floating-point mode."""

from typing import cast

import llvmlite.binding as llvm
from llvmlite import ir
from numba.core import cgutils

from resrun.kernels.intrinsics.primitive import F32, I32, I64, Builder, call, primitive
from resrun.kernels.isa import is_arm
from resrun.kernels.pointer import Floats, Ints

X86 = llvm.get_process_triple().startswith("x86")
FLUSH_DENORMALS = 0x9FC0  # MXCSR: flush-to-zero, denormals-are-zero, round to nearest, no traps


@primitive
def fetch_and_add(b: Builder, counter: Ints, amount: int) -> int:
    return cast(int, b.atomic_rmw("add", counter, amount, "acq_rel"))


@primitive
def read_counter(b: Builder, counter: Ints) -> int:
    return cast(int, b.load_atomic(counter, "acquire", 8))


@primitive
def pause(b: Builder) -> None:
    if X86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif is_arm():  # most cores ignore `yield`, and this stalls for about as long as x86's pause
        call(b, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@primitive
def call_procedure(b: Builder, address: int, argument: int) -> None:
    b.call(b.inttoptr(address, ir.FunctionType(ir.VoidType(), [I32]).as_pointer()), [b.trunc(argument, I32)])


@primitive
def call_kernel(b: Builder, address: int, arguments: int, task: int, scratch: Floats) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer(), I64, F32.as_pointer()])
    b.call(b.inttoptr(address, signature.as_pointer()), [b.inttoptr(arguments, I64.as_pointer()), task, scratch])


@primitive
def swap_float_mode(b: Builder, mode: int) -> int:
    """Set this thread's mode and return the old one. Only x86 is slow on denormals, so others keep theirs."""
    if not X86:
        return mode
    slot = cgutils.alloca_once(b, I32)
    call(b, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
    old = b.zext(b.load(slot), I64)
    b.store(b.trunc(mode, I32), slot)
    call(b, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    return cast(int, old)
