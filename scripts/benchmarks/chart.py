"""Draw docs/speed.svg from the ratios in docs/performance.md: python3 scripts/benchmarks/chart.py"""

import re
from html import escape
from pathlib import Path

DOCS = Path(__file__).resolve().parents[2] / "docs"
TITLE = "resrun's speed against the fastest peer, on two AVX-512 cores"
FONT = 'font-family="sans-serif" font-size="13"'
LEFT, UNIT, ROW, TOP = 340, 100, 26, 44


def draw(rows: list[tuple[str, float]]) -> str:
    width, bottom = LEFT + round(UNIT * max(ratio for _, ratio in rows)) + 70, TOP + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 30}" {FONT}>',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="12" y="24" font-size="15" font-weight="bold">{TITLE}</text>',
    ]
    for index, (case, ratio) in enumerate(rows):
        y = TOP + ROW * index
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(case)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{UNIT * ratio:.0f}" height="{ROW - 7}" fill="#3b7dbd"/>',
            f'<text x="{LEFT + UNIT * ratio + 6:.0f}" y="{y + 14}">{ratio:.2f}x</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} {TOP - 4}V{bottom + 2}" stroke="black" stroke-dasharray="4 3"/>',
        f'<text x="{LEFT + UNIT}" y="{bottom + 18}" text-anchor="middle">the peer</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    found = re.findall(r"^\| ([^|]+) \|.*\| \*\*([0-9.]+)x\*\* \|", (DOCS / "performance.md").read_text(), re.MULTILINE)
    (DOCS / "speed.svg").write_text(draw([(case, float(ratio)) for case, ratio in found]))
