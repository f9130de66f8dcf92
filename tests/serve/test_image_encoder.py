"""An image encoder's client, queue, supervisor and process together, on generated projectors."""

import asyncio
import contextlib
import dataclasses
import os
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from gguf import GGUFReader
from msgspec.structs import replace

from sdcpd.api.answers import image_encoder_client
from sdcpd.api.answers.encoder_queue import MAX_DEATHS, CallQueue
from sdcpd.api_errors import ApiError
from sdcpd.config.settings import Config
from sdcpd.encoder.image_service import ImageService, rows_fingerprint
from sdcpd.engine.kernels.choice import KernelPath
from sdcpd.errors import GpuUnavailable
from sdcpd.models.held_file import HeldFile
from sdcpd.models.pairing import pair
from sdcpd.models.store import ModelStore
from sdcpd.planning.image_encoder_plan import ImageEncoderPlan, plan_image_encoder
from sdcpd.planning.probing import has_gpu
from sdcpd.planning.projector_placement import place_projector
from sdcpd.processes.core_share import CoreShare
from sdcpd.processes.image_encoder_wire import EncodeTile, LayOut
from sdcpd.processes.image_wire import Pixels, Tile
from sdcpd.serve.encoders import supervisor
from sdcpd.serve.encoders.images import ImageEncoderSupervisor
from tests.support.fragile_image_encoder import FATAL_WIDTH
from tests.support.real_engine import in_new_process
from tests.support.seeing_models import SEEING_FAMILIES, write_seeing_model

pytestmark = pytest.mark.slow
# The generated SmolVLM makes so many tiles of a square picture.
NUM_TILES = 5


def plan_for(folder, family="idefics3", cores=None, damage=None, **settings):
    model, projector = write_seeing_model(folder, family, num_layers=6)
    if damage:
        damage(projector)
    config, store = Config(threads=1, **settings), ModelStore(folder)
    placement = place_projector(config, store.identify_projector(pair(model, "auto").path))
    descriptor = (cores or CoreShare()).descriptor
    return plan_image_encoder(
        config, "seer", store.identify_file(model, "m"), placement, descriptor
    )


@contextlib.asynccontextmanager
async def running(plan, has_streams=lambda: False):
    with (
        contextlib.closing(HeldFile(plan.target)) as target,
        contextlib.closing(HeldFile(plan.projector.file)) as projector,
    ):
        cores = CoreShare(plan.core_share)
        keeper = ImageEncoderSupervisor(plan, target.current, projector.current, cores, has_streams)
        task = asyncio.create_task(keeper.serve())
        try:
            yield keeper
        finally:
            await keeper.stop(0)
            await task


def pixels_of(seed, side=64):
    return Pixels(side, side, np.random.default_rng(seed).bytes(3 * side * side))


async def encode(client, seed, side=64, decoded=None):
    async def pixels():
        if decoded is not None:
            decoded.append(seed)
        return pixels_of(seed, side)

    async with client.opened(bytes([seed]), pixels) as encode_tile:
        return [await encode_tile(index) for index in range(NUM_TILES)]


@pytest.fixture
def sent(monkeypatch):
    """The calls that have gone to the worker. `before` has what to do ahead of the nth."""

    class Sent(list):
        def __init__(self):
            self.before = {}

    def noted(queue):
        sent.before.pop(len(sent), lambda: None)()
        sent.extend(calls := take(queue))
        return calls

    sent, take = Sent(), CallQueue.take
    monkeypatch.setattr(CallQueue, "take", noted)
    return sent


