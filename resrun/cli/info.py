"""`resrun info`."""

import platform
from typing import Annotated

from resrun import __version__
from resrun.cli import options
from resrun.models.table import DEFAULT_MODEL, MODELS
from resrun.system import machine
from resrun.system.text import table


def info(version: Annotated[bool, options.Version] = False) -> None:
    """Show the machine, the caches and the known models."""
    import llvmlite.binding as llvm
    from huggingface_hub import constants, try_to_load_from_cache

    from resrun.kernels.isa import current_isa
    from resrun.kernels.library import cache_folder, is_compiled
    from resrun.kernels.sets import KERNEL_SETS
    from resrun.models.sources import WEIGHTS_FILE

    isa = current_isa()
    compiled = ", ".join(name for name in KERNEL_SETS if is_compiled(name, isa)) or "nothing yet"
    facts: list[tuple[str, ...]] = [
        ("resrun", f"{__version__}, on Python {platform.python_version()}"),
        ("CPU", f"{llvm.get_host_cpu_name()} ({platform.machine()})"),
        ("vectors", f"{isa.name}: {32 * isa.lanes} bits, in a {isa.tile_rows}x{isa.panel} register tile"),
        ("int8", f"{isa.name}, {isa.dot}"),
        ("threads", str(machine.usable_threads())),
        ("memory", f"{machine.format_bytes(machine.usable_memory())} usable"),
        ("kernel cache", f"{cache_folder()} (compiled: {compiled})"),
        ("weights cache", str(constants.HF_HUB_CACHE)),
    ]
    models: list[tuple[str, ...]] = [("model", "weights", "licence", "")]
    for name, entry in MODELS.items():
        downloaded = isinstance(try_to_load_from_cache(entry.hub_id, WEIGHTS_FILE), str)
        notes = {"default": name == DEFAULT_MODEL, "downloaded": downloaded, "non-commercial": entry.non_commercial}
        models.append((name, entry.hub_id, entry.licence, ", ".join(note for note, holds in notes.items() if holds)))
    print(table(facts), table(models), sep="\n\n")
