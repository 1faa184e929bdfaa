"""The private copy of the model, and SIGHUP."""

import hashlib
import re
import shutil
import signal
import sys
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import save_file

import resrun
from resrun.data.images.preprocessing import Preprocessing
from resrun.models.families.resnet import ResNetSpec
from resrun.models.formats.model_file import save_network
from resrun.models.initialize import fresh_weights
from resrun.models.network import Network
from resrun.server import private_copy
from tests.commands import call, finish, start
from tests.models.tiny import seeded_state, tiny_network
from tests.server.serving import reply_on, served, spawned, until
from tests.server.test_protocol import message_of

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGHUP")

LIVE = Path("live.safetensors")


def digest_of(path):
    return f"sha256:{hashlib.sha256(Path(path).read_bytes()).hexdigest()}"


def reloaded(process):
    """Send SIGHUP, and return the line that tells its outcome."""
    process.send_signal(signal.SIGHUP)
    return next(line for line in process.stderr if re.match("Reloaded|error", line))


def peak_of(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024


def answer_of(path, photo):
    return [resrun.load(path).classify(photo, topk=5)[0].to_dict()]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_ten_reloads_under_16_clients_lose_nothing_and_keep_to_the_cap(photo):
    expected = {}
    for seed, classes in enumerate(["abc", "defg"]):
        graph = ResNetSpec("basic", (5,), stem_width=288).graph(len(classes))
        network = Network("wide", graph, fresh_weights(graph, seed), tuple(classes), Preprocessing().adjusted(16))
        save_network(network, path := Path(f"{seed}.safetensors"))
        model = resrun.load(path)
        expected[digest_of(path)] = model.classify(photo)[0].predictions, model(model.preprocess([photo]))[0]
    shutil.copyfile("0.safetensors", LIVE)
    flags = "--model", LIVE, "--threads=2"
    least = re.search(r"at least (\d+)MB", finish(start("serve", "--port=0", *flags, "--memory=60MB")).err)[1]
    cap, ending, answered = int(least) + 15, threading.Event(), Counter()

    def client(number):
        while not ending.is_set():
            reply = server.call(*("/classify", photo) if number % 4 else ("/v2/models/live/infer", message_of(photo)))
            assert reply.status == 200, reply.body
            predictions, logits = expected[digest := reply.headers["Model-Digest"]]
            if number % 4:
                got = {each["label"]: each["probability"] for each in reply.json[0]["predictions"]}
                assert got == pytest.approx({each.label: each.probability for each in predictions}, abs=1e-4)
            else:
                np.testing.assert_allclose(reply.json["outputs"][0]["data"], logits, atol=1e-3)
            answered[digest] += 1

    with spawned(*flags, f"--memory={cap}MB") as (process, server, _), ThreadPoolExecutor(16) as pool:
        clients = [pool.submit(client, number) for number in range(16)]
        try:
            until(lambda: answered.total() >= 100 or any(each.done() for each in clients))
            with_one_model = peak_of(process)
            for turn in range(1, 11):
                shutil.copyfile(f"{turn % 2}.safetensors", LIVE)  # in place, as cp does
                answered[digest := digest_of(LIVE)] = 0
                assert reloaded(process) == f"Reloaded {LIVE}: now serving {digest}\n"
                until(lambda: answered[digest] >= 16 or any(each.done() for each in clients))
        finally:
            ending.set()
        for each in clients:
            each.result()
        assert server.metric("resrun_reloads_total", outcome="succeeded") == 10
        assert peak_of(process) <= cap * 10**6
        assert peak_of(process) - with_one_model < 0.7 * LIVE.stat().st_size  # two were never in memory


def test_a_bad_file_leaves_the_old_model_and_a_good_one_brings_its_own_threshold(tiny_file, photo):
    tiny, state = tiny_network(), seeded_state()
    huge = replace(tiny, preprocessing=tiny.preprocessing.adjusted(4000))
    overflowing = replace(tiny, weights={name: 1e30 * np.abs(x) if x.ndim == 4 else x for name, x in state.items()})
    faults = {
        "is damaged": lambda: LIVE.write_bytes(tiny_file.read_bytes()[:-100]),
        "match its checksum": lambda: LIVE.write_bytes(tiny_file.read_bytes()[:-100] + bytes(100)),
        "cannot read": LIVE.unlink,
        "holds NaN": lambda: save_file(state | {"fc.bias": np.full(3, np.nan, np.float32)}, LIVE),
        "of memory, but the budget is 300 MB": lambda: save_network(huge, LIVE),
        "not finite": lambda: save_network(overflowing, LIVE),
        "cannot answer /classify": lambda: save_file({k: x for k, x in state.items() if "fc." not in k}, LIVE),
    }
    shutil.copyfile(tiny_file, LIVE)
    old = digest_of(LIVE), answer_of(LIVE, photo)
    ignoring = signal.signal(signal.SIGHUP, signal.SIG_IGN)  # as nohup does
    with spawned("--model", LIVE, "--memory=300MB", "--body-timeout=240") as (process, server, log):
        signal.signal(signal.SIGHUP, ignoring)
        assert old[0] in log
        for cause, spoil in faults.items():
            spoil()
            assert re.fullmatch(f"error: not reloaded: .*{cause}.* Still serving {old[0]}\n", reloaded(process))
            reply = server.call("/classify", photo)
            assert (reply.headers["Model-Digest"], reply.json, server.is_ready()) == (*old, True)
        begun = server.begin("/classify", photo[:100], {"Content-Length": len(photo)})
        until(lambda: server.metric("resrun_queue_bytes") == 125)
        save_network(replace(tiny_network(seed=1), min_probability=1.0), LIVE)
        assert reloaded(process).startswith("Reloaded")  # it does not wait for that upload
        begun.sendall(photo[100:])
        reply = reply_on(begun)
        assert (reply.headers["Model-Digest"], reply.json) == (digest_of(LIVE), answer_of(LIVE, photo))
        assert (reply.json[0]["unsure"], reply.json[0]["reason"]) == (True, "low-probability")
        assert not server.call("/classify?min_probability=0", photo).json[0].get("unsure")
        until(lambda: server.metric("resrun_model_info", digest=digest_of(LIVE)) == 1)
        assert server.metric("resrun_reloads_total", outcome="failed") == len(faults)


@pytest.mark.parametrize("name", ["m.safetensors", "m.onnx"])
def test_a_file_that_is_overwritten_changes_no_answer(tiny_file, name):
    """Each new size of tensor makes the backend read weights again."""
    (model := resrun.load(tiny_file)).save(name)
    with served("--model", name) as server:
        Path(name).write_bytes(b"another model, half copied")
        for side in 5, 40, 90:
            x = np.random.default_rng(side).standard_normal((1, 3, side, side), np.float32)
            reply = server.call("/v2/models/m/infer", message_of(x))
            np.testing.assert_allclose(reply.json["outputs"][0]["data"], model(x)[0], rtol=1e-4, atol=1e-5)


def test_the_digest_of_another_format_covers_its_weights_and_the_files_beside_it():
    def digest(seed, names):
        save_file(seeded_state(seed=seed), "bare.safetensors")
        return private_copy.private_copy("bare.safetensors", lambda: open_bare(names))[1]

    def open_bare(names):
        return resrun.load("bare.safetensors", class_names=list(names))._session.network

    assert digest(0, "abc") == digest(0, "abc") not in (digest(1, "abc"), digest(0, "abd"))


def test_options_that_change_the_answers_change_the_digest(tiny_file):
    def digest(**options):
        return private_copy.private_copy(str(tiny_file), lambda: resrun.load(tiny_file, **options)._session.network)[1]

    assert digest() == digest_of(tiny_file)
    assert len({digest(), digest(class_names=list("xyz")), digest(class_names=list("zyx")), digest(image_size=48)}) == 4


def test_a_file_that_is_replaced_while_it_loads_gets_no_digest_of_another(tiny_file):
    def open_and_replace():
        network = resrun.load(LIVE)._session.network
        save_network(replace(tiny_network(seed=1), name="other"), LIVE)
        return network

    shutil.copyfile(tiny_file, LIVE)
    with pytest.raises(resrun.Error, match="overwritten"):
        private_copy.private_copy(str(LIVE), open_and_replace)


def test_with_no_temporary_folder_it_names_tmpdir(tiny_file):
    with mock.patch.object(tempfile, "tempdir", "missing"):
        done = call("serve", "--model", tiny_file, "--port=0")
    assert (done.status, "Set TMPDIR" in done.err) == (1, True)
