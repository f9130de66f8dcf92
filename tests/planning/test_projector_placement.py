"""What a projector adds to a model's plan, at the sizes of real ones."""

import pytest
from msgspec.structs import replace

from sdcpd.config.settings import Config
from sdcpd.errors import UserError
from sdcpd.models.identity import ModelFile
from sdcpd.models.projector import ProjectorFacts, ProjectorFile
from sdcpd.planning import layout
from sdcpd.planning.layout import USEFUL_CONTEXT, lay_out
from sdcpd.planning.probing import GpuMemory
from sdcpd.planning.projector_placement import SIGHT_BYTES, place_projector

MIB = 1 << 20
GIB = 1 << 30
TARGET = ModelFile(
    *("big", "", b"", b"", 32_768, 32, 4 * GIB, 128 << 10),
    hidden_size=2816,
    feed_forward_size=11_264,
    layer_bytes=(128 * MIB,) * 32,
)
GEMMA_4 = ProjectorFacts(
    type="gemma4v",
    model_name="",
    text_width=2816,
    num_deepstack_layers=0,
    is_causal=False,
    tile_rows=1120,
    patches_per_row=9,
    scales_to_fit=True,
    patch_size=16,
    hidden_size=1152,
    feed_forward_size=4304,
)
CAUSAL = replace(GEMMA_4, is_causal=True)
FIXED = replace(GEMMA_4, tile_rows=256, scales_to_fit=False)


@pytest.fixture
def plan(monkeypatch):
    def plan(facts, memory_gib=64, gpu_gib=0, is_encoded_here=True, **settings):
        monkeypatch.setattr(layout, "has_gpu", lambda: gpu_gib > 0)
        config = Config(**settings)
        projector = facts and place_projector(config, ProjectorFile("eye", "", b"", GIB, (), facts))
        projector = projector and replace(projector, is_encoded_here=is_encoded_here)
        memory = int(memory_gib * GIB), 0, lambda: GpuMemory(gpu_gib * GIB, 24 * GIB)
        return lay_out(config, config.default_model, [TARGET], *memory, projector=projector)

    return plan


@pytest.mark.parametrize(
    ("facts", "image_tokens", "max_tokens", "image_rows"),
    [
        (CAUSAL, 0, None, 256),
        (CAUSAL, 2000, 2000, 256),
        (GEMMA_4, 0, 512, 512),
        (GEMMA_4, 1120, 1120, 1120),
        (GEMMA_4, 70, 70, 256),
        (FIXED, 0, None, 256),
        (FIXED, 2000, 2000, 256),
    ],
)
def test_a_pass_holds_a_whole_tile_only_if_it_must(
    plan, facts, image_tokens, max_tokens, image_rows
):
    planned = plan(facts, image_tokens=image_tokens)
    assert (planned.projector.max_tokens, planned.target.image_rows) == (max_tokens, image_rows)


def test_the_encoder_and_the_larger_pass_are_charged_where_they_run(plan):
    blind, usual, finer = plan(None), plan(GEMMA_4), plan(GEMMA_4, image_tokens=1120)
    assert blind.target.image_rows == 0
    assert blind.needed_bytes + GIB + SIGHT_BYTES < usual.needed_bytes < finer.needed_bytes
    elsewhere = plan(GEMMA_4, is_encoded_here=False)
    assert elsewhere.target == usual.target
    assert blind.needed_bytes < elsewhere.needed_bytes < blind.needed_bytes + GIB / 4


def test_a_found_projector_goes_before_the_model_or_a_useful_context_does(plan, caplog):
    seeing = plan(GEMMA_4, 9)
    assert seeing.projector and USEFUL_CONTEXT <= seeing.context < plan(None, 9).context
    for memory_gib in (7.5, 5.5):
        blind = plan(GEMMA_4, memory_gib)
        assert replace(blind, why_blind=None) == plan(None, memory_gib)
        assert "Memory is short" in blind.why_blind and blind.why_blind in caplog.text
    assert plan(GEMMA_4, 7.5, projector="eye.gguf").projector
    with pytest.raises(UserError, match="is free"):
        plan(GEMMA_4, 5.5, projector="eye.gguf")


def test_the_encoder_takes_only_the_room_that_the_target_leaves_on_a_gpu(plan):
    roomy, tight = plan(GEMMA_4, gpu_gib=12), plan(GEMMA_4, gpu_gib=9)
    assert roomy.projector.uses_gpu and not tight.projector.uses_gpu
    assert (roomy.target, roomy.context) == (tight.target, tight.context)
    assert roomy.gpu_bytes - tight.gpu_bytes == tight.needed_bytes - roomy.needed_bytes > GIB
    assert tight.gpu_charge + GIB < roomy.gpu_charge <= 12 * GIB
    assert not plan(GEMMA_4, gpu_gib=12, gpu_layers=0).projector.uses_gpu
