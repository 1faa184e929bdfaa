"""/classify and /embed, against the commands' answers for the same files."""

import base64
import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import resrun
from resrun.models.formats.model_file import save_network
from resrun.models.tasks.sigmoid import MULTI_LABEL
from tests.commands import call
from tests.models.tiny import seeded_state, tiny_network
from tests.server.serving import form, served

FIXTURES = Path(__file__).parents[1] / "fixtures"


def by_command(folder, *flags):
    return [json.loads(line) for line in call("classify", folder, "--format=jsonl", *flags).out.splitlines()]


def by_form(server, rows, query=""):
    return server.call(
        f"/classify{query}", *form(*((row["path"], Path(row["path"]).read_bytes()) for row in rows))
    ).json


def test_a_form_gives_the_commands_rows_and_a_bad_file_fails_alone(server, tiny_file, pictures):
    (pictures / "cut.jpg").write_bytes((pictures / "b.jpg").read_bytes()[:200])
    (pictures / "empty.png").touch()
    (pictures / "rosé <b>.png").write_bytes((pictures / "a.png").read_bytes())
    rows = by_command(pictures, "--model", tiny_file, "--topk=5")
    assert (len(rows), sum("error" in row for row in rows)) == (8, 2)
    assert by_form(server, rows) == rows


