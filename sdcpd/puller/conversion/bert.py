"""What a BERT checkpoint becomes in a GGUF file: an embedding model, or a reranker."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, PoolingType

from sdcpd.models.checkpoint_files import POOLING_FOLDER
from sdcpd.models.identity import USUAL_CONTEXT_KEY
from sdcpd.puller.conversion.bert_vocabulary import BertVocabulary
from sdcpd.puller.conversion.checkpoint import StoredTensor, read_json, read_text
from sdcpd.puller.conversion.recipe import (
    MAX_LAYERS,
    Recipe,
    cannot_convert,
    missing_tensor,
    unknown_tensor,
)

_POOLINGS = {
    "mean": PoolingType.MEAN,
    "mean_tokens": PoolingType.MEAN,
    "cls": PoolingType.CLS,
    "cls_token": PoolingType.CLS,
    "lasttoken": PoolingType.LAST,
}
# llama.cpp computes GELU's approximation by tanh, which is within 0.0005 of the exact function.
_ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh")

# These map names in the checkpoint to names in the GGUF file. Only tables have no bias.
_TABLES = {
    "embeddings.word_embeddings": "token_embd",
    "embeddings.position_embeddings": "position_embd",
    "embeddings.token_type_embeddings": "token_types",
}
_LAYER = {
    "attention.self.query": "attn_q",
    "attention.self.key": "attn_k",
    "attention.self.value": "attn_v",
    "attention.output.dense": "attn_output",
    "attention.output.LayerNorm": "attn_output_norm",
    "intermediate.dense": "ffn_up",
    "output.dense": "ffn_down",
    "output.LayerNorm": "layer_output_norm",
}
_HEAD = {"pooler.dense": "cls", "classifier": "cls.output"}


class Bert(Recipe):
    """The Recipe for BERT. It refuses a model that llama.cpp would not compute as transformers."""

    architecture = "bert"

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._config = config
        self._is_reranker = config.get("architectures") == ["BertForSequenceClassification"]
        if feature := self._unsupported_feature():
            raise cannot_convert(feature)
        self._pooling = PoolingType.RANK if self._is_reranker else _read_pooling(folder)
        pipeline = read_json(folder / "sentence_bert_config.json", required=False)
        tokenizer = read_json(folder / "tokenizer_config.json", required=False)
        self._num_positions = int(config["max_position_embeddings"])
        stated = pipeline.get("max_seq_length") or tokenizer.get("model_max_length")
        self._usual_context = min(int(stated or self._num_positions), self._num_positions)
        self._vocabulary = BertVocabulary(folder, bool(pipeline.get("do_lower_case")))

    def _unsupported_feature(self) -> str | None:
        config = self._config
        classes = config.get("architectures") or ["BertModel"]
        if not self._is_reranker and classes != ["BertModel"]:
            return f"the head of {', '.join(classes)}, which neither embeds nor reranks,"
        # transformers leaves the labels out of the file when there are its default two.
        num_labels = len(config.get("id2label", ())) or config.get("num_labels", 2)
        if self._is_reranker and num_labels != 1:
            return f"{num_labels} labels, where a reranker has one score,"
        if config["num_hidden_layers"] not in range(1, MAX_LAYERS + 1):
            return f"{config['num_hidden_layers']!r} layers"
        if (positions := config.get("position_embedding_type", "absolute")) != "absolute":
            return f"{positions} position embeddings"
        if config.get("hidden_act", "gelu") not in _ACTIVATIONS:
            return "an activation other than GELU"
        if config.get("is_decoder"):
            return "BERT as a decoder"
        if config.get("auto_map"):
            return "Python code of its own"
        if config.get("quantization_config"):
            return "weights that are already quantised"
        return None

    def write(self, writer: GGUFWriter, tensors: dict[str, StoredTensor]) -> None:
        config = self._config
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_context_length(self._num_positions)
        writer.add_uint32(USUAL_CONTEXT_KEY, self._usual_context)
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_layer_norm_eps(float(config.get("layer_norm_eps", 1e-12)))
        writer.add_causal_attention(False)
        writer.add_pooling_type(self._pooling)
        writer.add_token_type_count(tensors["token_types.weight"].shape[0])
        self._vocabulary.write(writer, tensors["token_embd.weight"].shape[0])

    def named(self, stored: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
        stems = {"embeddings.LayerNorm": "token_embd_norm"} | (_HEAD if self._is_reranker else {})
        for layer in range(self._config["num_hidden_layers"]):
            stems |= {f"encoder.layer.{layer}.{k}": f"blk.{layer}.{v}" for k, v in _LAYER.items()}
        names = {f"{k}.weight": f"{v}.weight" for k, v in (_TABLES | stems).items()}
        names |= {f"{k}.bias": f"{v}.bias" for k, v in stems.items()}
        tensors = {}
        for tensor in stored:
            # The oldest checkpoints have TensorFlow's names for a norm's weight and bias.
            name = tensor.name.replace(".gamma", ".weight").replace(".beta", ".bias")
            name = name.removeprefix("bert.")
            if name in names:
                tensors[names[name]] = tensor
            elif not name.startswith("pooler."):  # sentence-transformers never uses it
                raise unknown_tensor(tensor.name)
        for name in names.values():
            if name not in tensors:
                raise missing_tensor(name)
        return tensors


def _read_pooling(folder: Path) -> PoolingType:
    """Returns the model's pooling. Refuses a pipeline that does more than pool and normalise."""
    if not (folder / "modules.json").exists():
        return PoolingType.MEAN  # as sentence-transformers does with a bare model
    modules = [
        (module["type"].rpartition(".")[2], module["path"])
        for module in json.loads(read_text(folder / "modules.json"))
    ]
    if modules and modules[-1][0] == "Normalize":
        modules.pop()
    if modules != [("Transformer", ""), ("Pooling", POOLING_FOLDER)]:
        listed = ", ".join(f"{kind} in {path or '.'}/" for kind, path in modules)
        raise cannot_convert(f"these sentence-transformers modules ({listed})")
    settings = read_json(folder / "config_sentence_transformers.json", required=False)
    if (settings.get("prompts") or {}).get(settings.get("default_prompt_name")):
        raise cannot_convert("a default prompt")
    pooling = read_json(folder / POOLING_FOLDER / "config.json")
    modes = pooling.get("pooling_mode") or [
        key.removeprefix("pooling_mode_")
        for key, is_on in pooling.items()
        if key.startswith("pooling_mode_") and is_on
    ]
    mode = modes if isinstance(modes, str) else " and ".join(modes)
    if mode not in _POOLINGS:
        raise cannot_convert(f"{mode or 'no'} pooling")
    return _POOLINGS[mode]
