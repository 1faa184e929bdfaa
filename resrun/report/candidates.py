"""The page of `optimize`: each candidate's accuracy against its speed."""

import math
from pathlib import Path
from typing import NamedTuple

from resrun.optimization.findings import Candidate, Findings
from resrun.report.curves import HEIGHT, WIDTH, ticks
from resrun.report.page import write_template


class Mark(NamedTuple):
    candidate: Candidate
    x: float
    y: float
    top: float  # of its interval
    bottom: float


def write_candidates(path: Path, subject: str, findings: Findings) -> None:
    """Speed is on a log scale, and accuracy is relative to the original's."""
    rows = findings.candidates
    gains = [-end for row in rows for end in row.loss_interval]
    ys = ticks(min(*gains, -findings.max_loss), max(*gains, 1))
    speeds = [math.log2(row.speed_up) for row in rows]
    least, most = min(speeds) - 0.3, max(*speeds, 1) + 0.3

    def x(speed_up: float) -> float:
        return round(WIDTH * (math.log2(speed_up) - least) / (most - least), 1)

    def y(loss: float) -> float:
        return round(HEIGHT * (ys[-1] + loss) / (ys[-1] - ys[0]), 1)

    values = {
        "subject": subject,
        "findings": findings,
        "marks": [Mark(row, x(row.speed_up), y(row.loss), *map(y, row.loss_interval)) for row in rows],
        "x_ticks": [(x(2**power), f"{2**power:g}x") for power in range(math.ceil(least), math.floor(most) + 1)],
        "y_ticks": [(y(-tick), f"{tick:+g}" if tick else "0") for tick in ys],
        "limit_y": y(findings.max_loss),
    }
    write_template(path, "optimize.html", values)