async def test_images_take_turns_by_tiles_and_only_two_are_open(tmp_path, sent, monkeypatch):
    async with running(plan_for(tmp_path)) as keeper:
        client = keeper.client
        alone = [await encode(client, seed) for seed in range(3)]
        assert len({tile.rows for tiles in alone for tile in tiles}) == 3 * NUM_TILES

        sent.clear()
        decoded, layouts = [], []
        sent.before[2] = lambda: layouts.append(asyncio.create_task(client.lay_out(64, 64)))
        together = await asyncio.gather(*(encode(client, n, decoded=decoded) for n in range(3)))
        assert together == alone and decoded == [0, 1, 2]
        assert sent.pop(3) == LayOut(64, 64)
        assert [call.key[0] for call in sent] == [0, 1] * NUM_TILES + [2] * NUM_TILES

        sent.clear()
        layout = await client.lay_out(64, 64)
        assert layout == await layouts[0] and not sent
        sizes = [4 * p.num_rows * layout.row_width for p in layout.parts if isinstance(p, Tile)]
        assert [(len(t.rows), t.fingerprint) for t in alone[0]] == [
            (size, layout.fingerprint) for size in sizes
        ]

        leaving = asyncio.create_task(encode(client, 0))
        sent.before[1] = leaving.cancel
        await asyncio.wait([leaving])
        assert await encode(client, 1) == alone[1]
        assert [call.key[0] for call in sent] == [0, 0] + [1] * NUM_TILES

        monkeypatch.setattr(image_encoder_client, "MAX_WAITING_IMAGES", 1)
        calls = (encode(client, seed) for seed in (0, 1, 2, 3))
        *served, refused = await asyncio.gather(*calls, return_exceptions=True)
        assert served == alone and refused.status == 429
        with pytest.raises(ApiError, match="too thin") as refusal:
            await client.lay_out(1, 5000)
        assert refusal.value.status == 400 and keeper.num_restarts == 0
    with pytest.raises(ApiError, match="seer is not running"):
        await encode(client, 0)


async def test_no_death_loses_an_image_but_the_one_that_causes_it(
    tmp_path, sent, monkeypatch, importable_tests
):
    def launch(plan):
        return dataclasses.replace(usual_launch(plan), module="tests.support.fragile_image_encoder")

    usual_launch = ImageEncoderPlan.launch
    monkeypatch.setattr(ImageEncoderPlan, "launch", launch)
    monkeypatch.setattr(supervisor, "FROZEN_S", 1)
    plan = plan_for(tmp_path)
    async with running(plan) as keeper:
        expected = await encode(keeper.client, 0)
        # Later workers load the projector that the daemon has kept open.
        os.unlink(plan.projector.file.path)
        assert await encode(keeper.client, 0) == expected and keeper.num_restarts == 1

        sent.clear()
        decoded = []
        sent.before[1] = lambda: os.kill(keeper.pid, signal.SIGKILL)
        sent.before[5] = lambda: os.kill(keeper.pid, signal.SIGSTOP)
        assert await encode(keeper.client, 0, decoded=decoded) == expected
        assert keeper.num_restarts == 3 and decoded == [0, 0, 0]

        calls = encode(keeper.client, 1, FATAL_WIDTH), encode(keeper.client, 0)
        fatal, innocent = await asyncio.gather(*calls, return_exceptions=True)
        assert fatal.status == 400 and "signal 6" in str(fatal)
        assert innocent == expected and keeper.num_restarts == 3 + MAX_DEATHS


async def test_it_counts_as_a_busy_model_only_beside_its_models_answers(tmp_path, sent):
    cores, shares, streams = CoreShare(), [], []
    async with running(plan_for(tmp_path, cores=cores), lambda: bool(streams)) as keeper:
        sent.before = dict.fromkeys((0, NUM_TILES), lambda: shares.append(cores.of(8)))
        keeper._cores.set_busy_models(1)
        await encode(keeper.client, 0)
        streams.append("an answer")
        await encode(keeper.client, 0)
        assert [*shares, cores.of(8)] == [8, 4, 8]


