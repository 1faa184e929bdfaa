"""The files of a run, claimed before it starts so that it can neither clobber another's nor fail at its end."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from resrun.data.files import sha256_of
from resrun.errors import DataError, OutputError, UsageError, writing
from resrun.system.atomic import remove_drafts
from resrun.system.locking import TakenError
from resrun.system.machine import format_bytes
from resrun.system.outputs import OutputFile
from resrun.training.checkpoint import REMEDY

log = logging.getLogger("resrun")

SUFFIX, WORK_SUFFIX = ".safetensors", ".checkpoint-work"


@dataclass(frozen=True)
class Outputs:
    """The paths of a training run's files, which are all named after the final `model` file."""

    model: Path
    is_nested: bool = False  # in another job's `work` folder

    def _sibling(self, suffix: str) -> Path:
        return self.model.with_name(self.model.name.removesuffix(SUFFIX) + suffix)

    @property
    def checkpoint(self) -> Path:
        return self._sibling(f".checkpoint{SUFFIX}")

    @property
    def start(self) -> Path:
        """The weights that fine-tuning began with, for a run that averages them in at its end (WiSE-FT)."""
        return self._sibling(f".checkpoint-start{SUFFIX}")

    @property
    def best(self) -> Path:
        """The best epoch so far. `model` is written only when the run ends."""
        return self._sibling(f".checkpoint-best{SUFFIX}")

    @property
    def work(self) -> Path:
        """A folder for the runs inside this job: a teacher's, and those of `optimize`'s candidates."""
        return self._sibling(WORK_SUFFIX)

    @property
    def _work_fingerprint(self) -> Path:
        return self.work / "fingerprint.txt"

    @property
    def unfinished(self) -> Path:
        """A file that exists only while the job is unfinished."""
        return self._work_fingerprint if self._work_fingerprint.exists() else self.checkpoint

    @property
    def history(self) -> Path:
        return self._sibling(".history.csv")

    @property
    def lock(self) -> Path:
        return self._sibling(".lock")

    @property
    def files(self) -> tuple[Path, ...]:
        return self.checkpoint, self.start, self.best, self.model, self.history

    def refuse_as_input(self, *models: object) -> None:
        for model in models:
            if isinstance(model, str | os.PathLike) and any(
                Path(model).resolve().is_relative_to(own.resolve()) for own in (self.start, self.best, self.work)
            ):
                raise UsageError(f"this run would write over {model}. Rename that file first, or give another --output")

    def remove_progress(self) -> None:
        for path in self.checkpoint, self.start, self.best:  # without the first, the run has finished
            path.unlink(missing_ok=True)
        if self._work_fingerprint.exists():
            shutil.rmtree(self.work)

    def refuse_other_job(self, progress: Path, job: str) -> None:
        """Raise if `progress` exists, as a resumed job of this kind would discard it."""
        if progress.exists():
            raise UsageError(
                f"the unfinished run at {self.model} is {job}. Repeat its command, or give another --output"
            )

    def open_work(self, fingerprint: str, resume: bool) -> None:
        """Make the `work` folder. A resumed job keeps it, if its images and settings have this `fingerprint`."""
        if not resume:
            self.remove_progress()
        with writing(self.work):
            if not self._work_fingerprint.exists():
                self.work.mkdir(exist_ok=not any(self.work.glob("*")))
                self._work_fingerprint.write_text(fingerprint)
            elif self._work_fingerprint.read_text() != fingerprint:
                raise DataError(f"the images, models or settings are not those that the run began with. {REMEDY}")

    def start_digest(self) -> str:
        return sha256_of(str(self.start)).hex()

    def advise_resuming(self) -> None:
        if not self.is_nested:
            log.warning("Interrupted, and saved. To carry on, add --resume --output %s", self.model)

    def require_space(self, weight_bytes: int, feature_bytes: int) -> None:
        """Raise unless the disk has room for the run: its model files, two checkpoints, and the feature cache."""
        present = sum(path.stat().st_size for path in (self.checkpoint, self.start, self.best) if path.exists())
        needed = 6 * weight_bytes - present + feature_bytes
        if (free := shutil.disk_usage(self.model.parent).free) < needed:
            raise OutputError(
                f"the run needs {format_bytes(needed)} in {self.model.parent}, which has {format_bytes(free)} free"
            )


@contextmanager
def claim(output: str | os.PathLike[str] | None, overwrite: bool, resume: bool) -> Iterator[Outputs]:
    """Lock the named output or, with none, the first default name that is free."""
    for outputs in _default_outputs(overwrite, resume) if output is None else [_named_outputs(Path(output))]:
        model = OutputFile(outputs.model, overwrite, resume, (outputs.unfinished,))
        model.require_folder()
        with ExitStack() as held:
            try:
                held.enter_context(model.claimed(outputs.lock))
            except TakenError:
                if output is None and not (overwrite or resume):
                    continue
                raise
            for path in outputs.files:
                remove_drafts(path)
            yield outputs
        return


def _named_outputs(model: Path) -> Outputs:
    if model.is_dir():
        raise UsageError(f"{model} is a folder; the output is a file, such as {model / 'model.safetensors'}")
    if model.suffix != SUFFIX:
        raise UsageError(f"the output's name must end in {SUFFIX}, unlike {model}")
    return Outputs(model)


def _default_outputs(overwrite: bool, resume: bool) -> Iterator[Outputs]:
    if resume:
        unfinished = [*Path().glob(f"model*.checkpoint{SUFFIX}"), *Path().glob(f"model*{WORK_SUFFIX}")]
        names = sorted({path.name.rpartition(".checkpoint")[0] + SUFFIX for path in unfinished})
        if len(names) > 1:
            raise UsageError(f"several runs here are unfinished; choose one with --output: {', '.join(names)}")
        if not names and Path(f"model{SUFFIX}").exists():
            raise UsageError("there is no unfinished run here to resume. Without --resume, a new one takes a new name")
        yield Outputs(Path(names[0] if names else f"model{SUFFIX}"))
    for number in count(1):
        outputs = Outputs(Path(f"model-{number}{SUFFIX}" if number > 1 else f"model{SUFFIX}"))
        if overwrite or not any(map(os.path.lexists, (*outputs.files, outputs.work))):
            yield outputs
