"""Turns the parts' saved results into the tables of docs/performance.md, and into its chart."""

import json
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from scripts.chart import chart
from scripts.figures.parts import ENCODER, GENERATED, PARTS, PLAIN, SEEING
from scripts.figures.servers import IK, LLAMA, OURS, SDCPD
from sdcpd.bench import images as photos
from sdcpd.bench.beside import SHARE_LEFT
from sdcpd.bench.passes import ROWS
from sdcpd.bench.report import ALL_TASKS
from sdcpd.bench.short_passes import (
    CASES,
    DRAFTED_CASES,
    LOOKUP_ROUND_MS,
    OUR_MS,
    PEERS_MS,
    RATIO,
    ROUND_MS,
)

Json = dict[str, Any]
# By the name of the part. A part that was not measured is absent.
Results = dict[str, Json]

BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
NOT_MEASURED = "not measured"
CERTAINTY = ("95% interval", "Pairs", "Stolen")
WAYS = {part.name: part.ways for part in PARTS}


def write_pages(saved: Path, docs: Path, out: Path) -> None:
    """Writes to `out` the page in `docs` with its marked blocks made anew, and the chart."""
    paths = {part.name: saved / f"{part.name}.json" for part in PARTS}
    results = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    page = BLOCK.sub(
        lambda block: f"{block[1]}{BLOCKS[block[2]](results)}\n{block[3]}",
        (docs / "performance.md").read_text(),
    )
    (out / "performance.md").write_text(page)
    if "greedy" in results:
        (out / "speed.svg").write_text(chart(results["greedy"]["summary"]))
    else:
        (out / "speed.svg").unlink(missing_ok=True)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], align: str = "---:") -> str:
    """Writes Markdown, and fills short rows up with empty cells."""

    def line(cells: Sequence[object]) -> str:
        return f"| {' | '.join(map(str, [*cells, *[''] * (len(headings) - len(cells))]))} |"

    rule = f"|---|{'|'.join([align] * (len(headings) - 1))}|"
    return "\n".join([line(headings), rule, *map(line, rows)])


def _number(value: float | None, pattern: str = "{:.1f}") -> str:
    return "-" if value is None else pattern.format(value)


def _certain(estimate: Json, result: Json, pattern: str = "**{:.2f}x**") -> list[object]:
    """Returns the cells of a figure and of CERTAINTY."""
    interval = "{:.2f} to {:.2f}".format(*estimate["interval"]) if estimate["interval"] else "none"
    stolen = _number(result["machine"]["stolen_share"], "{:.1%}")
    return [_number(estimate["value"], pattern), interval, estimate["pairs"], stolen]


def _against_peers(
    results: Results, label: str, part: str, figure: str = "decode", plain_only: bool = False
) -> list[object]:
    """Gives each program in its best way, and our ratio to the better of the other two."""
    if part not in results:
        return [label, "", "", "", NOT_MEASURED]
    result = results[part]
    totals = {row["server"]: row for row in result["summary"] if row["task"] == ALL_TASKS}
    ratios = {each["against"]: each[figure] for each in result["comparisons"]}
    key, pattern = ("tokens_per_second", "{:.1f}")
    if figure == "first_token":
        key, pattern = ("first_token_s", "{:.2f}")
        label += f", prompts of {totals[OURS.name]['mean_prompt_tokens']} tokens"
    peers = [w for w in WAYS[part] if w.name in ratios and not (plain_only and w.speculates)]
    peers.sort(key=lambda way: ratios[way.name]["value"] or float("inf"))
    cells: list[object] = [label]
    for program in (LLAMA, IK):
        best = next((way for way in peers if way.program == program), None)
        mark = "" if best is None or best.speculates else "\\*"
        cells.append(_number(totals[best.name][key], pattern) + mark if best else "")
    ours = _number(totals[OURS.name][key], pattern)
    return [*cells, ours, *_certain(ratios[peers[0].name], result)]


