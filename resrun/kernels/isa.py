"""Instruction sets, each as the few numbers that the kernels are specialised on."""

import os
from dataclasses import dataclass, replace

from resrun.errors import UsageError

OVERRIDE, DOT_OVERRIDE = "RESRUN_ISA", "RESRUN_DOT"
LINE = 16  # floats in a cache line
WORD = 64  # values that one bit mask covers


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # floats in a vector
    tile_rows: int  # pixels in the register tile
    tile_vectors: int  # vectors of output channels in the register tile
    block_depth: int  # rows of a weight panel that stay in cache while the pixels pass
    most_nonzero: float  # skipping zeros pays where at most this share of the input is not zero
    dot: str = "portable"  # how bytes are multiplied: one of `dot_products`

    @property
    def panel(self) -> int:
        """Output channels in the register tile."""
        return self.lanes * self.tile_vectors

    @property
    def strip(self) -> int:
        """Output channels that are summed at once where zeros are skipped. Eight vectors hide an FMA's latency."""
        return self.lanes * 8


# Skipping needs a load for every FMA. Only AVX2's limit is measured; the others allow for fewer loads or cache.
# A tile takes rows * vectors registers, and leaves vectors + 1 for its operands: 15 of 16, or 29 of 32.
# On Arm, LLVM loads every row's factor early, so a sixth row would spill.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        InstructionSet("avx512", lanes=16, tile_rows=6, tile_vectors=4, block_depth=512, most_nonzero=0.45),
        InstructionSet("avx2", lanes=8, tile_rows=6, tile_vectors=2, block_depth=512, most_nonzero=0.7),
        InstructionSet("neon", lanes=4, tile_rows=5, tile_vectors=4, block_depth=512, most_nonzero=0.45),
        InstructionSet("generic", lanes=4, tile_rows=4, tile_vectors=2, block_depth=512, most_nonzero=0.6),
    )
}


# From the fastest: each way to multiply bytes, and the CPU feature that it needs.
_DOT_PRODUCTS: dict[str, dict[str, str]] = {
    "avx512": {"vnni": "+avx512vnni", "pairs": "+avx512bw"},
    "avx2": {"vnni": "+avxvnni", "pairs": "+avx2"},
    "neon": {"sdot": "+dotprod"},
    "generic": {},
}


def dot_products(name: str) -> list[str]:
    """The ways that this CPU has to multiply bytes in the vectors of that record, from the fastest."""
    features = host_features()
    return [*(dot for dot, feature in _DOT_PRODUCTS[name].items() if feature in features), "portable"]


def current_isa() -> InstructionSet:
    """The best record for this CPU. LLVM fits any vector to any CPU, so an override is only slower."""
    name = _chosen(OVERRIDE, list(INSTRUCTION_SETS), _host_record())
    dots = dot_products(name)
    return replace(INSTRUCTION_SETS[name], dot=_chosen(DOT_OVERRIDE, dots, dots[0]))


def _chosen(variable: str, choices: list[str], default: str) -> str:
    if (choice := os.environ.get(variable) or default) not in choices:
        raise UsageError(f"{variable} must be one of {', '.join(choices)}, not {choice!r}")
    return choice


def _host_record() -> str:
    import llvmlite.binding as llvm

    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        return "neon"
    features = host_features()
    return "avx512" if "+avx512f" in features else "avx2" if "+avx2" in features else "generic"


def host_features() -> list[str]:
    """LLVM's feature flags for this CPU, such as `+avx2`."""
    import llvmlite.binding as llvm

    try:
        return sorted(llvm.get_host_cpu_features().flatten().split(","))
    except RuntimeError:  # LLVM lists none on some systems, where the CPU's name implies them
        return []
