"""The real client against a small hub on the loopback interface."""

import errno
import hashlib
import io
import json
import os
import re
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download
from safetensors.numpy import save

import resrun
from resrun.errors import ModelError
from resrun.models.families.table import MODELS
from resrun.models.formats.hub import COMMITS
from resrun.models.sources import open_network
from tests.commands import call
from tests.models.formats.torch.writer import zip_format
from tests.models.tiny import TIMM_CONFIG, assert_same_weights, seeded_state, write_folder

REPO, UNPINNED = MODELS["resnet18"].hub_id, "someone/resnet"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub = self.server
        hub.requests.append((self.command, self.path.rpartition("/")[2]))
        repo, revision, filename = re.fullmatch("/(.*)/resolve/(.*?)/(.*)", self.path).groups()
        commit = hub.commit if revision == "main" else revision
        body = hub.repos.get(f"{repo}@{commit}", hub.repos.get(repo, {})).get(filename)
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound" if repo in hub.repos else "RepoNotFound")
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
        self.send_header("Content-Length", str(len(body or b"")))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body or b"")

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def repository(config=TIMM_CONFIG, classes=3):
    return {"config.json": json.dumps(config).encode(), "model.safetensors": save(seeded_state(classes=classes))}


def point_at(monkeypatch, port):
    endpoint = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    settings = {
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_OFFLINE": False,
    }
    for name, value in settings.items():  # constants for this process, variables for its children
        monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.repos, server.requests, server.commit = {REPO: repository(), UNPINNED: repository()}, [], "a" * 40
        point_at(monkeypatch, server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("with_config", [True, False])
def test_only_the_first_run_uses_the_network(hub, with_config):
    if not with_config:
        del hub.repos[REPO]["config.json"]
    open_network("resnet18")
    hub.requests.clear()
    for source in "resnet18", REPO:
        network = open_network(source)
        assert (network.name, network.preprocessing.size) == (source, 160 if with_config else 224)
        assert_same_weights(network.weights, seeded_state())
    assert hub.requests == []


def test_a_cache_copied_by_hand_needs_no_ref(hub, tmp_path):
    open_network(UNPINNED)
    (folder,) = (tmp_path / "hub").glob("models--*")
    (folder / "refs/main").unlink()
    (folder / "snapshots" / hub.commit).rename(folder / "snapshots/main")
    hub.requests.clear()
    assert_same_weights(open_network(UNPINNED).weights, seeded_state())
    assert hub.requests == []


def test_a_repository_with_only_a_pytorch_file_is_fetched_once(hub):
    del hub.repos[REPO]["model.safetensors"]
    hub.repos[REPO]["pytorch_model.bin"] = zip_format(seeded_state())
    open_network(REPO)
    hub.requests.clear()
    network = open_network(REPO)
    assert (network.preprocessing.size, hub.requests) == (160, [])
    assert_same_weights(network.weights, seeded_state())


def test_a_folder_with_no_model_does_not_shadow_a_name(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resnet18").mkdir()
    assert open_network("resnet18").preprocessing.size == 160


def test_a_commit_between_config_and_weights_is_followed(hub):
    weights = hub.repos[UNPINNED].pop("model.safetensors")
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        open_network(UNPINNED)
    hub.commit = "b" * 40
    hub.repos[UNPINNED] = repository(TIMM_CONFIG | {"label_names": ["a", "b", "c"]}) | {"model.safetensors": weights}
    assert open_network(UNPINNED).classes == ("a", "b", "c")


@pytest.mark.parametrize("progress", [True, False])
def test_a_terminal_shows_progress(hub, monkeypatch, progress):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    hub.repos[REPO] = repository(classes=10_000)
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    open_network(REPO, progress=progress)
    assert ("model.safetensors" in terminal.getvalue()) == progress


@pytest.mark.parametrize("source", ["resnext101_32x8d_wsl", "timm/resnet18.fb_swsl_ig1b_ft_in1k", "resnet18"])
def test_non_commercial_weights_warn_on_every_load(hub, caplog, source):
    hub.repos[MODELS[source].hub_id if source in MODELS else source] = repository()
    open_network(source)
    open_network(source)
    assert caplog.text.count("non-commercial") == (0 if source == "resnet18" else 2)


def test_a_foreign_model_is_refused_before_its_weights_are_fetched(hub):
    hub.repos["someone/vit"] = repository({"model_type": "vit"})
    with pytest.raises(ModelError, match="cannot load someone/vit: its model type is vit"):
        open_network("someone/vit")
    assert {filename for _, filename in hub.requests} == {"config.json"}


@pytest.mark.parametrize("repo", ["someone/absent", "some--one/absent"])
def test_an_unknown_repository(hub, repo):
    with pytest.raises(ModelError, match=f"{repo}: there is no such local path or Hugging Face model"):
        open_network(repo)


def test_no_network_fails_without_retrying(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: pytest.fail("waited to retry"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        point_at(monkeypatch, deaf.getsockname()[1])
        with pytest.raises(ModelError, match=r"not downloaded yet.*Check the network"):
            open_network("resnet18")


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelError, match="HF_HUB_OFFLINE is set"):
        open_network("resnet18")


@pytest.mark.parametrize(
    ("filename", "damage"),
    [
        ("config.json", lambda contents: contents[:10]),
        ("model.safetensors", lambda contents: contents[:-10]),
        ("model.safetensors", lambda contents: contents[:-4] + b"\xff" * 4),
    ],
)
def test_the_advice_for_a_damaged_file_works(hub, tmp_path, filename, damage):
    open_network("resnet18")
    cached = next(tmp_path.glob(f"hub/*/snapshots/*/{filename}"))
    cached.write_bytes(damage(cached.read_bytes()))
    with pytest.raises(ModelError, match="is damaged") as caught:
        dict(open_network("resnet18").weights)
    Path(re.search("Delete (.*) and run again", str(caught.value))[1]).unlink()
    assert_same_weights(open_network("resnet18").weights, seeded_state())


def test_a_read_only_cache_serves_what_it_has_and_names_the_variable(hub, monkeypatch):
    def refuse(*arguments, **options):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    open_network("resnet18")
    monkeypatch.setattr(os, "mkdir", refuse)
    assert_same_weights(open_network("resnet18").weights, seeded_state())
    hub.repos["someone/other"] = repository()
    with pytest.raises(ModelError, match=r"Read-only file system\. Set HF_HOME"):
        open_network("someone/other")


def test_two_first_runs_at_once_download_once(hub):
    script = """
from resrun.models.sources import open_network
from huggingface_hub import hf_hub_download
print(flush=True)
input()
print(open_network("resnet18").weights["fc.bias"].tolist())
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    runs = [subprocess.Popen([sys.executable, "-c", script], **pipes) for _ in range(2)]
    for run in runs:
        run.stdout.readline()
    for run in runs:
        print(file=run.stdin, flush=True)
    assert [json.loads(run.communicate()[0]) for run in runs] == [seeded_state()["fc.bias"].tolist()] * 2
    assert hub.requests.count(("GET", "model.safetensors")) == 1


def test_a_name_keeps_its_weights_when_the_repository_changes(hub):
    assert COMMITS.keys() <= {entry.hub_id for entry in MODELS.values()}
    hub.repos[f"{REPO}@{hub.commit}"] = repository() | {"model.safetensors": save(seeded_state(seed=1))}
    hf_hub_download(REPO, "model.safetensors")  # as timm would
    assert_same_weights(open_network("resnet18").weights, seeded_state())


@pytest.mark.parametrize("commit", [COMMITS[REPO], "a" * 40])
def test_a_cache_of_the_main_branch_works_offline(hub, monkeypatch, commit):
    hub.commit = commit
    for filename in repository():
        hf_hub_download(REPO, filename)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    network = open_network("resnet18")
    assert network.preprocessing.size == 160
    assert_same_weights(network.weights, seeded_state())


def test_a_name_that_is_also_a_local_model_is_refused(hub, pictures):
    write_folder(Path("resnet18"), seeded_state(classes=5))
    for command in ["classify", pictures], ["plan"]:
        refusal = call(*command, "--model", "resnet18").err
        assert not hub.requests
        local, pretrained = re.findall(r"--model (\S+)", refusal)
    with pytest.raises(ModelError, match="both a local model"):
        resrun.load("resnet18")
    for source, classes in (local, 5), (pretrained, 3):
        assert len(resrun.load(source).classes) == classes
        assert call("classify", pictures, "--model", source).status == 0


@pytest.mark.parametrize(("source", "exists"), [("mine/best", True), ("runs/best", False)])
def test_a_missing_path_downloads_nothing(hub, pictures, source, exists):
    hub.repos[source] = repository()
    if exists:
        Path(source).parent.mkdir()
    with pytest.raises(ModelError, match="there is no best in the folder"):
        resrun.load(source)
    advised = re.search(r"--model (\S+)", call("classify", pictures, "--model", source).err)[1]
    assert not hub.requests
    assert call("classify", pictures, "--model", advised).status == 0
    assert_same_weights(resrun.load(advised).state_dict(), seeded_state())


def test_a_non_commercial_licence_travels(hub, caplog, stripes):
    hub.repos[MODELS["resnext101_32x8d_wsl"].hub_id] = repository()
    model = resrun.load("resnext101_32x8d_wsl", image_size=32)
    model.save("saved.safetensors")
    model.save("exported.onnx")
    model.quantize(stripes).save("int8.safetensors")
    resrun.train(stripes, model="saved.safetensors", epochs=1, output="tuned.safetensors")
    for name in "saved.safetensors", "exported.onnx", "int8.safetensors", "tuned.safetensors":
        caplog.clear()
        resrun.load(name)
        assert f"{name} are for non-commercial use only (CC-BY-NC-4.0)" in caplog.text


@pytest.mark.skipif(os.name != "posix", reason="needs a password database")
def test_a_user_with_no_home_is_told_where_to_keep_weights(hub, tmp_path, pictures):
    def run(*arguments, **variables):
        script = "import pwd; pwd.getpwuid = {}.__getitem__; from resrun.cli.main import resrun; resrun()"
        unset = "HOME", "XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE"
        env = {name: value for name, value in os.environ.items() if name not in unset} | variables
        return subprocess.run([sys.executable, "-c", script, *arguments], env=env, capture_output=True, text=True)

    info = run("info", RESRUN_CACHE="")
    assert (info.returncode, " /.cache/resrun " in info.stdout) == (0, True), info.stderr
    job = "classify", pictures, "--model=resnet18"
    assert "no home directory. Set HF_HOME" in run(*job).stderr
    assert not os.path.exists("~")
    assert run(*job, HF_HOME=str(tmp_path / "mine")).returncode == 0
