"""Planning the memory of a whole run: its steps, the images in flight, and the scoring between epochs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace

from numpy.random import default_rng

from resrun.data.images.augment import Augmentation, augmented_pixels
from resrun.data.images.sources import unpacked_bytes
from resrun.engine.ledger import Ledger
from resrun.engine.partitions import MemoryPlan
from resrun.engine.step_planning import explain_step
from resrun.errors import BudgetError, ImageError
from resrun.runtime.predictor import LEAST_DECODE_BYTES, USUAL_DECODE_BYTES, Predictor
from resrun.runtime.session import Session
from resrun.system.pool import ordered_map
from resrun.system.progress import ProgressLog
from resrun.training.feed import BYTES_PER_VALUE
from resrun.training.head import fitting_bytes
from resrun.training.recipe import Recipe
from resrun.training.shared_stepper import SharedStepper
from resrun.training.stepper import Stepper

ROW_BYTES = 220  # for each image: its label, its hash, and places in the split and the shuffle


@dataclass(frozen=True)
class RunPlan:
    stepper: Stepper
    micro_batch: int | None
    decode_bytes: int
    memory: MemoryPlan | None  # None on the Interpreter backend


def plan_run(
    session: Session, recipe: Recipe, batch: int, images: int, largest_decode: int = 0, micro_batch: int | None = None
) -> RunPlan:
    """Raises BudgetError if any stage cannot fit. `largest_decode` is the most bytes that decoding one image takes."""
    return session.fit(lambda each: _plan_run(each, recipe, batch, images, largest_decode, micro_batch))


@contextmanager
def refusing_whole_run(
    session: Session, plan: Callable[[Session, int], object], paths: Iterable[str]
) -> Iterator[None]:
    """If the block runs out of budget, raise an error that names a limit in which the whole run fits.

    `plan` plans that run in a session, given the most bytes that decoding one of the `paths` takes.
    """
    try:
        yield
    except BudgetError:
        size, path = largest_decode(session, paths)
        try:
            session.fit(lambda each: plan(each, size))
        except BudgetError as error:
            raise with_largest_image(error, size, path) from None
        raise


def with_largest_image(error: BudgetError, size: int, path: str) -> BudgetError:
    """`error`, naming the image at `path` if decoding it takes more than the usual reserve."""
    return BudgetError(f"{path} is large, and with room to decode it, {error}") if size > LEAST_DECODE_BYTES else error


def largest_decode(session: Session, paths: Iterable[str]) -> tuple[int, str]:
    """The most bytes that decoding one of the images takes, and that image. Only headers are read."""

    def size_of(path: str) -> tuple[int, str]:
        sizes = [0]

        def decline(size: int) -> AbstractContextManager[object]:
            sizes.append(size)
            if len(sizes) == 2 and size == unpacked_bytes(path):  # a large member of a zip, before its header
                return ledger.borrow(size)
            raise BudgetError

        with suppress(ImageError):
            augmented_pixels(path, session.network.preprocessing, Augmentation(None, False), default_rng(0), decline)
        return max(sizes), path

    ledger, threads = Ledger(session.budget.room, 1), session.runtime.threads
    sizes = ProgressLog("finding the largest image").over(ordered_map(size_of, paths, threads, 4 * threads))
    return max(sizes, default=(0, ""))


def _plan_run(
    session: Session, recipe: Recipe, batch: int, images: int, largest_decode: int, micro_batch: int | None
) -> RunPlan:
    network, threads, ranks = session.network, session.runtime.threads, session.runtime.ranks
    batch = max(1, len(ranks.share(batch)))
    x = batch, *network.preprocessing.shape
    decode_bytes = max(largest_decode, LEAST_DECODE_BYTES)
    held = BYTES_PER_VALUE * x[0] * 3 * x[2] * x[3] + ROW_BYTES * images
    kind = SharedStepper if ranks.size > 1 else Stepper
    sizes = {recipe.size_in(epoch, x[2]) for epoch in range(recipe.epochs)}
    stepper = kind(session, recipe.learning(network), held + decode_bytes, micro_batch, len(sizes))
    held += stepper.transfer_bytes
    chosen = stepper.plan(x) if recipe.epochs else None
    if chosen:  # smaller images are split in the same way, as they are when the run is resumed
        stepper.micro_batch = chosen.micro_batch

    # Scoring runs while the weights and the optimiser's state are in memory, but not the step's arena.
    state_bytes = chosen.nbytes - chosen.plan.arena_bytes if chosen else 0
    budget = stepper.budget.reserve("optimiser state", state_bytes)
    scorer = Predictor(Session(network, session.runtime, budget))
    if scoring := scorer.memory_plan(images):
        budget.require(
            largest_decode + scorer.most_waiting_bytes(), "scoring", "Give more memory, or make the image smaller."
        )
    if chosen:  # what the step leaves over lets several large images be decoded at once
        decode_bytes = stepper.budget.room - chosen.nbytes - held
    if scoring and recipe.fits_head:
        advice = "Fewer classes or a smaller model need less."
        stepper.budget.require(fitting_bytes(network.graph, threads) + state_bytes, "fitting the new head", advice)
    if session.budget.is_trial:  # is there room to compile?
        if chosen:
            stepper.prepare(x)
        Predictor(session).schedule(images)
    memory = scoring
    if chosen and scoring:
        likely = stepper.budget.reserved + held + min(threads, batch) * USUAL_DECODE_BYTES
        steps = explain_step(chosen, batch, likely, budget.limit)
        memory = replace(steps, peak=max(steps.peak, scoring.peak))
    return RunPlan(stepper, chosen.micro_batch if chosen else None, decode_bytes, memory)
