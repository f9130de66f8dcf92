"""Names everything that a model's KV depends on, besides the tokens.

Saved KV is loaded only by a worker with the same fingerprint. Leaving something out of it therefore
gives wrong text without any error, while putting too much in costs only a prefill.
"""

from hashlib import sha256

from sdcpd.engine.devices import gpu_names
from sdcpd.engine.kernels.choice import KernelPath
from sdcpd.engine.library import build_description
from sdcpd.planning.layout import CONTEXT_STEP
from sdcpd.planning.placement import ModelPlacement
from sdcpd.processes.environment import llama_cpp_variables
from sdcpd.protocol.codec import encode

# Raise this with any change to how `engine/llama.py` sets up a context that alters the values or
# the layout of KV, such as its choice of attention.
ENGINE_REVISION = 2


def kv_fingerprint(model: ModelPlacement, kernels: KernelPath, context: int) -> bytes:
    depends_on = [
        ENGINE_REVISION,
        model.file.digest,
        build_description(),
        gpu_names(),
        kernels.digest,
        kernels.does_all_sums,
        kernels.may_repack,
        model.gpu_layers,
        model.cpu_expert_layers,
        model.kv_type,
        model.window_only,
        model.image_rows > 0,  # The saved KV of a model that sees lists its images.
        _has_long_rope(model, context),
        llama_cpp_variables(),
    ]
    return sha256(encode(depends_on)).digest()


def _has_long_rope(model: ModelPlacement, context: int) -> bool:
    """Says whether LongRoPE uses its second set of factors, which llama.cpp picks by context."""
    limit = model.file.short_rope_context
    rounded_up = -(-context // CONTEXT_STEP) * CONTEXT_STEP
    return limit is not None and rounded_up > limit
