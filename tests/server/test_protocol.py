"""The Open Inference Protocol, through Triton's own client."""

import base64
import json
import re
import struct

import numpy as np
import onnx
import pytest
import tritonclient.http as triton
from onnx.reference import ReferenceEvaluator
from tritonclient.utils import InferenceServerException

import resrun
from resrun.server.protocol import HEADER_LENGTH
from tests.models.tiny import seeded_state
from tests.server.serving import served

INFER = "/v2/models/tiny/infer"


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=240) as client:
        yield client


def inputs(x, binary=True):
    return [triton.InferInput("x", x.shape, "FP32").set_data_from_numpy(x, binary)]


def message(outer=None, **fields):
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 3, 1, 2], "data": [0.5] * 6} | fields
    return json.dumps({"inputs": [tensor]} | (outer or {})).encode()


def message_of(image):
    """In JSON: of a file's bytes, or of a normalised array."""
    if isinstance(image, bytes):
        return message(datatype="BYTES", shape=[1], data=[base64.b64encode(image).decode()])
    return message(shape=image.shape, data=image.ravel().tolist())


def file_inputs(files, shape):
    return [triton.InferInput("x", shape, "BYTES").set_data_from_numpy(np.array(files, object).reshape(shape))]


def test_health_and_metadata(client):
    assert (client.is_server_live(), client.is_server_ready()) == (True, True)
    assert [client.is_model_ready(*each) for each in (["tiny"], ["tiny", "1"], ["tiny", "2"], ["b"])] == [1, 1, 0, 0]
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data", "classification", "model_configuration"]
    model = client.get_model_metadata("tiny")
    assert model["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3, -1, -1]}]
    assert model["outputs"] == [{"name": "logits", "datatype": "FP32", "shape": [-1, 3]}]
    assert re.fullmatch("[a-z]+_[a-z]+", model["platform"])


def test_the_config(client, server, photo):
    config = client.get_model_config("tiny")
    assert (config["name"], config["max_batch_size"]) == ("tiny", 64)
    assert config["input"] == [{"name": "x", "data_type": "TYPE_FP32", "format": "FORMAT_NCHW", "dims": [3, -1, -1]}]
    assert config["output"] == [{"name": "logits", "data_type": "TYPE_FP32", "dims": [3]}]
    assert client.get_model_config("tiny", "1") == config
    digest = client.infer("tiny", file_inputs([photo], [1])).get_response()["parameters"]["model_digest"]
    assert config["parameters"]["model_digest"]["string_value"] == digest
    assert server.call("/classify", photo).headers["Model-Digest"] == digest
    assert server.call("/v2/").json == client.get_server_metadata()


@pytest.mark.parametrize("shape", [[5], [5, 1]])
def test_image_files_as_bytes(client, server, tiny_file, pictures, shape):
    files, model = [path.read_bytes() for path in sorted(pictures.rglob("*.*"))], resrun.load(tiny_file)
    logits = model(model.preprocess(files))
    np.testing.assert_array_equal(client.infer("tiny", file_inputs(files, shape)).as_numpy("logits"), logits)
    texts = np.reshape([base64.b64encode(each).decode() for each in files], shape).tolist()
    reply = server.call(INFER, message(datatype="BYTES", shape=shape, data=texts))
    assert reply.json["outputs"][0]["data"] == logits.ravel().tolist()
    with pytest.raises(InferenceServerException, match=r"400.*x\[4\]: unknown format"):
        client.infer("tiny", file_inputs([*files[:4], b"text"], shape))


def best_classes(client, name, given, count, binary=True):
    output = triton.InferRequestedOutput("logits", binary, class_count=count)
    rows = client.infer(name, given, outputs=[output]).as_numpy("logits")
    return [[(text.decode() if binary else text).split(":") for text in row] for row in rows]


@pytest.mark.parametrize(("count", "binary"), [(1, True), (2, False), (9, True)])
def test_class_count(client, tiny_file, pictures, count, binary):
    files, model = [path.read_bytes() for path in sorted(pictures.rglob("*.*"))], resrun.load(tiny_file)
    x = model.preprocess(files)
    expected = [
        [[f"{logits[each.index]:.6f}", str(each.index), each.label] for each in result.predictions]
        for logits, result in zip(model(x), model.classify(files, topk=count), strict=True)
    ]
    for given in inputs(x), file_inputs(files, [5, 1]):
        assert best_classes(client, "tiny", given, count, binary) == expected


@pytest.mark.parametrize(("bias", "best"), [(-3, ["0.000000", "0", "not cat"]), (3, ["3.000000", "1", "cat"])])
def test_class_count_of_a_single_logit_follows_its_sign(photo, bias, best):
    state = seeded_state(classes=1)
    state["fc.weight"][:], state["fc.bias"][:] = 0, bias
    resrun.load(state, class_names=["cat"], image_size=32).save("cat.safetensors")
    with (
        served("--model=cat.safetensors") as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=240) as client,
    ):
        assert best_classes(client, "cat", file_inputs([photo], [1]), 1) == [[best]]


