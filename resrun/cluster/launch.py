"""Whether a launcher started this process as one of several. It reads the environment, and loads no MPI."""

import os
from dataclasses import dataclass

SWITCH = "RESRUN_MPI"

# Innermost first: an mpiexec may use srun to reach its hosts. SLURM_NTASKS would not do, as sbatch sets it too.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


@dataclass(frozen=True)
class Launch:
    rank: int = 0
    size: int = 1
    evidence: str = ""  # the variable that gave the size


def launched() -> Launch:
    if os.environ.get(SWITCH) != "off":
        for rank_name, size_name in _LAUNCHERS:
            rank, size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
            if rank.isdecimal() and size.isdecimal():
                return Launch(int(rank), int(size), f"{size_name}={size}")
    return Launch()