def _peers_table(results: Results, heading: str, rows: Iterable[tuple[Any, ...]]) -> str:
    cells = (_against_peers(results, *row) for row in rows)
    return _table((heading, LLAMA, IK, SDCPD, "Ratio", *CERTAINTY), cells)


def _of_suite(
    results: Results, label: str, part: str, name: str, pattern: str = "{:.2f}"
) -> list[object]:
    if part not in results:
        return [label, NOT_MEASURED]
    result = results[part]
    if name not in result["intervals"]:
        return [label, _number(result.get(name), pattern)]
    certainty = {"interval": result["intervals"][name], "pairs": result["pairs"][name]}
    return [label, *_certain({"value": result[name]} | certainty, result, pattern)]


def _suite_table(results: Results, rows: Iterable[tuple[str, ...]]) -> str:
    return _table(("", "Figure", *CERTAINTY), (_of_suite(results, *row) for row in rows))


def machine(results: Results) -> str:
    parts_by_setting: dict[str, list[str]] = {}
    for name, result in results.items():
        setting = "{machine[processor]} with {threads} threads, at commit {commit}".format(**result)
        parts_by_setting.setdefault(setting, []).append(f"`{name}`")
    if len(parts_by_setting) == 1:
        return f"Measured on {next(iter(parts_by_setting))}."
    lines = [f"- On {where}: {', '.join(names)}." for where, names in parts_by_setting.items()]
    return "\n".join(lines) or "Nothing has been measured on this code yet."


def decoding(results: Results) -> str:
    rows = [
        ("Q4_0, greedy", "greedy"),
        ("Q4_K_M", "k-quants"),
        ("At temperature 0.8", "sampled"),
        ("SmolLM3-3B in Q4_K_M, no drafter named", "smollm3"),
        ("Four clients in all, prefill included", "clients"),
        ("A context of 2,000 tokens, cached", "long"),
        ("Code edits", "edits"),
        ("Code edits, against their plain decoding", "edits", "decode", True),
    ]
    return _peers_table(results, "Tokens a second", rows)


def prefill(results: Results) -> str:
    models = {"greedy": "Q4_0", "k-quants": "Q4_K_M", "smollm3": "SmolLM3-3B in Q4_K_M"}
    rows = [(label, part, "first_token") for part, label in models.items()]
    return _peers_table(results, "First token with nothing cached, s", rows)


def by_task(results: Results) -> str:
    if "greedy" not in results:
        return f"The speed by task was {NOT_MEASURED}."
    return "![Greedy tokens a second by task, for each server](speed.svg)"


def speculation(results: Results) -> str:
    if "tasks" not in results:
        return f"What it adds was {NOT_MEASURED}."
    result, rows = results["tasks"], []
    plain = {row["task"]: row for row in result["summary"] if row["server"] == PLAIN}
    ours = [row for row in result["summary"] if row["server"] == OURS.name]
    for row in sorted(ours, key=lambda row: (row["task"] == ALL_TASKS, row["decode_ratio"] or 0)):
        rates = [_number(each["tokens_per_second"]) for each in (plain[row["task"]], row)]
        ratio = {"value": row["decode_ratio"], "interval": row["decode_interval"]}
        a_round = _number(row["tokens_per_round"], "{:.2f}")
        certain = _certain(ratio | {"pairs": row["prompts"]}, result)
        rows.append([f"`{row['task']}`", *rates, a_round, *certain])
    return _table(("Tokens a second", "Without", "With", "A round", "Ratio", *CERTAINTY), rows)


