"""Byte-level BPE vocabularies for generated models."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice, product
from string import ascii_lowercase

from gguf import GGUFWriter, TokenType

MARKERS = ["<s>", "</s>", "<|user|>", "<|assistant|>"]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<|{{ message.role }}|>{{ message.content }}</s>"
    "{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"
)


@dataclass(frozen=True)
class Vocabulary:
    # By spelling, in the order of the tokens' numbers. The first two begin and end a text.
    types: dict[str, TokenType]
    merges: Sequence[Sequence[str]]
    template: str = TEMPLATE
    pre_tokenizer: str = "llama-bpe"

    def write(self, writer: GGUFWriter) -> None:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(list(self.types))
        writer.add_token_types(list(self.types.values()))
        writer.add_token_merges([" ".join(pair) for pair in self.merges])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(1)
        writer.add_add_bos_token(True)
        writer.add_chat_template(self.template)


def byte_spellings() -> list[str]:
    """Returns the characters by which byte-level vocabularies spell the 256 bytes."""
    unprintable = [b for b in range(256) if b <= 32 or 127 <= b <= 160 or b == 173]
    return [chr(256 + unprintable.index(b) if b in unprintable else b) for b in range(256)]


def words(num_tokens: int, controls: Sequence[str] = ()) -> Vocabulary:
    """Returns the markers, the bytes, the shortest runs of letters and `controls`: that many."""
    singles = byte_spellings()
    num_words = num_tokens - len(MARKERS) - len(singles) - len(controls)
    merges = list(islice(_word_merges(singles[ord(" ")]), num_words))
    types = dict.fromkeys(MARKERS, TokenType.CONTROL)
    types |= dict.fromkeys([*singles, *map("".join, merges)], TokenType.NORMAL)
    return Vocabulary(types | dict.fromkeys(controls, TokenType.CONTROL), merges)


def _word_merges(space: str) -> Iterator[tuple[str, str]]:
    """Yields each run of letters, with and without a space before it, as its start and its end."""
    for length in count():
        for start in map("".join, product(ascii_lowercase, repeat=length)):
            for letter in ascii_lowercase:
                yield space + start, letter
                if start:
                    yield start, letter
