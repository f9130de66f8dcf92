"""The settings and tensors of a dense model, a mixture of experts and a hybrid, at any size.

Shapes are numpy's, outputs first. llama.cpp checks each against its own when it loads the file.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gguf import GGUFWriter

Shapes = dict[str, tuple[int, ...]]
Settings = dict[str, Any]
# A family's own settings, the tensors of each layer, and those outside the layers.
Description = tuple[Settings, list[Shapes], Shapes]


@dataclass(frozen=True)
class Sizes:
    layers: int = 6
    hidden: int = 128
    inner: int = 256
    heads: int = 2
    kv_heads: int = 1
    head: int = 64
    window: int = 32
    experts: int = 8
    experts_used: int = 2
    expert_inner: int = 64
    recurrent_heads: int = 4
    recurrent_key_heads: int = 2
    recurrent_head: int = 32
    # Gemma 4's: every so many layers one has no window, and the last ones have no KV of their own.
    global_every: int = 2
    shared_layers: int = 2
    per_layer: int = 32


def norms(size: int, *names: str) -> Shapes:
    return {f"{name}.weight": (size,) for name in names}


def attention(
    s: Sizes, head: int | None = None, queries: int = 1, head_norms: bool = True
) -> Shapes:
    head = head or s.head
    return {
        "attn_q.weight": (queries * s.heads * head, s.hidden),
        "attn_k.weight": (s.kv_heads * head, s.hidden),
        "attn_v.weight": (s.kv_heads * head, s.hidden),
        "attn_output.weight": (s.hidden, s.heads * head),
    } | (norms(head, "attn_q_norm", "attn_k_norm") if head_norms else {})


def feed_forward(s: Sizes, inner: int, suffix: str = "", count: tuple[int, ...] = ()) -> Shapes:
    return {
        f"ffn_gate{suffix}.weight": (*count, inner, s.hidden),
        f"ffn_up{suffix}.weight": (*count, inner, s.hidden),
        f"ffn_down{suffix}.weight": (*count, s.hidden, inner),
    }


def experts(s: Sizes) -> Shapes:
    router: Shapes = {"ffn_gate_inp.weight": (s.experts, s.hidden)}
    return router | feed_forward(s, s.expert_inner, "_exps", (s.experts,))


def expert_settings(s: Sizes) -> Settings:
    return {
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_feed_forward_length": s.expert_inner,
    }


def qwen35(
    s: Sizes, vocabulary: int, has_experts: bool = False, has_mtp: bool = False
) -> Description:
    values = s.recurrent_heads * s.recurrent_head
    channels = values + 2 * s.recurrent_key_heads * s.recurrent_head
    delta_rule: Shapes = {
        "attn_qkv.weight": (channels, s.hidden),
        "attn_gate.weight": (values, s.hidden),
        "ssm_conv1d.weight": (channels, 4),
        "ssm_dt.bias": (s.recurrent_heads,),
        "ssm_a": (s.recurrent_heads,),
        "ssm_beta.weight": (s.recurrent_heads, s.hidden),
        "ssm_alpha.weight": (s.recurrent_heads, s.hidden),
        "ssm_norm.weight": (s.recurrent_head,),
        "ssm_out.weight": (s.hidden, values),
    }
    settings: Settings = {
        "rope.dimension_count": s.head // 4,
        "rope.dimension_sections": [s.head // 8 - 2 * (s.head // 24), *[s.head // 24] * 2, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": values,
        "ssm.state_size": s.recurrent_head,
        "ssm.time_step_rank": s.recurrent_heads,
        "ssm.group_count": s.recurrent_key_heads,
    }
    rest = norms(s.hidden, "attn_norm", "post_attention_norm")
    if has_experts:
        settings |= expert_settings(s) | {"expert_shared_feed_forward_length": s.expert_inner}
        rest |= experts(s) | feed_forward(s, s.expert_inner, "_shexp")
        rest |= norms(s.hidden, "ffn_gate_inp_shexp")
    else:
        rest |= feed_forward(s, s.inner)
    layers = [
        rest | (attention(s, queries=2) if n % 4 == 3 else delta_rule) for n in range(s.layers)
    ]
    if has_mtp:
        settings |= {"block_count": s.layers + 1, "nextn_predict_layers": 1}
        head = norms(s.hidden, "nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
        head |= {"nextn.eh_proj.weight": (s.hidden, 2 * s.hidden)}
        layers.append(rest | attention(s, queries=2) | head)
    return settings, layers, norms(s.hidden, "output_norm")


def qwen3moe(s: Sizes, vocabulary: int) -> Description:
    layer = norms(s.hidden, "attn_norm", "ffn_norm") | attention(s) | experts(s)
    return expert_settings(s), [layer] * s.layers, norms(s.hidden, "output_norm")


def llama(s: Sizes, vocabulary: int) -> Description:
    layer = norms(s.hidden, "attn_norm", "ffn_norm") | attention(s, head_norms=False)
    return {}, [layer | feed_forward(s, s.inner)] * s.layers, norms(s.hidden, "output_norm")


Family = Callable[[Sizes, int], Description]
# By llama.cpp's name for the architecture.
FAMILIES: dict[str, Family] = {"llama": llama, "qwen3moe": qwen3moe, "qwen35": qwen35}


def write_settings(writer: GGUFWriter, settings: Settings) -> None:
    """Writes each under the name of the file's architecture."""
    adders: dict[type, Callable[[str, Any], None]] = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in settings.items():
        adders[type(value)](f"{writer.arch}.{key}", value)


def describe(
    writer: GGUFWriter, family: Family, s: Sizes, vocabulary: int, context: int = 2048
) -> Shapes:
    """Writes the settings, and returns the tensors' shapes, but for the embedding and output."""
    own, layers, others = family(s, vocabulary)
    settings: Settings = {
        "block_count": s.layers,
        "context_length": context,
        "embedding_length": s.hidden,
        "feed_forward_length": s.inner,
        "attention.head_count": s.heads,
        "attention.head_count_kv": s.kv_heads,
        "attention.key_length": s.head,
        "attention.value_length": s.head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500_000.0,
    }
    write_settings(writer, settings | own)
    return others | {
        f"blk.{n}.{name}": shape for n, layer in enumerate(layers) for name, shape in layer.items()
    }
