"""The settings and tensors of further families than the package generates for itself."""

from sdcpd.generated.families import (
    attention,
    expert_settings,
    experts,
    feed_forward,
    norms,
    qwen3moe,
    qwen35,
)

# So many of Qwen3-VL's first layers each add a further part of an image's row.
DEEPSTACK_LAYERS = 2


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


def qwen3vl(s, vocabulary):
    layer = norms(s.hidden, "attn_norm", "ffn_norm") | attention(s) | feed_forward(s, s.inner)
    across = s.head // 6
    settings = {
        "rope.dimension_sections": [s.head // 2 - 2 * across, across, across, 0],
        "n_deepstack_layers": DEEPSTACK_LAYERS,
    }
    return settings, [layer] * s.layers, norms(s.hidden, "output_norm")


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
EVERY_FAMILY = FAMILIES | LIMITED_FAMILIES | {"qwen3vl": qwen3vl}