@pytest.mark.parametrize("data", [b"", b"abc", struct.pack("<I", 9) + b"short", struct.pack("<I", 1) + b"long"])
def test_bytes_whose_lengths_do_not_add_up(server, data):
    head = message(datatype="BYTES", shape=[1], data=None, parameters={"binary_data_size": len(data)})
    assert server.call(INFER, head + data, {HEADER_LENGTH: len(head)}).refusal.startswith(
        "400 that shape takes 1 file,"
    )


@pytest.mark.parametrize("binary_in", [True, False])
@pytest.mark.parametrize("binary_out", [True, False, None])
@pytest.mark.parametrize("shape", [(1, 3, 32, 32), (5, 3, 17, 40)])
def test_logits_are_the_models(client, tiny_file, binary_in, binary_out, shape):
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    outputs = None if binary_out is None else [triton.InferRequestedOutput("logits", binary_out)]
    result = client.infer("tiny", inputs(x, binary_in), outputs=outputs, request_id="a1")
    np.testing.assert_array_equal(result.as_numpy("logits"), resrun.load(tiny_file)(x), strict=True)
    assert result.get_response()["id"] == "a1"
    assert ("data" in result.get_output("logits")) == (binary_out is False)


def test_a_compressed_request_to_a_version(client, tiny_file):
    x = np.ones((2, 3, 8, 8), np.float32)
    result = client.infer("tiny", inputs(x), "1", request_compression_algorithm="gzip")
    np.testing.assert_array_equal(result.as_numpy("logits"), resrun.load(tiny_file)(x))


def onnx_file(sides, pool, features):
    nodes = f"c = Conv(x, w) r = Relu(c) p = {pool}(r) f = Flatten(p) y = Gemm(f, v, b)"
    header = '<ir_version: 9, opset_import: ["" : 17]>'
    model = onnx.parser.parse_model(f"{header} net (float[1, 3, {sides}] x) => (float[1, 5] y) {{ {nodes} }}")
    random = np.random.default_rng(0)
    for name, shape in {"w": (4, 3, 1, 1), "v": (features, 5), "b": (5,)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.standard_normal(shape, np.float32), name))
    onnx.save(model, "net.onnx")
    return model


