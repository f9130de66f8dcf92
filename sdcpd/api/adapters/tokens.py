"""/tokenize and /detokenize, with the fields of both llama-server and vLLM."""

from msgspec import Struct

from sdcpd.api.request import Json
from sdcpd.api.served_model import ServedModel


class Tokenize(Struct):
    model: str | None = None
    content: str | None = None
    prompt: str | None = None
    add_special: bool | None = None
    parse_special: bool | None = None
    with_pieces: bool | None = None

    def answer(self, served: ServedModel) -> Json:
        tokenizer = served.tokenizer
        tokens = tokenizer.encode(
            self.content or self.prompt or "", self.parse_special is not False
        )
        if self.add_special and tokenizer.adds_bos and tokens[:1] != [tokenizer.bos]:
            tokens.insert(0, tokenizer.bos)

        def described(token: int) -> Json:
            data = tokenizer.piece(token, spells_markers=True)
            try:
                return {"id": token, "piece": data.decode()}
            except UnicodeDecodeError:
                return {"id": token, "piece": list(data)}

        listed = [described(token) for token in tokens] if self.with_pieces else tokens
        return {"tokens": listed, "count": len(tokens), "max_model_len": served.context}


class Detokenize(Struct):
    tokens: tuple[int, ...]
    model: str | None = None

    def answer(self, served: ServedModel) -> Json:
        text = served.tokenizer.decode(served.encoder.checked(self.tokens, "tokens"))
        return {"content": text, "prompt": text}
