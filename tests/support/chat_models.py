"""A model's front end with no weights behind it: a vocabulary, a template, grammars and parsers."""

import re

from gguf import GGUFWriter, TokenType

from sdcpd.api.answers.answer import calls_in, joined
from sdcpd.engine.text.grammar import Grammars
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.preparer.prompts import PromptEncoder
from sdcpd.prompting.formats.parser import OutputParser
from sdcpd.prompting.request import GenerationRequest
from tests.support.tiny_checkpoint import tokenizer_definition

# What the makers of a template have usually made a token of.
BAR = "\N{FULLWIDTH VERTICAL LINE}"
CONTROL = re.compile(rf"<[|{BAR}][^\s<>'{{}}]+[|{BAR}]>|\[/?[A-Z_]{{4,}}\]")
TAG = re.compile(
    rf"{BAR}DSML{BAR}|<\|\w+>|<\w+\|>|</?(?:\w+:|ifm\|)?"
    r"(?:think\w*|tool_call|tool_response|arg_key|arg_value|TOOLCALL)(?::\w+)?>"
)
# Marks that a model writes, and its template does not spell.
UNSPELLED = {
    "<|channel|>": ["<|constrain|>"],
    "List of tools: ": ["<|tool_call_start|>", "<|tool_call_end|>"],
    "<|calls|>": ["<|flush|>"],
    "MiMo": ["<think>", "</think>"],
    "<think{}>": ["<think:opensource>", "</think:opensource>"],
}


def write_vocabulary(path, controls=(), tags=(), chat_template=None, suppressed=()):
    """Writes a file with the 256 bytes, a few merges and these special tokens, and no weights."""
    model = tokenizer_definition()["model"]
    kinds = dict.fromkeys(model["vocab"], TokenType.NORMAL)
    kinds |= dict.fromkeys(tags, TokenType.USER_DEFINED)
    kinds |= dict.fromkeys([*list(kinds)[:4], *controls], TokenType.CONTROL)
    writer = GGUFWriter(path, "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("llama-bpe")
    # Beside Gemma 4's tokens, llama.cpp takes `</s>` for ordinary text.
    end = "<eos>" if "<|tool_response>" in kinds else "</s>"
    writer.add_token_list([end if spelling == "</s>" else spelling for spelling in kinds])
    writer.add_token_types(list(kinds.values()))
    writer.add_token_merges([" ".join(pair) for pair in model["merges"]])
    writer.add_bos_token_id(0)
    writer.add_eos_token_id(1)
    writer.add_add_bos_token(True)
    if chat_template:
        writer.add_chat_template(chat_template)
    if suppressed:
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def vocabulary_for(template, path, tags_are="user-defined"):
    """Stands in for a vocabulary that llama.cpp's source lacks.

    Real files differ in whether a tag such as `<think>` is user-defined, a control token or text.
    """
    spelled = template + "".join(
        m for sign, ms in UNSPELLED.items() if sign in template for m in ms
    )
    controls = sorted(set(CONTROL.findall(spelled)) - {"<|user|>", "<|assistant|>"})
    tags = sorted(set(TAG.findall(spelled))) if tags_are != "text" else []
    if tags_are == "control":
        return write_vocabulary(path, [*controls, *tags])
    return write_vocabulary(path, controls, [*tags, "<code>"])


class Vocabulary:
    def __init__(self, path):
        self.tokenizer = Tokenizer(path)
        self.grammars = Grammars(lambda: self.tokenizer)


class ChatModel:
    def __init__(self, vocabulary, template=None):
        self.tokenizer = vocabulary.tokenizer
        self.compile = vocabulary.grammars.compile
        self.encoder = PromptEncoder(self.tokenizer, template)

    def ask(self, prompt, **options):
        return Prompted(self, GenerationRequest(prompt, **options))


class Prompted:
    """One request, ready for the model's output."""

    def __init__(self, model, request):
        self.model, self.request, self.tokenizer = model, request, model.tokenizer
        self.tokens, self.spec = model.encoder.encode(request)
        self.text = model.encoder.render(request)
        self._grammar = None

    def lark(self):
        return self.model.encoder.write_grammar(self.request, self.spec, self.model.compile)

    def grammar(self):
        self._grammar = self._grammar or self.model.compile(self.lark())
        return self._grammar.fork()

    def tokens_of(self, output):
        return self.tokenizer.encode(output, True) if isinstance(output, str) else list(output)

    def allows(self, output):
        grammar = self.grammar()
        for token in [*self.tokens_of(output), self.tokenizer.eos]:
            if not grammar.allows(token):
                return False
            grammar.advance(token)
        return True

    def pieces(self, output, byte_by_byte=False):
        parser, pieces = OutputParser(self.spec), []
        for token in self.tokens_of(output):
            data = self.tokenizer.piece(token)
            if byte_by_byte and data and token not in self.spec.mark_tokens.values():
                pieces += [piece for byte in data for piece in parser.feed(-1, bytes([byte]))]
            else:
                pieces += parser.feed(token, data)
        return pieces + parser.finish()

    def parse(self, output):
        """Returns the reasoning, text and calls, which must not depend on how `output` is cut."""
        results = [
            (joined(pieces, "reasoning"), joined(pieces, "text"), calls_in(pieces))
            for pieces in (self.pieces(output), self.pieces(output, byte_by_byte=True))
        ]
        assert results[0] == results[1]
        return results[0]