def passes(results: Results) -> str:
    if "passes" not in results:
        return f"Passes were {NOT_MEASURED}."

    def row(label: str, whole: str, read: str, arithmetic: str, ratio: str) -> list[object]:
        times = [
            _number(results["passes"].get(f"{each}, ms")) for each in (whole, read, arithmetic)
        ]
        return [label, *times, *_of_suite(results, "", "passes", ratio, "**{:.2f}x**")[1:]]

    rows = []
    for n in ROWS:
        label, bound = (
            (f"{n} rows", "greater of read and arithmetic") if n > 1 else ("1 row", "read")
        )
        ratio = f"pass of {n} over the {bound}"
        rows.append(row(label, f"pass of {n}", "plain read", f"arithmetic of {n}", ratio))
    step = "drafter's step"
    rows.append(row(f"A {step}", step, "drafter's plain read", "", f"{step} over its read"))
    return _table(("Milliseconds", "Pass", "Plain read", "Arithmetic", "Ratio", *CERTAINTY), rows)


def overhead(results: Results) -> str:
    rows = [
        ("Time outside the models, ms a round", "outside the models, ms a round", "{:.2f}"),
        ("The same in % of decoding", "outside the models, % of decoding", "{:.2f}"),
        ("Memory of all processes, MB", "memory of all processes, MB", "{:,.0f}"),
        ("The models' files, MB", "model files, MB", "{:,.0f}"),
        ("Their KV, MB", "configured KV, MB", "{:,.0f}"),
    ]
    return _suite_table(results, [(label, "overhead", *rest) for label, *rest in rows])


def short(results: Results) -> str:
    if "short" not in results:
        return f"Short passes were {NOT_MEASURED}."
    rows = []
    for name in (case.name for case in CASES):
        times = [_number(results["short"][f"{name}: {ms}"], "{:.2f}") for ms in (PEERS_MS, OUR_MS)]
        ratio = _of_suite(results, "", "short", f"{name}: {RATIO}", "**{:.2f}x**")[1:]
        rows.append([name.capitalize(), *times, *ratio])
    race = _table(("Milliseconds a token", LLAMA, SDCPD, "Ratio", *CERTAINTY), rows)
    rounds = [("A round with a draft from lookup, ms outside the models", "short", LOOKUP_ROUND_MS)]
    rounds += [
        (
            f"A {name} round with a draft from a model, ms outside the models",
            "short",
            f"{name}: {ROUND_MS}",
        )
        for name in (case.name for case in DRAFTED_CASES)
    ]
    return f"{race}\n\n{_suite_table(results, rounds)}"


def _shares_left(part: str) -> list[tuple[str, ...]]:
    peer = WAYS[part][0].name
    return [
        ("Share of its speed that sdcpd keeps", part, SHARE_LEFT),
        ("Share that llama-server keeps", part, f"{peer}: {SHARE_LEFT}"),
        ("Our share over llama-server's", part, f"our share over that of {peer}", "**{:.2f}x**"),
    ]


def core(results: Results) -> str:
    best = "best fixed number of threads"
    rows = [
        (f"sdcpd against its {best}", "core", f"against the {best}", "**{:.2f}x**"),
        ("That number", "core", best, "{:.0f}"),
    ]
    return _suite_table(results, rows + _shares_left("core"))


def disk(results: Results) -> str:
    written = "written by the other program, MB a second"
    rows = [
        ("sdcpd's longest pause, s", "disk", "longest pause, disk busy, s"),
        ("Written by the other program, MB a second", "disk", written, "{:,.0f}"),
    ]
    return _suite_table(results, _shares_left("disk") + rows)


def families(results: Results) -> str:
    shapes = {
        "qwen3.5-2b": "Qwen3.5-2B",
        "gemma4-e2b": "Gemma 4 E2B",
        "qwen3-moe": "Qwen3-30B-A3B, 8 of its 48 layers",
    }
    rows: list[tuple[str, ...]] = []
    for part, label in shapes.items():
        rows += [
            (f"{label}, tokens a second", part),
            ("Its first token in seconds", part, "first_token"),
        ]
    return _peers_table(results, "Shapes of", rows)


