"""Instruction sets, each as the few numbers that the kernels are specialised on."""

import os
import sys
from dataclasses import dataclass, replace

from resrun.errors import UsageError
from resrun.system.cores import arm_features, host_cores, request_amx, supports_amx

OVERRIDE, DOT_OVERRIDE, BFLOAT16_DOT_OVERRIDE = "RESRUN_ISA", "RESRUN_DOT", "RESRUN_BFLOAT16"
COMPILED_ISA = "RESRUN_COMPILED_ISA"  # passes an `InstructionSet` to the compiler's process
CACHE_LINE = 16  # floats in a cache line
MASK_BITS = 64  # values that one bit mask covers; the sparse kernels call that many values a "word"
SEGMENT = 7  # pixels in the depthwise tile. It divides ImageNet's feature maps, and needs 15 registers
MATRIX = 16  # the rows of an AMX register, and the 32-bit words in each
SQUARE = 2 * MATRIX  # the side of the block of sums that four AMX registers hold


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # floats in a vector
    tile_rows: int  # pixels in the register tile
    tile_vectors: int  # vectors of output channels in the register tile
    block_depth: int  # the depth of a cache block: rows of a weight panel that all of a task's pixels reuse
    max_density: float  # the sparse kernel is faster if at most this fraction of the input is nonzero
    strip_vectors: int = 8  # vectors in a strip; 8 independent sums hide an FMA's latency on any CPU
    dot: str = "portable"  # the int8 instruction: one of `dot_products`
    bfloat16_dot: str = "portable"  # the bfloat16 instruction: one of `bfloat16_dot_products`
    # These two select a build of the kernels. They are set only for the compiler, by `sets.isa_for`.
    activation_dtype: str = "float32"  # or "bfloat16", or "uint8x2": two uint8 channels in 16 bits
    product_dtype: str = "float32"  # or "bfloat16", or "int16"

    @property
    def panel(self) -> int:
        """Output channels in the register tile."""
        return self.lanes * self.tile_vectors

    @property
    def strip(self) -> int:
        """Output channels that the sparse kernels sum at once."""
        return self.lanes * self.strip_vectors

    @property
    def plain(self) -> "InstructionSet":
        """The same instruction set with its default values, free of anything detected or tuned on this CPU."""
        return INSTRUCTION_SETS[self.name]

    @property
    def has_fast_int16(self) -> bool:
        """Whether int16 products are twice as fast as float32's, so that Winograd's algorithm pays in int8."""
        return self.dot in ("pairs", "vnni")

    @property
    def for_int8(self) -> "InstructionSet":
        """The settings of the int8 kernels that do not use AMX. Arm's i8mm needs an even number of tile rows."""
        dot = "vnni" if self.dot == "amx" else self.dot
        return replace(self.plain, dot=dot, tile_rows=4 if dot == "i8mm" else self.tile_rows)


# `engine.tuning` measures `max_density`. These defaults allow for the sparse kernel's one load per FMA.
# A tile takes rows * vectors registers, and leaves vectors + 1 for its operands: 15 of 16, or 29 of 32.
# On Arm, LLVM loads every row's input early, so a sixth row would spill registers.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512", lanes=16, tile_rows=6, tile_vectors=4, block_depth=512, max_density=0.6),
        InstructionSet("avx2", lanes=8, tile_rows=6, tile_vectors=2, block_depth=512, max_density=0.7),
        InstructionSet("neon", lanes=4, tile_rows=5, tile_vectors=4, block_depth=512, max_density=0.45),
        InstructionSet("generic", lanes=4, tile_rows=4, tile_vectors=2, block_depth=512, max_density=0.6),
    )
}


# Each instruction, from the fastest, with the CPU feature that it needs.
_DOT_PRODUCTS: dict[str, dict[str, str]] = {
    "avx512": {"amx": "+amx-int8", "vnni": "+avx512vnni", "pairs": "+avx512bw"},
    "avx2": {"vnni": "+avxvnni", "pairs": "+avx2"},
    "neon": {"i8mm": "+i8mm", "sdot": "+dotprod"},
}
_BFLOAT16_DOT_PRODUCTS = {"avx512": {"amx": "+amx-bf16", "vdpbf16ps": "+avx512bf16"}, "neon": {"bfdot": "+bf16"}}


