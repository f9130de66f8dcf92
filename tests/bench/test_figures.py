"""`make figures` needs the other servers and an hour. This keeps its tables in order."""

import dataclasses
import json
from pathlib import Path

from scripts.figures.parts import cut
from scripts.figures.tables import BLOCK, BLOCKS, write_pages
from sdcpd.bench.machine import Machine
from sdcpd.bench.measure import Sample
from sdcpd.bench.prompts import Prompt
from sdcpd.bench.report import compare, summarise

DOCS = Path(__file__).parents[2] / "docs"


def blocks_in(folder):
    return {block[2]: block[0] for block in BLOCK.finditer((folder / "performance.md").read_text())}


def save(folder, part, seconds):
    samples = [Sample(name, "qa", "", 61, 60, 30, s / 10, s) for name, s in seconds.items()] * 2
    result = {
        "summary": summarise(samples, list(seconds)),
        "comparisons": compare(samples, list(seconds)),
        "machine": Machine("Abacus", 0.02),
        "commit": "abc",
        "threads": 2,
    }
    (folder / f"{part}.json").write_text(json.dumps(result, default=dataclasses.asdict))


def test_the_page_has_every_table_and_the_flags_that_are_used(tmp_path):
    write_pages(tmp_path, DOCS, tmp_path)
    written, anew = blocks_in(DOCS), blocks_in(tmp_path)
    assert written.keys() == BLOCKS.keys()
    assert (written["parts"], written["servers"]) == (anew["parts"], anew["servers"])


def test_a_row_is_against_the_faster_peer_and_one_without_a_result_has_no_figure(tmp_path):
    save(tmp_path, "greedy", {"llama-ngram": 3, "ik-flash": 4, "ik-suffix": 5, "sdcpd": 2})
    save(tmp_path, "edits", {"llama-edits": 6, "ik": 4, "ik-edits": 2, "sdcpd": 1})
    write_pages(tmp_path, DOCS, tmp_path)
    blocks = blocks_in(tmp_path)
    for row in (
        "greedy | 20.0 | 15.0 | 30.0 | **1.50x** | 1.50 to 1.50 | 2 | 2.0% |",
        "Code edits | 10.0 | 30.0 | 60.0 | **2.00x** |",
        "plain decoding |  | 15.0\\* | 60.0 | **4.00x** |",
        "Q4_K_M |  |  |  | not measured |",
    ):
        assert row in blocks["decoding"]
    assert "Abacus with 2 threads, at commit abc" in blocks["machine"]
    assert "ik-suffix" in (tmp_path / "speed.svg").read_text()


def test_tasks_take_turns_and_a_long_prompt_keeps_its_ends():
    long = Prompt("rag", f"Start {'x' * 5000} end")
    first, second, third = cut([Prompt("qa", "One"), Prompt("qa", "Two"), long])
    assert (first.text, third.text) == ("One", "Two")
    assert second.text.startswith("Start") and second.text.endswith("end")
    assert len(second.text) < 1010
