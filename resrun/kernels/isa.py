"""Instruction sets, each as the few numbers that the kernels are specialised on."""

import os
import sys
from dataclasses import dataclass, replace

from resrun.errors import UsageError
from resrun.system.cores import arm_features, host_cores, request_amx, supports_amx

OVERRIDE, DOT_OVERRIDE, HALF_DOT_OVERRIDE = "RESRUN_ISA", "RESRUN_DOT", "RESRUN_BFLOAT16"
COMPILED_RECORD = "RESRUN_COMPILED_RECORD"  # how the compiler's process is told
LINE = 16  # floats in a cache line
WORD = 64  # values that one bit mask covers
MATRIX = 16  # the rows of an AMX register, and the 32-bit words in each
SQUARE = 2 * MATRIX  # the side of the sums that four of them hold


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # floats in a vector
    tile_rows: int  # pixels in the register tile
    tile_vectors: int  # vectors of output channels in the register tile
    block_depth: int  # rows of a weight panel that stay in cache while the pixels pass
    most_nonzero: float  # skipping zeros pays where at most this share of the input is not zero
    strip_vectors: int = 8  # that many hide an FMA's latency on any CPU
    dot: str = "portable"  # how bytes are multiplied: one of `dot_products`
    half_dot: str = "portable"  # how bfloat16 is: one of `half_dot_products`
    halves: bool = False  # whether the kernels that are being compiled hold activations in bfloat16
    pairs: bool = False  # and whether they multiply in it
    integers: bool = False  # or whether each of those 16 bits is two codes, which they widen and multiply exactly

    @property
    def panel(self) -> int:
        """Output channels in the register tile."""
        return self.lanes * self.tile_vectors

    @property
    def strip(self) -> int:
        """Output channels that are summed at once where zeros are skipped."""
        return self.lanes * self.strip_vectors

    @property
    def plain(self) -> "InstructionSet":
        """Without what was found or measured on this CPU."""
        return INSTRUCTION_SETS[self.name]

    @property
    def multiplies_shorts(self) -> bool:
        """Whether 16-bit integers go twice as fast as floats, so that Winograd's method pays on codes."""
        return self.dot in ("pairs", "vnni")

    @property
    def for_int8(self) -> "InstructionSet":
        """For the kernels in vectors. Arm's matrix instruction takes rows in pairs."""
        dot = "vnni" if self.dot == "amx" else self.dot
        return replace(self.plain, dot=dot, tile_rows=4 if dot == "i8mm" else self.tile_rows)


# Skipping needs a load for every FMA. `engine.tuning` measures its limit; these allow for a CPU's loads and cache.
# A tile takes rows * vectors registers, and leaves vectors + 1 for its operands: 15 of 16, or 29 of 32.
# On Arm, LLVM loads every row's factor early, so a sixth row would spill.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512", lanes=16, tile_rows=6, tile_vectors=4, block_depth=512, most_nonzero=0.6),
        InstructionSet("avx2", lanes=8, tile_rows=6, tile_vectors=2, block_depth=512, most_nonzero=0.7),
        InstructionSet("neon", lanes=4, tile_rows=5, tile_vectors=4, block_depth=512, most_nonzero=0.45),
        InstructionSet("generic", lanes=4, tile_rows=4, tile_vectors=2, block_depth=512, most_nonzero=0.6),
    )
}


# From the fastest: each way to multiply, and the CPU feature that it needs.
_DOT_PRODUCTS: dict[str, dict[str, str]] = {
    "avx512": {"amx": "+amx-int8", "vnni": "+avx512vnni", "pairs": "+avx512bw"},
    "avx2": {"vnni": "+avxvnni", "pairs": "+avx2"},
    "neon": {"i8mm": "+i8mm", "sdot": "+dotprod"},
}
_HALF_DOT_PRODUCTS = {"avx512": {"amx": "+amx-bf16", "vdpbf16ps": "+avx512bf16"}, "neon": {"bfdot": "+bf16"}}


def dot_products(name: str) -> list[str]:
    """The ways that this CPU has to multiply bytes in the vectors of that record, from the fastest."""
    return _offered(_DOT_PRODUCTS.get(name, {}))


def half_dot_products(name: str) -> list[str]:
    """The same for bfloat16. Intel's vdpbf16ps is slower than the two FMAs that it stands for."""
    ways = _offered(_HALF_DOT_PRODUCTS.get(name, {}))
    return sorted(ways, key=lambda way: way == "vdpbf16ps" and "+sse4a" not in host_features())  # only AMD has SSE4a


def _offered(ways: dict[str, str]) -> list[str]:
    features = host_features()
    offered = (way for way, feature in ways.items() if feature in features)
    return [*(way for way in offered if way != "amx" or supports_amx()), "portable"]


def strip_widths(isa: InstructionSet) -> list[int]:
    """In vectors, from the likeliest to be fastest. A strip's weights for one mask should stay in the first cache."""
    share = 4 * WORD * isa.plain.strip / host_cores().first_cache
    return [8] if share <= 0.5 else [8, 4] if share <= 0.75 else [4, 8]


def current_isa() -> InstructionSet:
    """The best record for this CPU. LLVM fits any vector to any CPU, so an override is only slower."""
    isa = INSTRUCTION_SETS[_chosen(OVERRIDE, list(INSTRUCTION_SETS), _host_record())]
    dots, half_dots = dot_products(isa.name), half_dot_products(isa.name)
    dot, half_dot = _chosen(DOT_OVERRIDE, dots, dots[0]), _chosen(HALF_DOT_OVERRIDE, half_dots, half_dots[0])
    return replace(isa, strip_vectors=strip_widths(isa)[0], dot=dot, half_dot=half_dot)


def permitted(isa: InstructionSet, *, int8: bool, bfloat16: bool) -> InstructionSet:
    """Request AMX if this arithmetic would use it. If that is denied, the next fastest way takes its place."""
    if not ((int8 and isa.dot == "amx") or (bfloat16 and isa.half_dot == "amx")) or request_amx():
        return isa

    def instead(way: str, ways: list[str]) -> str:
        return ways[1] if way == "amx" else way

    dots, half_dots = dot_products(isa.name), half_dot_products(isa.name)
    return replace(isa, dot=instead(isa.dot, dots), half_dot=instead(isa.half_dot, half_dots))


def gains_from_bfloat16(isa: InstructionSet) -> bool:
    """Apple's cores have the instruction, but at half the rate of their FMAs or less."""
    return isa.half_dot != "portable" and sys.platform != "darwin"


def _chosen(variable: str, choices: list[str], default: str) -> str:
    if (choice := os.environ.get(variable) or default) not in choices:
        raise UsageError(f"{variable} must be one of {', '.join(choices)}, not {choice!r}")
    return choice


def is_arm() -> bool:
    import llvmlite.binding as llvm

    return bool(llvm.get_process_triple().startswith(("aarch64", "arm64")))


def _host_record() -> str:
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
