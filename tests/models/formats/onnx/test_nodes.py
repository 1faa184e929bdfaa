"""The onnx package's own tests of single ops, on the CPU backend."""

import re
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import resrun
from resrun.models.formats.onnx.rules import RULES

DOCS = (Path(__file__).parents[4] / "docs" / "onnx.md").read_text()
WINDOWED = "Conv", "ConvTranspose", "MaxPool", "AveragePool"
QUANTIZED = {op for op in RULES if "Linear" in op or "Integer" in op}
STANDARD = {op: rule for op, rule in RULES.items() if "." not in op}
RESULTS = {TensorProto.FLOAT, TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL}  # shapes have the last three
OTHER_FLOATS = {TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE}

# Cases that the rule selects, and that must be refused with this text.
EXCLUDED = {
    "test_training_dropout": "at random",
    "test_training_dropout_default": "at random",
    "test_training_dropout_default_mask": "at random",
    "test_training_dropout_mask": "at random",
    "test_training_dropout_zero_ratio": "at random",  # the ratio is an input, so it could be any
    "test_training_dropout_zero_ratio_mask": "at random",
    "test_dequantizelinear_blocked": "for each block",
    "test_quantizelinear_blocked_asymmetric": "for each block",
    "test_pow_types_int32_float32": "runs only floats",
    "test_pow_types_int64_float32": "runs only floats",
    "test_maxpool_with_argmax_2d_precomputed_pads": "does not compute its output 2",
    "test_maxpool_with_argmax_2d_precomputed_strides": "does not compute its output 2",
}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases() if is_selected(case)]


def is_selected(case):
    """One node of an op that we claim, that gives float32, int32, int64 or bool, from those or from other floats.

    A convolution or a pool must be 2-D. A quantized op may have bytes too.
    """
    graph = case.model.graph
    if len(graph.node) != 1 or "_expanded" in case.name or graph.node[0].domain or graph.node[0].op_type not in RULES:
        return False
    inputs, outputs = ({value.type.tensor_type.elem_type for value in side} for side in (graph.input, graph.output))
    if graph.node[0].op_type in QUANTIZED:
        types = {as_array(value).dtype.name for side in case.data_sets[0] for value in side}
        return types <= {"float32", "int8", "uint8", "int32"}
    is_2d = graph.node[0].op_type not in WINDOWED or len(graph.input[0].type.tensor_type.shape.dim) == 4
    return is_2d and outputs <= RESULTS and inputs <= RESULTS | OTHER_FLOATS


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def run(case, path):
    """An op that works only at import gets its inputs as initializers. Any other gets them in the run."""
    model, (given, _) = onnx.ModelProto.FromString(case.model.SerializeToString()), case.data_sets[0]
    inputs = {entry.name: as_array(value) for entry, value in zip(model.graph.input, given, strict=True)}
    if RULES[model.graph.node[0].op_type].constant:
        model.graph.initializer.extend(numpy_helper.from_array(inputs.pop(name), name) for name in list(inputs))
    onnx.save(model, path)
    outputs = resrun.load(path, threads=1).run(inputs)
    return [outputs[entry.name] for entry in model.graph.output]


def test_every_selected_case_passes(cases, tmp_path):
    failures = []
    for case in cases:
        try:
            path = tmp_path / f"{case.name}.onnx"
            if case.name in EXCLUDED:
                with pytest.raises(resrun.ModelError, match=EXCLUDED[case.name]):
                    run(case, path)
                continue
            for got, expected in zip(run(case, path), map(as_array, case.data_sets[0][1]), strict=True):
                np.testing.assert_allclose(got, expected, case.rtol, case.atol, strict=True)
        except (Exception, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {type(error).__name__}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)


def test_every_op_has_a_case(cases):
    passing = Counter(case.model.graph.node[0].op_type for case in cases if case.name not in EXCLUDED)
    assert passing.keys() == STANDARD.keys()


def test_the_docs_list_the_ops():
    rows = re.findall(
        r"^\| ([^|]+) \| (`\w+`(?:, `\w+`)*) \|$", DOCS.partition("## Ops")[2].partition("\n## ")[0], re.M
    )
    listed = {op: kind.startswith("Only at import") for kind, ops in rows for op in re.findall(r"\w+", ops)}
    assert listed == {op: rule.constant for op, rule in STANDARD.items()}
    assert f"These {len(STANDARD)} ops" in DOCS


def test_the_docs_give_the_counts(cases):
    """Each release of onnx adds cases, so the docs give a lower bound on those that pass."""
    least, refused = map(int, re.search(r"More than (\d+) of those cases pass, and (\d+) are refused", DOCS).groups())
    assert sum(case.name in EXCLUDED for case in cases) == len(EXCLUDED) == refused
    assert len(cases) - refused > least