def cache(results: Results) -> str:
    rate = "decoding rate with the cache, over that without"
    rows = [
        ("Tokens in a prompt", "prompt tokens", "{:,.0f}"),
        ("First token with nothing cached, s", "first token with nothing cached, s", "{:.2f}"),
        ("Sooner after other conversations", "times sooner after other conversations", "{:.1f}x"),
        ("Sooner after a restart", "times sooner after a restart", "{:.1f}x"),
        ("Decoding with the cache, against without", rate, "{:.2f}x"),
        ("Answers that changed", "answers that changed", "{:.0f}"),
    ]
    return _suite_table(results, [(label, "cache", *rest) for label, *rest in rows])


def images(results: Results) -> str:
    race, gains, notes = [], [], []
    for part, model in SEEING.items():
        tag = model.rpartition(":")[2]
        if part not in results:
            notes.append(f"{tag} was {NOT_MEASURED}.")
            continue
        result = results[part]
        for case in photos.CASES:
            label = f"{tag}, {case}"
            times = [f"{result[f'{case}: {name}']:.2f}" for name in (photos.PEERS_S, photos.OUR_S)]
            ratio = _of_suite(results, "", part, f"{case}: {photos.RATIO}", "**{:.2f}x**")[1:]
            race.append([label, *times, *ratio])
            if case != photos.FIRST:
                ours = _of_suite(results, "", part, f"{case}: {photos.OUR_GAIN}", "**{:.1f}x**")[1:]
                gains.append([label, f"{result[f'{case}: {photos.PEERS_GAIN}']:.1f}x", *ours])
        on, off = (result[name] for name in photos.TRIAL_S.values())
        notes.append(
            f"In {tag} the first prompt had {result[photos.OUR_TOKENS]:.0f} tokens, and "
            f"{result[photos.PEERS_TOKENS]:.0f} at {LLAMA}, whose trial took {on:.1f} s with flash "
            f"attention and {off:.1f} s without."
        )
    tables = [
        _table(("First token, s", LLAMA, SDCPD, "Ratio", *CERTAINTY), race),
        _table(("Sooner than the first question", LLAMA, SDCPD, *CERTAINTY), gains),
    ]
    return "\n\n".join([*(tables if race else ()), "\n".join(notes)])


def embeddings(results: Results) -> str:
    if "embeddings" not in results:
        return f"Embeddings were {NOT_MEASURED}."
    result, rows = results["embeddings"], []
    for case, by_server in result["cases"].items():
        rates = [_number(each["texts_per_second"], "{:.0f}") for each in by_server.values()]
        rows.append([case.capitalize(), *rates, *_certain(by_server[OURS.name]["ratio"], result)])
    return _table(("Texts a second", LLAMA, SDCPD, "Ratio", *CERTAINTY), rows)


def parts(results: Results) -> str:
    rows = []
    for part in PARTS:
        names = [PLAIN] * part.has_plain + [way.name for way in part.ways]
        uses_prompts = part.model not in (ENCODER, GENERATED) and part.name not in (
            "passes",
            *SEEING,
        )
        prompts = part.prompts.__name__.replace("_", " ") if uses_prompts else ""
        flags = f"`{part.flags}`" if part.flags else ""
        model = part.model.rpartition("/")[2]
        rows.append([f"`{part.name}`", model, ", ".join(names), prompts, flags])
    return _table(("Part", "Model", "Servers", "Prompts", "Flags of `sdcpd bench`"), rows, "---")


def servers(results: Results) -> str:
    ways = {way for each in WAYS.values() for way in each if way.program != SDCPD}
    rows = sorted([way.name, way.program, f"`{way.flags}`"] for way in ways)
    return _table(("Server", "Program", "Flags"), rows, "---")


BLOCKS = {
    block.__name__: block
    for block in (
        machine, decoding, prefill, by_task, speculation, passes, overhead, short, core, disk,
        families, cache, images, embeddings, parts, servers,
    )
}  # fmt: skip
