"""Generated projectors, on our kernels and on llama.cpp's."""

import logging
import re
import subprocess
import sys
from io import BytesIO, StringIO

import numpy as np
import psutil
import pytest
from PIL import Image

from sdcpd.engine.kernels.binary import supported_variants
from sdcpd.engine.kernels.choice import KernelPath
from sdcpd.engine.kernels.native import Type
from sdcpd.engine.projector import Projector
from sdcpd.errors import UserError
from sdcpd.generated.projectors import biased, write_projector
from sdcpd.processes.image_wire import Pixels, Tile
from tests.support.real_engine import attach, in_new_process
from tests.support.seeing_models import SEEING_FAMILIES, Tower, picture, write_seeing_model
from tests.support.tiny_gguf import HIDDEN, write_gguf

FAMILIES = "idefics3", "qwen35", "gemma3", "gemma4"
GGMLS = KernelPath(None)
# Like the large towers, its heads and its inner width are no multiple of 32.
ODD_TOWER = Tower(layers=3, heads=4, head=72, inner=304)
# How far our rows may be from llama.cpp's, which rounds to the weights' type before each product.
ERRORS = {Type.F16: 3e-3, Type.BF16: 3e-2, Type.Q8_0: 5e-2}


def pixels(width, height, seed=0):
    return Pixels(width, height, Image.open(BytesIO(picture(width, height, seed))).tobytes())


def tiles_of(parts):
    return [part for part in parts if isinstance(part, Tile)]


