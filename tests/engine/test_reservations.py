"""The budget as an account, and the limit that a refusal names."""

import gc
import re

import numpy as np
import pytest

import resrun
from resrun.engine.budget import Budget
from resrun.engine.plan_memory import STEP_PLANS
from resrun.errors import BudgetError
from resrun.training.memory import plan_run
from resrun.training.recipe import Recipe

MB = 10**6


def named(error):
    return int(re.search(r"needs at least (\d+)MB", str(error.value))[1]) * MB


def test_a_reservation_replaces_that_of_its_name_and_adds_to_the_others():
    empty = Budget(1000 * MB, chosen=True)
    budget = empty.reserve("rows", 5).reserve("scores", 30).reserve("rows", 7)
    assert (empty.room - budget.room, budget.size_of("rows"), empty.size_of("rows")) == (37, 7, 0)


def test_a_refusal_names_a_limit_that_the_later_stages_accept_too():
    def stages(budget):
        budget.require(100 * MB, "the first", "")
        budget.reserve("state", 250 * MB).require(50 * MB, "the second", "")
        budget.require(200 * MB, "the third", "")
        return budget.limit

    with pytest.raises(BudgetError, match=r"the second needs .* but the budget is 20\.0 MB") as error:
        Budget(20 * MB, chosen=True).fit(stages)
    assert Budget(named(error), chosen=True).fit(stages) == named(error)
    with pytest.raises(BudgetError):
        Budget(named(error) - 5 * MB, chosen=True).fit(stages)


def test_a_trainer_reserves_its_plans_for_good_and_its_state_while_it_lives():
    model = resrun.create("regnetx_002", classes=2)
    session, trainer = model._session, resrun.Trainer(model)
    before = session.budget.reserved
    trainer.step(np.ones((2, 3, 32, 32), np.float32), [0, 1])
    plans, state = session.budget.size_of(STEP_PLANS), sum(each.nbytes for each in trainer._stepper.state.values())
    assert min(plans, state) > 0
    assert session.budget.reserved == before + plans + state
    del trainer
    gc.collect()
    assert session.budget.reserved == before + plans
    with pytest.raises(AttributeError):
        session.budget = Budget(1, chosen=True)


def test_smaller_images_split_the_batch_as_a_resumed_run_would():
    session = resrun.create("resnet18", classes=2, memory="400MB", threads=2)._session
    choices = {"model": "resnet18", "freeze": "none", "freeze_bn": True, "progressive": True}
    plan = plan_run(session, Recipe.from_choices(choices, 640), 64, 640)
    assert plan.stepper.plan((64, 3, 64, 64)).micro_batch == plan.micro_batch < 64
