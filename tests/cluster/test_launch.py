import os
import subprocess
import sys
from unittest import mock

import pytest

from resrun.cluster.launch import launched
from tests.cluster import mpiexec
from tests.commands import call, command, finish, start

TWO_RANKS = {"PMI_RANK": "0", "PMI_SIZE": "2"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", (0, 1)),
        ("PMI_RANK=1 PMI_SIZE=4", (1, 4)),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3", (2, 3)),
        ("SLURM_PROCID=5 SLURM_NTASKS=8 SLURM_STEP_NUM_TASKS=8", (5, 8)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1)),  # a plain command in an sbatch script
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 PMI_RANK=7 PMI_SIZE=8", (7, 8)),  # mpiexec reached the host by srun
        ("PMI_RANK=1 PMI_SIZE=4 RESRUN_MPI=off", (0, 1)),
        ("PMI_RANK= PMI_SIZE=many", (0, 1)),
    ],
)
def test_the_launcher_is_known_by_its_variables(variables, expected):
    with mock.patch.dict(os.environ, (pair.split("=") for pair in variables.split()), clear=True):
        assert (launched().rank, launched().size) == expected


def test_several_ranks_without_the_extra_is_an_error(pictures, tiny_file):
    job = "classify", pictures, "--model", tiny_file
    with mock.patch.dict(sys.modules, mpi4py=None):
        assert call(*job).status == 0
        with mock.patch.dict(os.environ, TWO_RANKS):
            ending = call(*job)
    assert (ending.status, ending.out) == (2, "")
    assert "[mpi]" in ending.err


@pytest.mark.parametrize(
    ("variables", "message"),
    [({"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2"}, "sees 1"), (TWO_RANKS | {"PMI_FD": "99"}, "closed its link")],
)
def test_a_launcher_that_mpi_cannot_reach_is_an_error(pictures, tiny_file, variables, message):
    ending = finish(start("classify", pictures, "--model", tiny_file, env=variables))
    assert (ending.status, ending.out) == (2, "")
    assert message in ending.err


def test_ranks_with_different_jobs_are_refused(pictures, tiny_file):
    jobs = (command("classify", pictures, "--model", tiny_file, f"--output={name}.csv") for name in "ab")
    ending = finish(mpiexec.launch(*jobs))
    assert (ending.status, os.listdir(), ending.err.count("RESRUN_MPI=off")) == (2, ["pictures"], 1)


def test_a_command_that_does_not_share_acts_once(tiny_file):
    ending = mpiexec.run(2, "export", "--model", tiny_file, "--output=copy.safetensors")
    named = f"Model: {tiny_file} (tiny), 3 classes, 32 pixels."
    assert (ending.status, ending.err.splitlines()) == (0, [named, "Wrote copy.safetensors."])


def test_python_programs_never_start_mpi(stripes, start_file):
    program = f"import resrun, sys; resrun.train({str(stripes)!r}, {str(start_file)!r}, epochs=1); print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", program], env=os.environ | TWO_RANKS, capture_output=True, check=True)
    assert b"mpi4py" not in done.stdout
    assert os.path.exists("model.safetensors")