def rows_of(projector, given):
    image = projector.open(given)
    rows = np.concatenate([image.encode(index) for index in range(len(tiles_of(image.parts)))])
    image.close()
    return rows


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return {name: write_seeing_model(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


@pytest.fixture
def load(files):
    loaded = []

    def load(family, max_tokens=None):
        model, path = files[family]
        loaded.append(Projector(path, model, GGMLS, False, 1, max_tokens))
        return loaded[-1]

    yield load
    for projector in loaded:
        projector.close()


def compare_with_ggml(cases):
    kernels, photo = attach("auto"), pixels(100, 70)
    logging.basicConfig(stream=(log := StringIO()), level=logging.DEBUG)
    for name, model, path, error in cases:
        theirs = rows_of(Projector(path, model, GGMLS, False, 1, None), photo)
        projector = Projector(path, model, kernels, False, 1, None)
        ours = rows_of(projector, photo)
        assert 0 < np.linalg.norm(ours - theirs) < error * np.linalg.norm(theirs), name
        # Any graph has three splits or more. A turn for ggml in each layer would add six.
        assert int(re.findall(r"graph splits = (\d+)", log.getvalue())[-1]) <= 8, name

        shares = []

        def share_of(threads, shares=shares):
            shares.append(threads - len(shares) % 2)
            return shares[-1]

        projector = Projector(path, model, kernels, False, 3, None, share_of)
        rows_of(projector, pixels(50, 200, seed=1))
        for threads in (2, 3):
            projector.use_threads(threads)
            shares.clear()
            assert np.array_equal(rows_of(projector, photo), ours), name
            # The last layer's result may have been given another name.
            assert len(shares) >= ODD_TOWER.layers - 1, name
    assert not kernels.ours.declined


@pytest.mark.skipif(not supported_variants(), reason="our kernels do not run here")
def test_our_kernels_run_the_layers_and_give_ggmls_rows_whatever_the_threads(tmp_path):
    cases = []
    for family, kind in (
        *((name, Type.F16) for name in FAMILIES),
        *zip(FAMILIES, [*ERRORS][1:], strict=False),
    ):
        name = f"{family} in {kind.name}"
        cases.append(
            (name, *write_seeing_model(tmp_path / name, family, ODD_TOWER, kind), ERRORS[kind])
        )
    in_new_process(compare_with_ggml, cases)


@pytest.mark.parametrize(
    ("family", "tiles", "num_tokens"),
    [
        ("idefics3", [Tile(16)] * 5, 13),
        ("qwen35", [Tile(24, columns=6)], 2),
        ("gemma3", [Tile(64, is_causal=False)], 2),
        ("gemma4", [Tile(77, is_causal=False)], 2),
    ],
)
def test_a_layout_has_the_tiles_and_their_boundaries(load, family, tiles, num_tokens):
    parts = load(family).lay_out(96, 66)
    assert (tiles_of(parts), len(parts)) == (tiles, len(tiles) + num_tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_picture_of_any_shape_is_encoded_as_laid_out_or_is_refused_at_once(load, family):
    projector = load(family, max_tokens=80)
    for size in ((1, 1), (2, 99), (1, 200), (200, 1), (900, 700)):
        parts = projector.lay_out(*size)
        assert projector.open(pixels(*size)).parts == parts
        num_rows = sum(tile.num_rows for tile in tiles_of(parts))
        assert rows_of(projector, pixels(*size)).shape == (num_rows, projector.row_width)
    for size in ((1, 8000), (201, 1), (0, 0)):
        with pytest.raises(ValueError, match="too thin"):
            projector.lay_out(*size)
    with pytest.raises(ValueError, match="3 bytes are not an image of 2 x 2"):
        projector.open(Pixels(2, 2, b"rgb"))


@pytest.mark.parametrize(("family", "most"), [("qwen35", 100), ("qwen35", 4), ("gemma4", 40)])
def test_the_limit_on_tokens_holds_even_below_a_projectors_own_least(load, family, most):
    (tile,) = tiles_of(load(family, most).lay_out(4032, 3024))
    assert most / 2 <= tile.num_rows <= most


def sensenova(t, width):
    """Its rows' columns and lines count from 0, and not from where the image starts."""
    settings = {"vision.image_min_pixels": 1 << 12, "vision.image_max_pixels": 1 << 20}
    tensors = biased("v.patch_embd", t.hidden, 3, t.patch, t.patch)
    tensors |= biased("mm.0", width, t.hidden, t.merge, t.merge)
    return settings | {"projector_type": "sensenova_u1"}, [], tensors


def test_a_projector_that_does_not_fit_is_refused_with_the_cause(files, tmp_path):
    model, path = files["qwen35"]
    family = SEEING_FAMILIES["idefics3"].projector
    (cut := tmp_path / "cut.gguf").write_bytes(path.read_bytes()[:200])
    for projector, model_path, cause in (
        (write_projector(tmp_path / "wide.gguf", family, Tower(), 2 * HIDDEN), model, "mismatch"),
        (files["idefics3"][1], write_gguf(tmp_path / "text.gguf", "llama"), "vocabulary lacks"),
        (write_projector(tmp_path / "u1.gguf", sensenova, Tower(0), HIDDEN), model, "positions of"),
        (cut, model, "cannot load .*cut.gguf as the projector of qwen35.gguf"),
    ):
        with pytest.raises(UserError, match=cause):
            Projector(projector, model_path, GGMLS, False, 1, None)


@pytest.mark.parametrize("module", ["sdcpd.worker.main", "sdcpd.encoder.main"])
def test_a_worker_for_text_does_not_load_mtmd(module):
    check = (
        f"import sys, {module}, sdcpd.engine.llama; sys.exit('llama_cpp.mtmd_cpp' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def growth_by_first_tile(model, path):
    projector = Projector(path, model, attach("auto"), False, 1, None)
    image, before = projector.open(pixels(8, 8)), psutil.Process().memory_info().rss
    image.encode(0)
    return psutil.Process().memory_info().rss - before


@pytest.mark.skipif(sys.platform != "linux", reason="other systems take freed pages when they wish")
@pytest.mark.skipif(not supported_variants(), reason="our kernels do not run here")
def test_weights_are_held_once_after_they_are_packed(tmp_path):
    # Its layers are about half of it, and the matrices that merge their patches the rest.
    model, path = write_seeing_model(tmp_path, "qwen35", Tower(heads=8, head=64, inner=1024))
    assert in_new_process(growth_by_first_tile, model, path) < 0.3 * path.stat().st_size
