"""Training and auditing take the faster precision, and nothing else does."""

import json
from unittest import mock

import pytest

import resrun
from resrun.jobs.opening import auto_precision
from resrun.jobs.options import Resources
from resrun.runtime import settings
from resrun.system.ranks import Ranks
from tests.commands import call


def on_a_cpu(gains):
    return mock.patch.object(settings, "gains_from_bfloat16", return_value=gains)


def precisions_of(job):
    """Whether each backend that `job` makes is in bfloat16."""
    with mock.patch.object(settings, "CpuBackend", wraps=settings.CpuBackend) as made:
        job()
    return {each.args[-1] for each in made.call_args_list}


@pytest.mark.parametrize("gains", [True, False])
def test_the_default_is_the_faster_only_to_train_and_audit(stripes, start_file, gains):
    model, results = ("--model", start_file), []
    with on_a_cpu(gains):
        for job in (
            lambda: results.append(resrun.train(stripes, start_file, epochs=0)),
            lambda: resrun.audit(stripes, start_file),
            lambda: resrun.audit(stripes, resrun.load(start_file)),
            lambda: resrun.load(start_file, precision="auto").classify(stripes),
            lambda: call("train", stripes, *model, "--epochs=0"),
            lambda: call("audit", stripes, *model),
            lambda: call("plan", "--train", *model),
            lambda: call("profile", "--train", "--rounds=1", *model),
        ):
            assert precisions_of(job) == {gains}
        for job in (
            lambda: results[0].model.classify(stripes),
            lambda: resrun.audit(stripes, resrun.load(start_file, precision="float32")),
            lambda: resrun.train(stripes, start_file, epochs=0, precision="float32"),
            lambda: call("classify", stripes, *model),
            lambda: call("plan", *model),
            lambda: call("profile", "--rounds=1", *model),
        ):
            assert precisions_of(job) == {False}


@pytest.mark.parametrize(("gains", "asked"), [(True, None), (False, "auto")])
def test_a_resumed_run_keeps_its_own_on_another_cpu(stripes, start_file, gains, asked):
    with on_a_cpu(gains):
        unbroken = resrun.train(stripes, start_file, epochs=1, output="unbroken.safetensors")
        resrun.train(stripes, start_file, epochs=1, time_limit=0)
    with on_a_cpu(not gains):
        assert resrun.train(stripes, resume=True, precision=asked).path.read_bytes() == unbroken.path.read_bytes()


def test_ranks_take_bfloat16_only_if_all_gain():
    def agreed(others_gain, **more):
        ranks = Ranks()
        ranks.gather = lambda own: [own, others_gain]
        return auto_precision(Resources(ranks=ranks, **more))

    with on_a_cpu(True):
        assert [agreed(True), agreed(False), agreed(True, backend="Interpreter")] == ["bfloat16", "float32", "float32"]


def test_a_profile_freezes_what_training_does():
    resrun.create("resnet18", classes=2).save("m.safetensors")
    ending = call("profile", "--train", "--model=m.safetensors", "--image-size=32", "--rounds=1", "--format=json")
    layers = json.loads(ending.out)["layers"]
    trained = {layer["layer"].partition(".")[0] for layer in layers if layer["work"] == "weight gradient"}
    assert trained == {"layer2", "layer3", "layer4", "fc"}
