"""Writes a Hugging Face tokenizer into a GGUF file.

llama.cpp does not read the rules for splitting text from the file; it has a set of them built in,
by name. A tokenizer whose rules we cannot name is refused, since it would tokenise differently.

`gguf.SpecialVocab` would not do for the special tokens and the chat template. It misses the end
tokens in generation_config.json, and unlike transformers it prefers the template in
tokenizer_config.json to chat_template.jinja.
"""

import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from sdcpd.errors import UserError
from sdcpd.puller.conversion.checkpoint import read_json, read_text

# Llama 3's pattern, as its tokenizer.json has it. Qwen 2's differs in taking digits one by one.
_LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# (the steps, whether a whole word in the vocabulary skips merging) -> llama.cpp's name
_SPLITTERS = {
    (("words",), False): "gpt-2",
    (("digits", "words"), False): "smollm",
    ((_LLAMA_3, "bytes"), True): "llama-bpe",
    ((_LLAMA_3.replace("{1,3}", ""), "bytes"), False): "qwen2",
}
_SPACE_MARK = "\u2581"
# Some tokenizers do not flag their own role markers as special. Left as ordinary tokens, these
# would be printed, and a message could forge a turn by spelling one. DeepSeek's bars are U+FF5C.
_MARKER = re.compile(r"<\|.+\|>|<\uff5c.+\uff5c>|<unused\d+>|<pad>|<mask>")


