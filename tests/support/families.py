"""The settings and tensors of hybrids, mixtures of experts and windowed models, at any size.

Shapes are numpy's, outputs first. llama.cpp checks each against its own when it loads the file.
"""

from dataclasses import dataclass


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


def norms(size, *names):
    return {f"{name}.weight": (size,) for name in names}


def attention(s, head=None, queries=1, head_norms=True):
    head = head or s.head
    return {
        "attn_q.weight": (queries * s.heads * head, s.hidden),
        "attn_k.weight": (s.kv_heads * head, s.hidden),
        "attn_v.weight": (s.kv_heads * head, s.hidden),
        "attn_output.weight": (s.hidden, s.heads * head),
    } | (norms(head, "attn_q_norm", "attn_k_norm") if head_norms else {})


def feed_forward(s, inner, suffix="", count=()):
    return {
        f"ffn_gate{suffix}.weight": (*count, inner, s.hidden),
        f"ffn_up{suffix}.weight": (*count, inner, s.hidden),
        f"ffn_down{suffix}.weight": (*count, s.hidden, inner),
    }


def experts(s):
    router = {"ffn_gate_inp.weight": (s.experts, s.hidden)}
    return router | feed_forward(s, s.expert_inner, "_exps", (s.experts,))


def expert_settings(s):
    return {
        "expert_count": s.experts,
        "expert_used_count": s.experts_used,
        "expert_feed_forward_length": s.expert_inner,
    }