@pytest.mark.parametrize(("encoding", "pack"), [(None, bytes), ("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_body_that_is_one_file(server, tiny_file, pictures, encoding, pack):
    for row in by_command(pictures, "--model", tiny_file, "--topk=2"):
        reply = server.call("/classify?topk=2", pack(Path(row["path"]).read_bytes()), {"Content-Encoding": encoding})
        assert reply.json == [row | {"path": None}]


def in_json(*texts, **more):
    return json.dumps({"images": texts} | more).encode()


@pytest.mark.parametrize("kind", ["application/json", "text/plain", "application/x-www-form-urlencoded"])
def test_json_with_base64_as_clients_write_it(server, photo, pictures, kind):
    plain = base64.b64encode(photo).decode()
    wrapped, url_safe = base64.encodebytes(photo).decode(), base64.urlsafe_b64encode(photo).decode().rstrip("=")
    good, bad = (plain, wrapped, url_safe, f"data:image/jpeg;base64,{plain}"), (str(pictures / "a.png"), "é", "", "A")
    for path in "/classify?topk=2", "/embed":
        rows = server.call(path, in_json(*good, *bad).replace(b"/", rb"\/"), {"Content-Type": kind}).json
        assert rows[:4] == server.call(path, photo, {"Content-Type": kind}).json * 4
        assert [sorted(row) for row in rows[4:]] == [["error", "path"]] * 4
        assert rows[4]["error"].startswith("it is not base64")


def test_json_may_have_as_many_images_as_a_form(server, photo):
    assert len(server.call("/classify", in_json(*[base64.b64encode(photo).decode()] * 64)).json) == 64


def test_each_of_many_clients_gets_its_own_answer(server, tiny_file, pictures):
    rows = by_command(pictures, "--model", tiny_file, "--topk=5") * 20
    with ThreadPoolExecutor(16) as clients:
        assert list(clients.map(lambda row: by_form(server, [row])[0], rows)) == rows


def test_min_probability_as_a_flag_and_in_the_url(server, tiny_file, pictures):
    best = [row["predictions"][0]["probability"] for row in by_command(pictures, "--model", tiny_file)]
    least = (min(best) + max(best)) / 2
    rows = by_command(pictures, "--model", tiny_file, f"--min-probability={least}")
    assert {row["unsure"] for row in rows} == {True, False}
    assert by_form(server, rows, f"?topk=1&min_probability={least}") == rows
    with served("--model", tiny_file, f"--min-probability={least}") as strict:
        assert by_form(strict, rows, "?topk=1") == rows


def test_reject_unknown(stripes, other_stripes, start_file):
    model = resrun.train(stripes, start_file, val=other_stripes, epochs=1, output="m.safetensors").path
    Path("mixed").mkdir()
    for colour in "red", "lime", "blue", "magenta", "cyan":
        Image.new("RGB", (40, 40), colour).save(f"mixed/{colour}.png")
    for number, path in enumerate(sorted(Path(stripes).glob("*/*.png"))[::10]):
        Path(f"mixed/{number}.png").write_bytes(path.read_bytes())
    rows = by_command("mixed", "--model", model, "--reject-unknown")
    assert {row["unsure"] for row in rows} == {True, False}
    with served("--model", model, "--reject-unknown") as server:
        assert by_form(server, rows, "?topk=1") == rows


def test_several_labels_are_those_that_reach_their_thresholds(pictures):
    save_network(replace(tiny_network(), task=MULTI_LABEL, thresholds=(0.0, 1.0, 0.0)), Path("tags.safetensors"))
    rows = by_command(pictures, "--model=tags.safetensors")
    assert {len(row["predictions"]) for row in rows} == {2}
    with served("--model=tags.safetensors") as server:
        assert by_form(server, rows) == rows
        assert by_form(server, rows, "?topk=3") == by_command(pictures, "--model=tags.safetensors", "--topk=3")


def test_int8(pictures):
    rows = by_command(pictures, "--model", FIXTURES / "model-v1-int8.safetensors", "--topk=5")
    with served("--model", FIXTURES / "model-v1-int8.safetensors") as server:
        assert by_form(server, rows) == rows


def test_embed(server, tiny_file, photo):
    good, bad = server.call("/embed", *form(("a.jpg", photo), ("b.jpg", b"text"))).json
    np.testing.assert_array_equal(np.float32(good["embedding"]), resrun.load(tiny_file).embed([photo])[0])
    assert (good["path"], bad["path"], sorted(bad)) == ("a.jpg", "b.jpg", ["error", "path"])


def test_a_backbone_embeds_and_says_that_it_cannot_classify(photo):
    model = resrun.load({name: value for name, value in seeded_state().items() if not name.startswith("fc.")})
    model.save("backbone.safetensors")
    with served("--model=backbone.safetensors") as server:
        np.testing.assert_array_equal(
            np.float32(server.call("/embed", photo).json[0]["embedding"]), model.embed([photo])[0]
        )
        assert server.call("/classify", photo).refusal.startswith("400 ")


def test_a_path_is_never_opened(server, pictures):
    path = str(pictures / "a.png")
    assert server.call("/classify", path.encode()).status == 400
    assert "error" in server.call("/classify", *form((path, b""))).json[0]
    assert server.call(f"/classify?path={path}", b"").status == 400


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("topk=0", "topk"),
        ("topk=many", "topk"),
        ("min_probability=nan", "min_probability"),
        ("min_probability=80", "min_probability"),
        ("top_k=3", "takes only topk, min_probability"),
        ("thumbnail=big", "thumbnail must be true or false"),
    ],
)
def test_a_wrong_option_is_named(server, photo, query, cause):
    refusal = server.call(f"/classify?{query}", photo).refusal
    assert refusal.startswith("400 ")
    assert cause in refusal


@pytest.mark.parametrize(
    ("body", "headers", "start"),
    [
        (form(("a", b"x"))[0][:-10], form()[1], "400 the form is cut short"),
        (b"--other\r\n", form()[1], "400 the form is"),
        (*form(), "400 the form"),
        (form(("a", b"x"), ("b", b"b.jpg"))[0].replace(b'; filename="b"', b""), form()[1], "400 the form has text"),
        (b"x", {"Content-Type": "multipart/form-data"}, "400 the form's Content-Type has no boundary"),
        (b'--edge\r\nContent-Disposition: form-data; name="topk"\r\n\r\n3\r\n--edge--', form()[1], "400 give topk in"),
        (b'{"images": ["', {}, "400 the request is not valid JSON"),
        (b'["AAAA"]', {}, "400 a JSON body must be"),
        (in_json(), {}, "400 a JSON body must be"),
        (in_json({"b64": "AAAA"}), {}, "400 a JSON body must be"),
        (in_json("AAAA", topk=3), {}, '400 a JSON body has only "images". Give options in the URL'),
        (in_json(*["AAAA"] * 65), {}, "413 a request may have at most 64 images"),
        (b"plain", {"Content-Encoding": "gzip"}, "400 the body is not valid gzip"),
        (gzip.compress(b"plain", mtime=0)[:-4], {"Content-Encoding": "gzip"}, "400 the body is not valid gzip"),
        (b"x", {"Content-Encoding": "br"}, "415 "),
    ],
)
def test_a_malformed_body_is_explained(server, body, headers, start):
    assert server.call("/classify", body, headers).refusal.startswith(start)


def test_wrong_routes_and_methods(server):
    assert server.call("/predict", b"x").refusal.startswith("404 ")
    reply = server.call("/classify")
    assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    assert server.call("/v2", b"x").refusal == "405 this route takes GET, HEAD"
    assert server.call("/classify/", b"x").refusal.startswith("404 ")
    assert server.metric("resrun_requests_total", route="/classify", status="405") == 1
    assert server.metric("resrun_requests_total", route="other", status="404") >= 1
