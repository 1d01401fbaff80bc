"""Prints the chart of the table under "Beside a peer" in docs/benchmarks.md. Run it after changing that table.

python -m scripts.peer_chart > docs/peer.svg
"""

from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
HEADING = "Inlaid's speed as a multiple of LMDeploy 0.18's (PyTorch engine, Triton attention)"
SET_UP = "Qwen3-VL-8B's architecture with random bf16 weights, on an H200"

WIDTH = 640
BARS_LEFT = 210
BARS_TOP = 54
MAX_BAR_WIDTH = 380
ROW_HEIGHT = 26


def read_ratios():
    """Return the ratio of each workload of new requests, as the table spells it. A follow-up's would dwarf the rest."""
    section = BENCHMARKS.read_text().partition("## Beside a peer")[2]
    table = section.partition("| LMDeploy | Ratio |\n")[2].partition("\n\n")[0]
    ratios = {}
    for line in table.splitlines()[1:]:
        workload, *_, ratio = line.strip("| ").split(" | ")
        if "second question" not in workload:
            ratios[workload.partition(" (")[0]] = ratio
    return ratios


def chart():
    ratios = read_ratios()
    scale = MAX_BAR_WIDTH / max(map(float, ratios.values()))
    bottom = BARS_TOP + ROW_HEIGHT * len(ratios)
    height = bottom + 30
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
        'font-family="sans-serif" font-size="13" fill="#222" role="img">',
        f"<title>{HEADING}</title>",
        f'<rect width="{WIDTH}" height="{height}" fill="#fff"/>',
        f'<text x="10" y="20" font-weight="bold">{HEADING}</text>',
        f'<text x="10" y="38">{SET_UP}</text>',
    ]
    for index, (workload, ratio) in enumerate(ratios.items()):
        top = BARS_TOP + ROW_HEIGHT * index
        bar_width = round(scale * float(ratio))
        lines += [
            f'<text x="{BARS_LEFT - 8}" y="{top + 14}" text-anchor="end">{workload}</text>',
            f'<rect x="{BARS_LEFT}" y="{top}" width="{bar_width}" height="19" fill="#1f6fb2"/>',
            f'<text x="{BARS_LEFT + bar_width + 5}" y="{top + 14}">{ratio}</text>',
        ]
    peer_x = BARS_LEFT + round(scale)
    lines += [
        f'<path d="M{peer_x} {BARS_TOP - 6}V{bottom + 4}" stroke="#e08a00" stroke-width="2" stroke-dasharray="4"/>',
        f'<text x="{peer_x}" y="{bottom + 20}" text-anchor="middle">LMDeploy (1.00)</text>',
        "</svg>",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(chart())
