"""The suite for images, on a generated model and small photos, and with a second sdcpd as peer."""

import dataclasses
import io
import json
import sys

import pytest
from PIL import Image

from scripts.figures.tables import images as image_tables
from sdcpd.bench import images, photos
from sdcpd.bench.figures import figures_as_json
from sdcpd.bench.machine import Machine
from sdcpd.bench.measure import Workload, measure_chat
from sdcpd.bench.own_daemon import Setup
from sdcpd.errors import UserError
from tests.support.daemon import sdcpd

# Stands for llama-server, which is started three times. It notes its flags, and leads to a daemon.
RELAY = """
import asyncio, sys

async def copy(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()

async def relay(reader, writer):
    answers, requests = await asyncio.open_connection("127.0.0.1", DAEMON_PORT)
    await asyncio.gather(copy(reader, requests), copy(answers, writer))

async def main():
    open("flags", "w").write(" ".join(sys.argv))
    port = int(sys.argv[sys.argv.index("--port") + 1])
    await (await asyncio.start_server(relay, "127.0.0.1", port)).serve_forever()

asyncio.run(main())
"""


def test_a_photo_is_as_large_as_a_phones():
    file = photos.photo(0)
    with Image.open(io.BytesIO(file)) as photo:
        assert (photo.format, photo.size) == ("JPEG", (4032, 3024))
    assert 3e6 < len(file) < 5e6


@pytest.mark.slow
async def test_each_photo_is_new_to_both_servers_and_reaches_the_tables(
    tmp_path, seeing_model, seeing_daemon, monkeypatch
):
    firsts = []

    async def noting(server, case, messages, fields):
        if case in ("trial", images.FIRST):
            firsts.append((server.name, messages[0]["content"][0]["image_url"]["url"]))
        sample = await measure_chat(server, case, messages, fields)
        # The second trial of the peer is the one without flash attention.
        is_made_quick = case == "trial" and len(firsts) == 2
        return dataclasses.replace(sample, first_token_s=1e-6) if is_made_quick else sample

    monkeypatch.setattr(images, "measure_chat", noting)
    monkeypatch.setattr(images, "READING_S", 0)
    monkeypatch.setattr(photos, "SIZE", (192, 144))
    monkeypatch.setenv("SDCPD_OWN_DRAFTERS", "false")  # Fewer processes start sooner.
    script = f"#!{sys.executable}\nDAEMON_PORT = {seeing_daemon.port}\n{RELAY}"
    (program := tmp_path / "server").write_text(script)
    program.chmod(0o755)
    setup = Setup(tmp_path, str(seeing_model), llama_server=program)
    figures = await images.images(setup, Workload((), max_tokens=4, num_prompts=2))

    (projector,) = seeing_model.parent.glob("mmproj*")
    last_flags = (tmp_path / "flags").read_text()
    assert f"--mmproj {projector} -c 2048 -t 1 -np 1 -lm none -fa off" in last_flags
    assert [name for name, _ in firsts[2:4]] == ["sdcpd", "llama-server"]
    names, files = zip(*firsts[4:], strict=True)
    assert names == ("sdcpd", "llama-server", "llama-server", "sdcpd")
    assert firsts[0][1] != files[0] == files[1] != files[2] == files[3]
    assert figures["prompt tokens"] == figures["prompt tokens of llama-server"] > 80
    first, ours = (figures[f"{case} question: first token, s"] for case in ("first", "second"))
    theirs = figures["second question: first token of llama-server, s"]
    ratio = figures["second question: times sooner than llama-server"]
    gain = figures["second question: times sooner than the first"]
    assert ratio.pairs == 2 and ratio.value == pytest.approx(theirs.value / ours.value)
    assert gain.value == pytest.approx(first.value / ours.value)
    result = figures_as_json(figures) | {"machine": dataclasses.asdict(Machine("Abacus", 0))}
    tables = image_tables({"images-f16": json.loads(json.dumps(result))})
    assert (
        f"second question | {theirs.value:.2f} | {ours.value:.2f} | **{ratio.value:.2f}x**"
        in tables
    )
    assert f"**{gain.value:.1f}x**" in tables and "Q8_0 was not measured" in tables


async def test_a_model_that_does_not_see_is_refused(tmp_path, capitals_model):
    with pytest.raises(UserError, match="does not see"):
        await images.images(Setup(tmp_path, str(capitals_model)), Workload(()))


def test_flags_that_would_be_ignored_are_refused():
    assert "has its own" in sdcpd("bench", "--suite", "images", "--rewrite", status=2).stderr
