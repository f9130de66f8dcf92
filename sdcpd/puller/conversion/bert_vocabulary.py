"""Writes a BERT checkpoint's tokenizer into a GGUF file."""

import base64
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from sdcpd.errors import UserError
from sdcpd.models.word_piece_format import (
    CONTINUATION,
    LOWERCASE_KEY,
    MAX_WORD_LENGTH,
    STRIP_ACCENTS_KEY,
    WORD_START,
)
from sdcpd.puller.conversion.checkpoint import read_json
from sdcpd.puller.conversion.recipe import cannot_convert
from sdcpd.puller.conversion.vocabulary import steps_of


class BertVocabulary:
    """WordPiece, or the Unigram tokenizer of XLM-RoBERTa that multilingual models borrow.

    The constructor raises UserError for a tokenizer that we would not reproduce.
    """

    def __init__(self, folder: Path, lowercases_first: bool) -> None:
        """Reads the tokenizer. `lowercases_first` says that its text comes in lower case."""
        definition = read_json(folder / "tokenizer.json")
        self._settings = read_json(folder / "tokenizer_config.json", required=False)
        self._model = model = definition["model"]
        self._lowercases_first = lowercases_first
        self._normalising = steps_of(definition.get("normalizer"))
        self._splitting = steps_of(definition.get("pre_tokenizer"))
        # The first versions of the format did not name the kind.
        kind = model.get("type", "WordPiece" if "max_input_chars_per_word" in model else "unnamed")
        self._is_word_piece = kind == "WordPiece"
        if kind not in ("WordPiece", "Unigram"):
            raise cannot_convert(f"a {kind} tokenizer")
        if not (self._is_plain_word_piece() if self._is_word_piece else self._is_plain_unigram()):
            raise cannot_convert(f"a {kind} tokenizer that has unusual rules")
        added = definition.get("added_tokens", [])
        if not all(entry["special"] for entry in added):
            raise cannot_convert("words added to its tokenizer")
        self._markers: dict[int, str] = {entry["id"]: entry["content"] for entry in added}
        self._first, self._last = self._frame(definition["post_processor"])

    def _is_plain_word_piece(self) -> bool:
        return (
            _kinds(self._normalising + self._splitting) == ["BertNormalizer", "BertPreTokenizer"]
            and self._normalising[0]["clean_text"]
            and self._normalising[0]["handle_chinese_chars"]
            and self._settings.get("tokenize_chinese_chars", True)
            and self._model["continuing_subword_prefix"] == CONTINUATION
            and self._model["max_input_chars_per_word"] == MAX_WORD_LENGTH
        )

    def _is_plain_unigram(self) -> bool:
        kinds = _kinds(self._normalising + self._splitting)
        return (
            kinds == ["Precompiled", "WhitespaceSplit", "Metaspace"]
            and self._splitting[1].get("add_prefix_space", True)
            and self._splitting[1].get("prepend_scheme", "always") == "always"
            and not self._model.get("byte_fallback")
            and not self._lowercases_first
        )

    def _frame(self, processor: dict[str, Any]) -> tuple[int, int]:
        """Returns the tokens that begin and end a text. A pair must be framed as in the engine."""
        if processor["type"] == "BertProcessing" and self._is_word_piece:
            return processor["cls"][1], processor["sep"][1]
        if processor["type"] == "TemplateProcessing":
            single, pair = (
                [(part["id"], part["type_id"]) for item in processor[key] for part in item.values()]
                for key in ("single", "pair")
            )
            first, last = single[0][0], single[-1][0]
            second = [("B", 1), (last, 1)]
            if not self._is_word_piece:
                second = [(last, 0), ("B", 0), (last, 0)]
            if single == [(first, 0), ("A", 0), (last, 0)] and pair == single + second:
                ids = {spelling: token for token, spelling in self._markers.items()}
                return ids[first], ids[last]
        raise cannot_convert("unusual special tokens around its texts")

    def write(self, writer: GGUFWriter, width: int) -> None:
        """Writes the vocabulary, padded to `width`, the number of rows in the embedding."""
        if self._is_word_piece:
            spellings, unknown = self._write_word_piece(writer)
        else:
            spellings, unknown = self._write_unigram(writer, width)
        spellings |= self._markers
        if max(spellings) >= width:
            raise UserError("The tokenizer has more tokens than the model; check the repository.")
        kinds = dict.fromkeys(spellings, TokenType.NORMAL)
        kinds |= dict.fromkeys(self._markers, TokenType.CONTROL) | {unknown: TokenType.UNKNOWN}
        writer.add_token_list([spellings.get(t, f"[PAD{t}]") for t in range(width)])
        # Unused tokens would still be found in text by llama.cpp's Unigram tokenizer.
        writer.add_token_types([kinds.get(t, TokenType.CONTROL) for t in range(width)])
        writer.add_unk_token_id(unknown)
        writer.add_bos_token_id(self._first)
        writer.add_eos_token_id(self._last)
        writer.add_sep_token_id(self._last)
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)
        # This asks for a second separator between the texts of a pair.
        writer.add_add_sep_token(not self._is_word_piece)

    def _write_word_piece(self, writer: GGUFWriter) -> tuple[dict[int, str], int]:
        # Where the two files disagree, transformers goes by tokenizer_config.json.
        rules = self._normalising[0]
        lowercases = bool(self._settings.get("do_lower_case", rules["lowercase"]))
        strips_accents = self._settings.get("strip_accents", rules["strip_accents"])
        writer.add_tokenizer_model("bert")
        writer.add_bool(LOWERCASE_KEY, lowercases or self._lowercases_first)
        writer.add_bool(STRIP_ACCENTS_KEY, lowercases if strips_accents is None else strips_accents)
        spellings = {
            token: piece[2:] if piece.startswith(CONTINUATION) and piece[2:] else WORD_START + piece
            for piece, token in self._model["vocab"].items()
        }
        return spellings, self._model["vocab"][self._model["unk_token"]]

    def _write_unigram(self, writer: GGUFWriter, width: int) -> tuple[dict[int, str], int]:
        pieces = self._model["vocab"]
        writer.add_tokenizer_model("t5")
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)
        table = base64.b64decode(self._normalising[0]["precompiled_charsmap"])
        writer.add_precompiled_charsmap(table)
        scores = [float(score) for _, score in pieces]
        writer.add_token_scores(scores + [0.0] * (width - len(scores)))
        return {token: piece for token, (piece, _) in enumerate(pieces)}, self._model["unk_id"]


def _kinds(steps: list[dict[str, Any]]) -> list[str]:
    return [step["type"] for step in steps]