async def test_an_encoder_that_finds_no_gpu_goes_on_on_the_cpu(tmp_path):
    if await asyncio.to_thread(has_gpu):
        pytest.skip("this machine has a GPU")
    plan = plan_for(tmp_path)
    async with running(replace(plan, projector=replace(plan.projector, uses_gpu=True))) as keeper:
        assert len(await encode(keeper.client, 0)) == NUM_TILES
        assert not keeper.plan.projector.uses_gpu


def test_rows_that_are_not_numbers_are_an_error_on_the_cpu_and_a_reason_to_leave_a_gpu(tmp_path):
    def spoil(path):
        tensors = {tensor.name: tensor for tensor in GGUFReader(path, "r+").tensors}
        tensors["mm.model.fc.weight"].data[0] = np.nan

    plan = plan_for(tmp_path, damage=spoil, kernels="off")
    service, call = ImageService(plan), EncodeTile(b"", 0, pixels_of(0), frozenset([b""]))
    refusal = service.answer(call).refusal
    assert (refusal.status, refusal.code) == (500, "damaged_weights")
    service._plan = replace(plan, projector=replace(plan.projector, uses_gpu=True))
    with pytest.raises(GpuUnavailable):
        service.answer(call)


@pytest.mark.parametrize("family", [name for name in SEEING_FAMILIES if "mtp" not in name])
@pytest.mark.parametrize("image_tokens", [0, 40])
def test_what_is_planned_from_the_header_is_what_llama_cpp_does(tmp_path, family, image_tokens):
    plan = plan_for(tmp_path, family, kernels="off", image_tokens=image_tokens)
    facts = plan.projector.file.facts
    layout = ImageService(plan).answer(LayOut(1100, 1100)).layout
    tiles = [part for part in layout.parts if isinstance(part, Tile)]
    most = plan.projector.tile_rows
    assert 0.85 * most < max(tile.num_rows for tile in tiles) <= most
    assert {tile.is_causal for tile in tiles} == {facts.is_causal}
    assert layout.row_width == facts.text_width * (1 + facts.num_deepstack_layers)


def test_the_fingerprint_moves_with_whatever_changes_the_rows(tmp_path, monkeypatch):
    plan, theirs = plan_for(tmp_path), KernelPath(None)
    placed = plan.projector
    plans = [
        plan,
        replace(plan, target=replace(plan.target, tokenizer_digest=b"other")),
        replace(plan, projector=replace(placed, max_tokens=64)),
        replace(plan, projector=replace(placed, uses_gpu=True)),
        replace(plan, projector=replace(placed, file=replace(placed.file, digest=b"other"))),
    ]
    prints = [rows_fingerprint(each, theirs) for each in plans]
    assert rows_fingerprint(replace(plan, threads=7, name="other"), theirs) == prints[0]
    monkeypatch.setattr("sdcpd.encoder.image_service.version", lambda name: "99")
    prints.append(rows_fingerprint(plan, theirs))
    monkeypatch.setattr(KernelPath, "digest", b"ours")
    prints.append(rows_fingerprint(plan, theirs))
    assert len(set(prints)) == len(prints)


def encode_small_pictures_after_a_large_one(plan):
    from sdcpd.engine.projector import Projector

    paths = Path(plan.projector.file.path), Path(plan.target.path)
    projector = Projector(*paths, KernelPath(None), False, 1, None)
    for _ in range(2):
        projector.open(Pixels(1500, 1000, b"\xff" * 3 * 1500 * 1000)).close()
    for side in (32, 48, 64, 100, 128, 160):
        with contextlib.closing(projector.open(Pixels(side, side, b"\xff" * 3 * side**2))) as image:
            yield image.encode(0)


def all_are_finite(plan):
    return all(np.isfinite(rows).all() for rows in encode_small_pictures_after_a_large_one(plan))


def test_pixtrals_rows_hold_nothing_of_an_earlier_picture(tmp_path):
    plan = plan_for(tmp_path, "pixtral")
    with mock.patch.dict(os.environ, plan.launch().environment):
        assert in_new_process(all_are_finite, plan)