def qwen35(s, vocabulary, has_experts=False, has_mtp=False):
    values = s.recurrent_heads * s.recurrent_head
    channels = values + 2 * s.recurrent_key_heads * s.recurrent_head
    delta_rule = {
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
    settings = {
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


def qwen3moe(s, vocabulary):
    layer = norms(s.hidden, "attn_norm", "ffn_norm") | attention(s) | experts(s)
    return expert_settings(s), [layer] * s.layers, norms(s.hidden, "output_norm")


def gpt_oss(s, vocabulary):
    layer = norms(s.hidden, "attn_norm", "post_attention_norm") | attention(s, head_norms=False)
    layer |= experts(s) | {"attn_sinks.weight": (s.heads,), "attn_output.bias": (s.hidden,)}
    layer |= {name.replace("weight", "bias"): shape[:-1] for name, shape in experts(s).items()}
    settings = expert_settings(s) | {
        "attention.sliding_window": s.window,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4.0,
        "rope.scaling.original_context_length": 512,
    }
    return settings, [layer] * s.layers, norms(s.hidden, "output_norm")


def gemma4(s, vocabulary):
    is_windowed = [(n + 1) % s.global_every > 0 for n in range(s.layers)]
    rest = norms(
        s.hidden, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"
    )
    rest |= {"inp_gate.weight": (s.per_layer, s.hidden), "proj.weight": (s.hidden, s.per_layer)}
    rest |= {"layer_output_scale.weight": (1,)}
    inner = [s.inner * (1 + (n >= s.layers - s.shared_layers)) for n in range(s.layers)]
    layers = [
        rest | attention(s, s.head if windowed else 2 * s.head) | feed_forward(s, width)
        for windowed, width in zip(is_windowed, inner, strict=True)
    ]
    settings = {
        "feed_forward_length": inner,
        "attention.sliding_window": s.window,
        "attention.sliding_window_pattern": is_windowed,
        "attention.shared_kv_layers": s.shared_layers,
        "embedding_length_per_layer_input": s.per_layer,
        "final_logit_softcapping": 30.0,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: 2 * s.head, f"{key}_swa": s.head}
    others = norms(s.hidden, "output_norm") | norms(s.per_layer, "per_layer_proj_norm")
    others |= {
        "rope_freqs.weight": (s.head,),
        "per_layer_token_embd.weight": (vocabulary, s.layers * s.per_layer),
        "per_layer_model_proj.weight": (s.layers * s.per_layer, s.hidden),
    }
    return settings, layers, others


def lfm2(s, vocabulary, has_window=False):
    convolution = {
        "shortconv.conv.weight": (s.hidden, 3),
        "shortconv.in_proj.weight": (3 * s.hidden, s.hidden),
        "shortconv.out_proj.weight": (s.hidden, s.hidden),
    }
    kv_heads = [s.kv_heads * (n % 3 == 2) for n in range(s.layers)]
    rest = norms(s.hidden, "attn_norm", "ffn_norm") | feed_forward(s, s.inner)
    layers = [rest | (attention(s) if count else convolution) for count in kv_heads]
    settings = {"shortconv.l_cache": 3, "attention.head_count_kv": kv_heads}
    settings |= {"attention.sliding_window": s.window} if has_window else {}
    return settings, layers, norms(s.hidden, "token_embd_norm")


def plamo2(s, vocabulary):
    heads, state, rank = s.recurrent_heads, s.recurrent_head, 64
    inner = heads * s.recurrent_head
    scan = {
        "ssm_in.weight": (2 * inner, s.hidden),
        "ssm_conv1d.weight": (inner, 4),
        "ssm_x.weight": (rank + 2 * state, inner),
        "ssm_dt.weight": (heads, rank),
        "ssm_out.weight": (s.hidden, inner),
        "ssm_dt_norm": (rank,),
    }
    scan |= dict.fromkeys(("ssm_dt.bias", "ssm_a", "ssm_d"), (heads,))
    scan |= dict.fromkeys(("ssm_b_norm", "ssm_c_norm"), (state,))
    attending = {
        "attn_qkv.weight": ((s.heads + 2 * s.kv_heads) * s.head, s.hidden),
        "attn_q_norm.weight": (s.heads, s.head),
        "attn_k_norm.weight": (s.kv_heads, s.head),
        "attn_output.weight": (s.hidden, s.heads * s.head),
    }
    rest = norms(s.hidden, "attn_norm", "ffn_norm")
    rest |= dict.fromkeys(("post_attention_norm", "post_ffw_norm"), (s.hidden,))
    rest |= {"ffn_up.weight": (2 * s.inner, s.hidden), "ffn_down.weight": (s.hidden, s.inner)}
    kv_heads = [s.kv_heads * (n % 2) for n in range(s.layers)]
    settings = {
        "attention.head_count_kv": kv_heads,
        "ssm.conv_kernel": 4,
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.time_step_rank": heads,
        "ssm.group_count": 0,
    }
    layers = [rest | (attending if count else scan) for count in kv_heads]
    return settings, layers, norms(s.hidden, "output_norm")


def indexer(s, heads):
    """Sparse attention's settings and tensors, by which it chooses the tokens that it reads."""
    settings = {"attention.indexer.head_count": heads, "attention.indexer.key_length": s.head}
    tensors = norms(s.head, "indexer.q_norm", "indexer.k_norm") | {
        "indexer.q_proj.weight": (heads * s.head, s.hidden),
        "indexer.k_proj.weight": (s.head, s.hidden),
    }
    return settings, tensors


def qwen4exp(s, vocabulary):
    streams, rank = 2, 32

    def mixer(name):
        return {
            f"{name}_norm.weight": (streams * s.hidden,),
            f"{name}_down.weight": (rank, streams * s.hidden),
            f"{name}_up.weight": (streams * s.hidden, rank),
        }

    settings, layers, _ = qwen35(s, vocabulary, has_experts=True)
    # With few heads many scores would be zero, and a tie may be broken either way.
    index_settings, index = indexer(s, heads=16)
    for n, layer in enumerate(layers):
        del layer["attn_norm.weight"], layer["post_attention_norm.weight"]
        layer |= index if n % 4 == 3 else {}
        for name in ("hc_attn", "hc_ffn"):
            layer |= mixer(name) | {f"{name}_inject.weight": (streams, streams * s.hidden)}
    settings |= index_settings | {
        "hyper_connection.count": streams,
        "hyper_connection.low_rank": rank,
        "attention.indexer.top_k": 32,
        "attention.compress_ratios": [4 * (n % 4 == 3) for n in range(s.layers)],
    }
    return settings, layers, mixer("output_hc")


def minimax_m3(s, vocabulary):
    settings, layer = indexer(s, s.kv_heads)
    layer |= norms(s.hidden, "attn_norm", "ffn_norm") | attention(s) | experts(s)
    layer |= feed_forward(s, s.expert_inner, "_shexp") | {"exp_probs_b.bias": (s.experts,)}
    settings |= expert_settings(s) | {
        "expert_shared_count": 1,
        "expert_gating_func": 2,
        "attention.indexer.top_k": 3,
        "attention.indexer.block_size": 8,
        "attention.indexer.local_blocks": 1,
    }
    return settings, [layer] * s.layers, norms(s.hidden, "output_norm")


# By llama.cpp's name for the architecture, and after a space the variant.
FAMILIES = {
    "qwen35": qwen35,
    "qwen35moe": lambda *arguments: qwen35(*arguments, has_experts=True),
    "qwen35 mtp": lambda *arguments: qwen35(*arguments, has_mtp=True),
    "qwen35moe mtp": lambda *arguments: qwen35(*arguments, has_experts=True, has_mtp=True),
    "qwen3moe": qwen3moe,
    "gpt-oss": gpt_oss,
    "gemma4": gemma4,
    "lfm2": lfm2,
    "lfm2 windowed": lambda *arguments: lfm2(*arguments, has_window=True),
    "plamo2": plamo2,
}
# Those that llama.cpp does not let us share a prefix in, nor save one.
LIMITED_FAMILIES = {"qwen4exp": qwen4exp, "minimax-m3": minimax_m3}
EVERY_FAMILY = FAMILIES | LIMITED_FAMILIES


def describe(writer, family, s, vocabulary, context=2048):
    """Writes the settings, and returns the tensors' shapes, but for the embedding and output."""
    own, layers, others = EVERY_FAMILY[family](s, vocabulary)
    settings = {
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
    adders = {int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in (settings | own).items():
        adders.get(type(value), writer.add_array)(f"{writer.arch}.{key}", value)
    return others | {
        f"blk.{n}.{name}": shape for n, layer in enumerate(layers) for name, shape in layer.items()
    }
