"""Draws the output of `sdcpd bench --json` as an SVG chart: python chart.py < in.json > out.svg"""

import json
import sys
from html import escape
from typing import Any

COLOURS = ("#9aa4ae", "#8fbcf0", "#2166c4", "#e0a030")
# For the last server, which is the one that the benchmark sets against the others.
LAST_COLOUR = "#1a7f37"
LEFT, WIDTH, BAR, GAP, TOP = 130, 520, 14, 14, 44


def chart(rows: list[dict[str, Any]]) -> str:
    """Draws a bar for each row of a summary."""
    servers, tasks = (list(dict.fromkeys(row[key] for row in rows)) for key in ("server", "task"))
    scale = WIDTH / max(row["tokens_per_second"] or 1 for row in rows)
    group = BAR * len(servers) + GAP

    def bar(x: float, y: float, length: float, server: str, label: str) -> str:
        place = servers.index(server)
        colour = LAST_COLOUR if server == servers[-1] else COLOURS[place % len(COLOURS)]
        return (
            f'<rect x="{x}" y="{y}" width="{length:.0f}" height="{BAR - 2}" fill="{colour}"/>'
            f'<text x="{x + length + 5:.0f}" y="{y + BAR - 4}">{escape(label)}</text>'
        )

    size = f'width="{LEFT + WIDTH + 90}" height="{TOP + group * len(tasks)}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/><text x="10" y="22">tokens a second</text>',
    ]
    for index, server in enumerate(servers):
        lines.append(bar(LEFT + 130 * index, 12, BAR, server, server))
    for index, task in enumerate(tasks):
        lines.append(f'<text x="10" y="{TOP + group * index + group // 2}">{escape(task)}</text>')
    for row in rows:
        rate = row["tokens_per_second"] or 0
        y = TOP + group * tasks.index(row["task"]) + BAR * servers.index(row["server"])
        lines.append(bar(LEFT, y, scale * rate, row["server"], f"{rate:.1f}"))
    return "\n".join([*lines, "</svg>\n"])


if __name__ == "__main__":
    print(chart(json.load(sys.stdin)["summary"]), end="")
