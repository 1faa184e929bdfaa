"""Planning the memory of a whole run: its steps, the images in flight, and the scoring between epochs."""

from dataclasses import dataclass, replace

from resrun.api.model import Model
from resrun.engine.partitions import MemoryPlan
from resrun.engine.scheduling import BATCH, LARGEST_BATCH, STREAMING_BATCHES
from resrun.runtime.predictor import LEAST_DECODE_BYTES, USUAL_DECODE_BYTES, ImageOptions
from resrun.system.ranks import ALONE, Ranks
from resrun.training.feed import BYTES_PER_VALUE
from resrun.training.freezing import what_learns
from resrun.training.head import fitting_bytes
from resrun.training.recipe import Recipe
from resrun.training.shared_stepper import SharedStepper
from resrun.training.stepper import Stepper

ROW_BYTES = 48  # for each image: its label and places in the split and the shuffle


@dataclass(frozen=True)
class RunPlan:
    stepper: Stepper
    part: int | None
    decode_bytes: int
    memory: MemoryPlan | None  # None on the Interpreter backend


def plan_run(
    model: Model,
    recipe: Recipe,
    batch: int,
    images: int,
    hungriest: int = 0,
    part: int | None = None,
    ranks: Ranks = ALONE,
) -> RunPlan:
    """Raises BudgetError if any stage cannot fit. `hungriest` is the most bytes that decoding one image takes."""
    network, threads = model._network, model._runtime.threads
    batch = max(1, len(ranks.share(batch)))
    x = batch, *network.preprocessing.shape
    decode_bytes = max(hungriest, LEAST_DECODE_BYTES)
    held = BYTES_PER_VALUE * x[0] * 3 * x[2] * x[3] + ROW_BYTES * images
    learning = what_learns(network.graph, recipe.freeze, recipe.freeze_bn, recipe.layer_decay, recipe.accumulate > 1)
    rates = {name: rate * recipe.weight_rates.get(name, 1) for name, rate in learning.rates.items()}
    given = model, replace(learning, rates=rates), held + decode_bytes, part
    stepper = SharedStepper(*given, ranks) if ranks.size > 1 else Stepper(*given)
    held += stepper.transfer_bytes
    steps = stepper.memory_plan(x, held + min(threads, batch) * USUAL_DECODE_BYTES) if recipe.epochs else None
    chosen = stepper.plan(x) if recipe.epochs else None

    # Scoring runs while the weights and the optimiser's state are in memory, but not the step's arena.
    budget = model._training_budget(stepper).spending(chosen.nbytes - chosen.plan.arena_bytes if chosen else 0)
    pipeline = model._pipeline(ImageOptions(network.preprocessing), budget=budget)
    scoring = pipeline.memory_plan(images)
    if scoring:
        job = pipeline.job(threads * LARGEST_BATCH)  # there may be more images to score than to train on
        schedule = model._new_backend(budget).schedule(job)
        waiting = max(*STREAMING_BATCHES, BATCH * threads, schedule.workers * schedule.batch) * job.bytes_per_image
        budget.require(hungriest + waiting, "scoring", "Give more memory, or make the image smaller.")
    if chosen:  # what the step leaves over lets several large images be decoded at once
        decode_bytes = model._training_budget(stepper).room - chosen.nbytes - held
    if scoring and not (recipe.keep_head or recipe.from_scratch):
        advice = "Fewer classes or a smaller model need less."
        model._training_budget(stepper).require(fitting_bytes(network.graph), "fitting the new head", advice)
    memory = replace(steps, peak=max(steps.peak, scoring.peak)) if steps and scoring else scoring
    return RunPlan(stepper, chosen.part if chosen else None, decode_bytes, memory)
