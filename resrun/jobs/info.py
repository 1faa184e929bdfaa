"""`resrun info`."""

import platform

import llvmlite.binding as llvm
from huggingface_hub import constants

from resrun.engine.tuning import tuned
from resrun.kernels.isa import current_isa, gains_from_bfloat16
from resrun.kernels.library import cache_folder, is_compiled
from resrun.kernels.sets import KERNEL_SETS
from resrun.models.families.table import DEFAULT_MODEL, FAMILIES, MODELS
from resrun.models.formats import hub
from resrun.models.sources import WEIGHTS_FILE
from resrun.system import machine
from resrun.system.cores import host_cores
from resrun.system.text import counted
from resrun.version import __version__

Rows = list[tuple[str, ...]]


def info() -> tuple[Rows, Rows, Rows]:
    """Facts about this machine, the families, and the models that have names."""
    (isa, source), cores = tuned(current_isa()), host_cores()
    compiled = ", ".join(name for name in KERNEL_SETS if is_compiled(name, isa)) or "nothing yet"
    facts: Rows = [
        ("resrun", f"{__version__}, on Python {platform.python_version()}"),
        ("CPU", f"{llvm.get_host_cpu_name()} ({platform.machine()})"),
        ("vectors", f"{isa.name}: {32 * isa.lanes} bits, in a {isa.tile_rows}x{isa.panel} register tile"),
        ("int8", f"{isa.name}, {isa.dot}"),
        ("bfloat16", f"{isa.bfloat16_dot}, {'faster' if gains_from_bfloat16(isa) else 'no faster'} than float32"),
        ("skipping", f"{isa.strip} outputs at once, from {1 - isa.max_density:.0%} zeros up ({source})"),
        ("caches", f"{cores.first_cache >> 10} KiB and {cores.second_cache >> 10} KiB for each thread"),
        ("cores", f"{counted(cores.siblings, 'thread')} each, {'some slow' if cores.slowest < 1 else 'all alike'}"),
        ("threads", str(machine.usable_threads())),
        ("memory", f"{machine.format_bytes(machine.usable_memory())} usable"),
        ("kernel cache", f"{cache_folder()} (compiled: {compiled})"),
        ("weights cache", str(constants.HF_HUB_CACHE)),
    ]
    models: Rows = [("model", "weights", "licence", "")]
    for name, entry in MODELS.items():
        downloaded = hub.cached(entry.hub_id, WEIGHTS_FILE)
        notes = {"default": name == DEFAULT_MODEL, "downloaded": downloaded, "non-commercial": entry.non_commercial}
        models.append((name, entry.hub_id, entry.licence, ", ".join(note for note, holds in notes.items() if holds)))
    families: Rows = [("family", "members", "checked with seeded weights, and the real ones of")]
    families += [(family.name, family.members, ", ".join(family.real_weights) or "none") for family in FAMILIES]
    return facts, families, models
