"""Showing a memory plan: one line, a table, or a Graphviz file."""

from pathlib import Path
from typing import TYPE_CHECKING

from resrun.cli import console
from resrun.jobs.sinks.lines import lines_to
from resrun.system.machine import format_bytes
from resrun.system.text import counted, printable, table

if TYPE_CHECKING:
    from resrun.engine.partitions import MemoryPlan, PartitionSummary

DOT_FILE = Path("partitions.dot")
_SIZES = "inputs", "outputs", "weights", "activations"


def report(plan: "MemoryPlan", log_each: bool | None, dump: bool | None) -> None:
    """What Glow's two flags ask for."""
    if log_each is not False:
        console.log.info("%s", as_table(plan) if log_each else as_line(plan))
    if dump:
        with lines_to(DOT_FILE) as write:
            write(as_dot(plan))
        console.log.info("Wrote the partitions to %s", DOT_FILE)


def as_line(plan: "MemoryPlan") -> str:
    return (
        f"Plan: {plan.summary}; {counted(len(plan.partitions), 'partition')}; "
        f"predicted peak {format_bytes(plan.peak)} of {format_bytes(plan.limit)}; {plan.cost}."
    )


def as_table(plan: "MemoryPlan") -> str:
    rows = [(p.name, str(len(p.layers)), *_sizes(p), p.treatment) for p in plan.partitions]
    return table([("partition", "layers", *_SIZES, ""), *rows], right=(1, 2, 3, 4, 5)) + "\n" + as_line(plan)


def as_dot(plan: "MemoryPlan") -> str:
    lines = ["digraph partitions {", f"  label={_quoted(as_line(plan))};", "  node [shape=box];"]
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
