"""The daemon from the wheels for 64-bit Arm, under qemu. `make test-arm` runs these."""

import contextlib
import functools
import os
import string
import subprocess
import sys
from pathlib import Path

import lmdb
import pytest
from gguf import GGMLQuantizationType as Type

from sdcpd.engine.kernels.binary import supported_variants
from tests.support import daemon as daemons
from tests.support.commit_logs import NextLog, num_accepted_drafts, num_accepted_from_model
from tests.support.daemon import BY_LOOKUP, BY_MODEL, Daemon, user_says
from tests.support.held_stream import HeldStream, processes
from tests.support.kernel_builds import ROOT
from tests.support.stock_images import (
    CHATS,
    TOLERANCE,
    fresh_process,
    reading_by,
    stock_reading,
    write_pair,
)
from tests.support.tiny_gguf import write_gguf

# With dot products, as in a Raspberry Pi 5; without, as in a Pi 4; and with all that qemu knows.
# There the usual ciphers for signed pointers, and long vectors, would only slow the emulator.
DOT_PRODUCTS, PLAIN = "cortex-a76", "cortex-a72"
NEWEST = "max,pauth-impdef=on,sve-default-vector-length=16"
CHAT = user_says("Name the three largest planets, and say how far each is from the sun.")
NUM_TOKENS = 120


@pytest.fixture(scope="module")
def arm_python(pytestconfig, tmp_path_factory):
    assert supported_variants(), "the text to expect comes from our kernels on this machine"
    root, wheels = tmp_path_factory.mktemp("arm"), pytestconfig.getoption("arm_wheels")
    script = ["sh", ROOT / "scripts/emulated-arm.sh", wheels, root]
    subprocess.run(script, env=os.environ | {"PYTHON": sys.executable}, check=True)
    return root / "usr/bin/python"


@pytest.fixture
def emulated(arm_python, tmp_path, monkeypatch):
    """Starts daemons on a kind of core."""
    # LMDB's locks are laid out for one architecture, so taking one from here would spoil them.
    monkeypatch.setattr(lmdb, "open", functools.partial(lmdb.open, lock=False))

    @contextlib.contextmanager
    def start(core, *models, **settings):
        monkeypatch.setattr(daemons, "COMMAND", (arm_python, "-P", "-m", "sdcpd"))
        settings |= {"QEMU_CPU": core, "models_dir": tmp_path / "store", "context": 512}
        with Daemon(tmp_path, *models, **settings) as daemon:
            daemon.wait_until_whole()
            yield daemon

    return start


def text_here(folder, model, max_tokens):
    with Daemon(folder, model, models_dir=folder / "store", drafts="") as daemon:
        return daemon.say(CHAT, max_tokens=max_tokens)


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    """A target, a coarser copy that drafts for it, and the target's text on this machine."""
    folder = tmp_path_factory.mktemp("generated")
    shape = {"alphabet": string.ascii_uppercase, "num_layers": 2}
    kinds = {"attn_q": Type.Q5_0, "ffn_up": Type.Q4_1, "attn_v": Type.F16}
    target = write_gguf(folder / "target.gguf", kinds=kinds, **shape)
    drafter = write_gguf(folder / "drafter.gguf", kind=Type.Q4_0, **shape)
    return target, drafter, text_here(folder, target, NUM_TOKENS)


def libraries_of(process):
    return {Path(each.path).name for each in process.memory_maps()}


def assert_runs_on(daemon, kernels, cpu_variant):
    (verifier,) = daemon.instances("verifier")
    assert verifier["kernels"].startswith(kernels)
    loaded = libraries_of(processes(daemon, "verifier")[0])
    assert [name for name in loaded if "ggml-cpu" in name] == [f"libggml-cpu-{cpu_variant}.so"]
    assert len([name for name in loaded if name.startswith("libgomp")]) == 1


@pytest.mark.parametrize(
    ("core", "variant", "cpu_variant"),
    [(DOT_PRODUCTS, "neon", "armv8.2_2"), (NEWEST, "i8mm", "armv8.6_1")],
    ids=["neon", "i8mm"],
)
def test_drafts_and_a_failover_give_this_machines_text(
    emulated, generated, core, variant, cpu_variant
):
    target, drafter, expected = generated
    with emulated(core, target, drafter, kernels=variant, threads=2) as daemon:
        assert_runs_on(daemon, f"sdcpd {variant}", cpu_variant)
        log = NextLog(daemon)
        assert daemon.say(CHAT, max_tokens=NUM_TOKENS, extra=BY_MODEL) == expected
        assert num_accepted_from_model(log.records()) > 0

        stream = HeldStream(daemon, CHAT, expected, max_tokens=NUM_TOKENS)
        stream.verifier.kill()
        stream.assert_ends_unchanged()
        assert daemon.status()["sessions"]["failovers"] == 1


def test_a_core_without_dot_products_is_served_by_llama_cpps_plain_code(emulated, generated):
    target, _, expected = generated
    with emulated(PLAIN, target) as daemon:
        assert_runs_on(daemon, "llama.cpp (ours need", "armv8.0_1")
        # These kernels round in their own way, so only the start is sure to be the same.
        assert daemon.say(CHAT, max_tokens=4) == expected[:4]


@pytest.mark.parametrize(
    ("family", "core", "variant"),
    [("idefics3", DOT_PRODUCTS, "neon"), ("qwen3vl", NEWEST, "i8mm"), ("gemma4", NEWEST, "i8mm")],
)
def test_images_give_mtmds_logprobs_on_this_machine(emulated, tmp_path, family, core, variant):
    pair, chat = write_pair(tmp_path / family, family), CHATS["two images"]
    with emulated(core, pair[0], kernels=variant, drafts="") as daemon:
        ours = reading_by(daemon, chat)
    with fresh_process() as process:
        expected = process.submit(stock_reading, pair, chat, ours.text).result()
    assert ours.distance(expected) < TOLERANCE


def test_a_real_model_gives_this_machines_text(emulated, model_135m, tmp_path_factory):
    expected = text_here(tmp_path_factory.mktemp("here"), model_135m, 16)
    prediction = {"type": "content", "content": expected}
    with emulated(NEWEST, model_135m, kernels="i8mm", drafts="") as daemon:
        log = NextLog(daemon)
        text = daemon.say(CHAT, max_tokens=16, prediction=prediction, extra=BY_LOOKUP)
        assert text == expected and num_accepted_drafts(log.records()) > 0