def steps_of(component: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Flattens a normaliser, pre-tokenizer or post-processor of tokenizer.json into its steps."""
    if not component:
        return []
    if component["type"] != "Sequence":
        return [component]
    nested = (component.get(key, []) for key in ("pretokenizers", "normalizers", "processors"))
    return [step for parts in nested for part in parts for step in steps_of(part)]


def _describe(step: dict[str, Any]) -> str:
    """Names one step of a pre-tokenizer as the keys of `_SPLITTERS` do."""
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "words" if step.get("use_regex", True) else "bytes"
    if step["type"] == "Digits" and step.get("individual_digits"):
        return "digits"
    if step["type"] == "Split" and step.get("behavior") == "Isolated" and not step.get("invert"):
        return str(step["pattern"].get("Regex"))
    return str(step["type"])


def _listed(setting: int | list[int] | None) -> list[int]:
    tokens = setting if isinstance(setting, list) else [setting]
    return [token for token in tokens if token is not None]


class DecoderVocabulary:
    """A checkpoint's BPE tokenizer, either byte-level or in SentencePiece's style.

    The constructor raises UserError for a tokenizer that llama.cpp would not reproduce. A
    `template` takes the place of the tokenizer's own chat template.
    """

    def __init__(self, folder: Path, config: dict[str, Any], template: str | None) -> None:
        definition = read_json(folder / "tokenizer.json")
        self._folder = folder
        self._config = config
        self._template = template
        self._definition = definition
        self._settings = read_json(folder / "tokenizer_config.json", required=False)
        model = definition["model"]
        self._added = {entry["id"]: entry for entry in definition.get("added_tokens", [])}
        self._ids: dict[str, int] = dict(model["vocab"]) if "merges" in model else {}
        self._ids |= {entry["content"]: token for token, entry in self._added.items()}
        self._splitting = steps_of(definition.get("pre_tokenizer"))
        self._normalising = steps_of(definition.get("normalizer"))

        kinds = {step["type"] for step in self._splitting + self._normalising}
        self._is_sentencepiece = bool(model.get("byte_fallback")) and (
            bool(kinds) and kinds <= {"Metaspace", "Prepend", "Replace"}
        )
        steps = tuple(map(_describe, self._splitting))
        self._splitter = _SPLITTERS.get((steps, bool(model.get("ignore_merges"))))
        # llama.cpp does not apply Qwen 2's NFC, but that changes only text with separate accents,
        # and any GGUF file of such a model has the same gap.
        normalisers = {step["type"] for step in self._normalising}
        is_byte_level = self._splitter is not None and normalisers <= {"NFC"}
        if "merges" not in model or not (self._is_sentencepiece or is_byte_level):
            raise UserError(
                "This model's tokenizer is of a kind that sdcpd cannot convert faithfully. "
                "Use a GGUF repository of the same model."
            )

    def write(self, writer: GGUFWriter, width: int) -> None:
        """Writes the vocabulary, padded to `width`, the number of rows in the embedding."""
        spellings = {token: text for text, token in self._ids.items()}
        if max(spellings) >= width:
            raise UserError("The tokenizer has more tokens than the model; check the repository.")
        writer.add_token_list([spellings.get(t, f"[PAD{t}]") for t in range(width)])
        writer.add_token_types([self._type_of(t, spellings.get(t)) for t in range(width)])
        merges = [
            m.split(" ") if isinstance(m, str) else m for m in self._definition["model"]["merges"]
        ]
        if self._is_sentencepiece:
            self._write_sentencepiece(writer, merges, width)
        else:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(str(self._splitter))
            writer.add_token_merges([" ".join(pair) for pair in merges])
        self._write_special_tokens(writer)
        if template := self._template or self._chat_template():
            writer.add_chat_template(template)

    def _type_of(self, token: int, spelling: str | None) -> TokenType:
        if spelling is None:
            return TokenType.UNUSED
        if token in self._added:
            is_marker = self._added[token].get("special") or _MARKER.fullmatch(spelling)
            return TokenType.CONTROL if is_marker else TokenType.USER_DEFINED
        is_byte = self._is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", spelling)
        return TokenType.BYTE if is_byte else TokenType.NORMAL

    def _write_sentencepiece(self, writer: GGUFWriter, merges: list[list[str]], width: int) -> None:
        # llama.cpp joins the pair whose result scores best, so an earlier merge scores higher.
        scores = [-1e9] * width
        for rank, pair in reversed(list(enumerate(merges))):
            scores[self._ids["".join(pair)]] = -rank
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([float(score) for score in scores])
        writer.add_add_space_prefix(
            any(step.get("prepend") == _SPACE_MARK for step in self._normalising)
            or any(step.get("prepend_scheme", "always") != "never" for step in self._splitting)
        )

    def _special(self, role: str) -> int | None:
        """Returns the token for a role such as eos, from the tokenizer's settings or the config."""
        named = self._settings.get(f"{role}_token")
        spelling = named.get("content") if isinstance(named, dict) else named
        if spelling in self._ids:
            return self._ids[spelling]
        return next(iter(_listed(self._config.get(f"{role}_token_id"))), None)

    def _write_special_tokens(self, writer: GGUFWriter) -> None:
        for role in ("bos", "eos", "unk", "pad"):
            if (token := self._special(role)) is not None and token >= 0:
                getattr(writer, f"add_{role}_token_id")(token)
        # A chat model often ends its turn with another token than the tokenizer's EOS. A GGUF file
        # has room for two more, and by custom the end of a turn is listed last.
        generation = read_json(self._folder / "generation_config.json", required=False)
        ends = _listed(generation.get("eos_token_id", self._config.get("eos_token_id")))
        others = [token for token in ends if token != self._special("eos")]
        if others:
            writer.add_eot_token_id(others.pop())
        if others:
            writer.add_eom_token_id(others.pop())
        starts_with_special = any(
            "SpecialToken" in step["single"][0]
            for step in steps_of(self._definition.get("post_processor"))
            if step["type"] == "TemplateProcessing"
        )
        adds_bos = self._settings.get("add_bos_token")
        writer.add_add_bos_token(starts_with_special if adds_bos is None else bool(adds_bos))

    def _chat_template(self) -> str | None:
        if (own_file := self._folder / "chat_template.jinja").exists():
            return read_text(own_file)
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            return next((t["template"] for t in template if t["name"] == "default"), None)
        return template
