"""Memory plans, candidates and profiles, as text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from resrun.system.machine import format_bytes
from resrun.system.text import counted, printable, table, terminal_width, wrapped

if TYPE_CHECKING:
    from resrun.engine.partitions import MemoryPlan, PartitionSummary
    from resrun.engine.profile import LayerProfile, Profile
    from resrun.optimization.findings import Findings

_SIZES = "inputs", "outputs", "weights", "activations"


def plan_line(plan: "MemoryPlan") -> str:
    return (
        f"Plan: {plan.summary}; {counted(len(plan.partitions), 'partition')}; "
        f"predicted peak {format_bytes(plan.peak)} of {format_bytes(plan.limit)}; {plan.cost}."
    )


def plan_table(plan: "MemoryPlan") -> str:
    rows: list[tuple[str, ...]] = [("partition", "layers", *_SIZES, "")]
    rows += [(p.name, str(len(p.layers)), *_sizes(p), p.treatment) for p in plan.partitions]
    if not terminal_width():
        return f"{table(rows, right=(1, 2, 3, 4, 5))}\n{plan_line(plan)}"
    rows = [(*row[:3], *row[4:]) for row in rows]  # a partition's outputs are the next one's inputs
    return f"{table(rows, right=(1, 2, 3, 4))}\n{wrapped(plan_line(plan))}"


def plan_graphviz(plan: "MemoryPlan") -> str:
    lines = ["digraph partitions {", f"  label={_quoted(plan_line(plan))};", "  node [shape=box];"]
    for index, p in enumerate(plan.partitions):
        sizes = (f"{name} {size}" for name, size in zip(_SIZES, _sizes(p), strict=True))
        layers = f"{len(p.layers)} layers, {p.layers[0]} to {p.layers[-1]}"
        lines.append(f"  p{index} [label={_quoted(p.name, layers, *sizes, p.treatment)}];")
        if index:
            lines.append(f"  p{index - 1} -> p{index} [label={_quoted(format_bytes(p.inputs))}];")
    return "\n".join([*lines, "}"])


def _sizes(partition: "PartitionSummary") -> list[str]:
    return [format_bytes(getattr(partition, name)) for name in _SIZES]


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(printable(line).replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'


def candidates_table(findings: "Findings") -> str:
    rows = [tuple(map(printable, row)) for row in findings.table()]
    sentences = [printable(each) for each in (findings.method(), "", *findings.conclusion())]
    lines = map(wrapped, sentences) if terminal_width() else sentences
    return "\n".join([table(rows, right=tuple(range(1, len(rows[0]) - 1))), "", *lines])


def profile_tables(result: "Profile", images: int, threads: int) -> str:
    total = sum(layer.seconds for layer in result.layers)

    def measures(layers: Sequence["LayerProfile"]) -> tuple[str, str, str]:
        seconds, flops = sum(layer.seconds for layer in layers), sum(layer.flops for layer in layers)
        return (
            f"{1e3 * seconds / images:.2f}",
            f"{seconds / total:.1%}",
            f"{flops / seconds / 1e9:.0f}" if flops else "",
        )

    rows, by_kernel = [], defaultdict(list)
    for layer in result.layers:
        zeros, output = "" if layer.zeros is None else f"{layer.zeros:.0%}", "x".join(map(str, layer.output[1:]))
        rows.append((layer.layer, layer.work, output, layer.kernel, *measures([layer]), zeros))
        by_kernel[layer.work, layer.kernel].append(layer)
    columns = "ms/image", "share", "GFLOP/s"
    slowest = sorted(by_kernel.items(), key=lambda entry: -sum(layer.seconds for layer in entry[1]))
    summary = [(*key, str(len(layers)), *measures(layers)) for key, layers in slowest]
    return "\n\n".join(
        [
            table([("layer", "work", "output", "kernel", *columns, "zeros"), *rows], right=(4, 5, 6, 7)),
            table([("work", "kernel", "layers", *columns), *summary], right=(2, 3, 4, 5)),
            f"Batch {images}, threads {threads}: {1e3 * result.seconds / images:.1f} ms/image as a whole, "
            f"and {1e3 * total / images:.1f} layer by layer.",
        ]
    )
