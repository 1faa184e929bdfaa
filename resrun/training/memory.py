"""Planning the memory of a whole run: its steps, the images in flight, and the scoring between epochs."""

from dataclasses import dataclass, replace

from resrun.engine.partitions import MemoryPlan
from resrun.engine.step_planning import explain_step
from resrun.runtime.predictor import LEAST_DECODE_BYTES, USUAL_DECODE_BYTES, Predictor
from resrun.runtime.session import Session
from resrun.training.feed import BYTES_PER_VALUE
from resrun.training.freezing import what_learns
from resrun.training.head import fitting_bytes
from resrun.training.recipe import Recipe
from resrun.training.shared_stepper import SharedStepper
from resrun.training.stepper import Stepper

ROW_BYTES = 200  # for each image: its label, its hash, and places in the split and the shuffle


@dataclass(frozen=True)
class RunPlan:
    stepper: Stepper
    part: int | None
    decode_bytes: int
    memory: MemoryPlan | None  # None on the Interpreter backend


def plan_run(
    session: Session, recipe: Recipe, batch: int, images: int, largest_decode: int = 0, part: int | None = None
) -> RunPlan:
    """Raises BudgetError if any stage cannot fit. `largest_decode` is the most bytes that decoding one image takes."""
    network, threads, ranks = session.network, session.runtime.threads, session.runtime.ranks
    batch = max(1, len(ranks.share(batch)))
    x = batch, *network.preprocessing.shape
    decode_bytes = max(largest_decode, LEAST_DECODE_BYTES)
    held = BYTES_PER_VALUE * x[0] * 3 * x[2] * x[3] + ROW_BYTES * images
    learning = what_learns(network, recipe.frozen, recipe.freeze_bn, recipe.layer_decay, recipe.accumulate > 1)
    rates = {name: rate * recipe.weight_rates.get(name, 1) for name, rate in learning.rates.items()}
    kind = SharedStepper if ranks.size > 1 else Stepper
    stepper = kind(
        session, replace(learning, rates=rates, normalised=recipe.relative_lr is not None), held + decode_bytes, part
    )
    held += stepper.transfer_bytes
    chosen = stepper.plan(x) if recipe.epochs else None

    # Scoring runs while the weights and the optimiser's state are in memory, but not the step's arena.
    budget = stepper.budget.reserve("optimiser state", chosen.nbytes - chosen.plan.arena_bytes if chosen else 0)
    scorer = Predictor(Session(network, session.runtime, budget))
    if scoring := scorer.memory_plan(images):
        budget.require(
            largest_decode + scorer.most_waiting_bytes(), "scoring", "Give more memory, or make the image smaller."
        )
    if chosen:  # what the step leaves over lets several large images be decoded at once
        decode_bytes = stepper.budget.room - chosen.nbytes - held
    if scoring and not (recipe.keep_head or recipe.from_scratch):
        advice = "Fewer classes or a smaller model need less."
        stepper.budget.require(
            fitting_bytes(network.graph, threads) + (chosen.nbytes - chosen.plan.arena_bytes if chosen else 0),
            "fitting the new head",
            advice,
        )
    memory = scoring
    if chosen and scoring:
        likely = stepper.budget.reserved + held + min(threads, batch) * USUAL_DECODE_BYTES
        steps = explain_step(chosen, batch, likely, budget.limit)
        memory = replace(steps, peak=max(steps.peak, scoring.peak))
    return RunPlan(stepper, chosen.part if chosen else None, decode_bytes, memory)