def dot_products(name: str) -> list[str]:
    """The int8 instructions that this CPU has for the instruction set `name`, from the fastest."""
    return _offered(_DOT_PRODUCTS.get(name, {}))


def bfloat16_dot_products(name: str) -> list[str]:
    """The bfloat16 instructions, from the fastest. On Intel, vdpbf16ps is slower than the two FMAs it replaces."""
    instructions = _offered(_BFLOAT16_DOT_PRODUCTS.get(name, {}))
    return sorted(instructions, key=lambda x: x == "vdpbf16ps" and "+sse4a" not in host_features())  # SSE4a means AMD


def _offered(instructions: dict[str, str]) -> list[str]:
    features = host_features()
    offered = (instruction for instruction, feature in instructions.items() if feature in features)
    return [*(instruction for instruction in offered if instruction != "amx" or supports_amx()), "portable"]


def strip_widths(isa: InstructionSet) -> list[int]:
    """Candidate strip widths in vectors, likeliest first. A strip's weights for 64 inputs should fit in L1."""
    occupancy = 4 * MASK_BITS * isa.plain.strip / host_cores().first_cache
    return [8] if occupancy <= 0.5 else [8, 4] if occupancy <= 0.75 else [4, 8]


def current_isa() -> InstructionSet:
    """The best instruction set for this CPU. LLVM compiles any vector width for any CPU, so overrides are safe."""
    isa = INSTRUCTION_SETS[_chosen(OVERRIDE, list(INSTRUCTION_SETS), _host_isa_name())]
    dots, bfloat16_dots = dot_products(isa.name), bfloat16_dot_products(isa.name)
    dot = _chosen(DOT_OVERRIDE, dots, dots[0])
    bfloat16_dot = _chosen(BFLOAT16_DOT_OVERRIDE, bfloat16_dots, bfloat16_dots[0])
    return replace(isa, strip_vectors=strip_widths(isa)[0], dot=dot, bfloat16_dot=bfloat16_dot)


def permitted(isa: InstructionSet, *, int8: bool, bfloat16: bool) -> InstructionSet:
    """Request AMX permission if these precisions would use AMX. If denied, use the next fastest instruction."""
    if not ((int8 and isa.dot == "amx") or (bfloat16 and isa.bfloat16_dot == "amx")) or request_amx():
        return isa

    def instead(instruction: str, instructions: list[str]) -> str:
        return instructions[1] if instruction == "amx" else instruction

    dots, bfloat16_dots = dot_products(isa.name), bfloat16_dot_products(isa.name)
    return replace(isa, dot=instead(isa.dot, dots), bfloat16_dot=instead(isa.bfloat16_dot, bfloat16_dots))


def gains_from_bfloat16(isa: InstructionSet) -> bool:
    """Whether bfloat16 is faster than float32. Apple's cores have the instruction, but run it at half speed."""
    return isa.bfloat16_dot != "portable" and sys.platform != "darwin"


def _chosen(variable: str, choices: list[str], default: str) -> str:
    if (choice := os.environ.get(variable) or default) not in choices:
        raise UsageError(f"{variable} must be one of {', '.join(choices)}, not {choice!r}")
    return choice


def is_arm() -> bool:
    import llvmlite.binding as llvm

    return bool(llvm.get_process_triple().startswith(("aarch64", "arm64")))


def _host_isa_name() -> str:
    features = host_features()
    return "neon" if is_arm() else "avx512" if "+avx512f" in features else "avx2" if "+avx2" in features else "generic"


def host_features() -> list[str]:
    """LLVM's feature flags for this CPU, such as `+avx2`."""
    import llvmlite.binding as llvm

    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM lists none on some systems, where the CPU's name implies them
        features = {}
    features |= arm_features() if is_arm() else {}
    return sorted("-+"[present] + name for name, present in features.items())