@pytest.mark.parametrize(
    ("sides", "pool", "features", "flags", "advertised"),
    [
        ("8, 8", "AveragePool<kernel_shape=[8, 8]>", 4, [], [8, 8]),
        ("8, 8", "GlobalAveragePool", 4, ["--image-size=16"], [8, 8]),
        ("8, 12", "GlobalAveragePool", 4, ["--image-size=8"], [8, 12]),
        ("8, W", "GlobalAveragePool", 4, ["--image-size=8"], [8, -1]),
        ("H, W", "Identity", 256, ["--image-size=8"], [8, 8]),
        ("H, W", "GlobalAveragePool", 4, [], [-1, -1]),
    ],
)
def test_an_onnx_file_takes_the_sizes_that_it_is_advertised_at(sides, pool, features, flags, advertised):
    reference = ReferenceEvaluator(onnx_file(sides, pool, features))
    with (
        served("--model=net.onnx", *flags) as server,
        triton.InferenceServerClient(f"127.0.0.1:{server.port}", network_timeout=240) as client,
    ):
        assert client.get_model_metadata("net")["inputs"][0]["shape"] == [-1, 3, *advertised]
        for size in (8, 8), (8, 12), (12, 8), (16, 16):
            x = np.random.default_rng(1).standard_normal((1, 3, *size), np.float32)
            if all(side in (-1, given) for side, given in zip(advertised, size, strict=True)):
                logits = client.infer("net", inputs(x)).as_numpy("logits")
                np.testing.assert_allclose(logits, reference.run(None, {"x": x})[0], rtol=1e-5, atol=1e-5)
            else:
                with pytest.raises(InferenceServerException, match=r"400.*x must be \(N, 3, 8, "):
                    client.infer("net", inputs(x))


def test_the_client_reads_the_errors(client):
    x = np.ones((1, 3, 8, 8), np.float32)
    with pytest.raises(InferenceServerException, match=r"404.*This server has tiny"):
        client.infer("other", inputs(x))
    with pytest.raises(InferenceServerException, match=r"400.*shared_memory"):
        client.infer("tiny", [triton.InferInput("x", x.shape, "FP32").set_shared_memory("region", x.nbytes)])


def test_nested_data_is_the_same_as_flat(server):
    x = np.arange(6.0).reshape(1, 3, 1, 2)
    flat = server.call(INFER, message(data=x.ravel().tolist()))
    assert (flat.status, flat.json) == (200, server.call(INFER, message(data=x.tolist())).json)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"{", "not valid JSON"),
        (b"[" * 50_000, "not valid JSON"),
        (b"[]", "needs an object"),
        (message(name="input"), "one input, named x"),
        (message(datatype="UINT8"), "must be FP32"),
        (message(shape=[3, 1, 2]), "four positive integers"),
        (message(shape=[1, 3, -1, 2]), "four positive integers"),
        (message(shape=[1, 3, 2, 2]), "takes 12 numbers"),
        (message(shape=[1, 3, 2**30, 2**30]), "numbers"),
        (message(shape=[1, 2, 1, 3]), "must be (N, 3, H, W)"),
        (message(shape=[1, 3, 1, 1025], data=[0] * 3075), "at most 1024"),
        (message(data=["1"] * 6), "takes 6 numbers"),
        (message(data=[True] * 6), "takes 6 numbers"),
        (message(data=[[[[1, 2, 3]], [[4]], [[5, 6]]]]), "follow the shape"),
        (message(data=[float("nan")] * 6), "not finite"),
        (message(data=[1e300] * 6), "not finite"),
        (message(data=[10**400] * 6), "not finite"),
        (message(data=None), "needs either data"),
        (message(data=None, parameters={"binary_data_size": 24}), "but 0 follow"),
        (message({"outputs": [{"name": "y"}]}), "one output, named logits"),
        (message(datatype="BYTES"), "must be [N] or [N, 1]"),
        (message(datatype="BYTES", shape=[6]), "takes 6 strings"),
        (message({"outputs": [{"name": "logits", "parameters": {"classification": -1}}]}), "classification must be"),
        (message({"id": 5}), "id must be a string"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_request_gets_400_and_its_cause(server, body, cause):
    refusal = server.call(INFER, body).refusal
    assert refusal.startswith("400 ")
    assert cause in refusal


@pytest.mark.parametrize("length", ["-1", "x", "9999"])
def test_a_wrong_length_of_the_json(server, length):
    assert server.call(INFER, message(), {HEADER_LENGTH: length}).refusal.startswith(f"400 {HEADER_LENGTH}")


def test_too_many_images(server):
    assert server.call(INFER, message(shape=[65, 3, 1, 1], data=[0] * 195)).refusal.startswith("413 ")
