"""A drafter of another vocabulary, through the real roles and real vocabularies."""

import asyncio
import functools
import random

import numpy as np
import pytest

from sdcpd.drafter.lookup import Lookup
from sdcpd.drafter.translation import Transcript
from sdcpd.drafter.vocabularies import RETRY_S, Vocabularies, Vocabulary
from sdcpd.engine.model import Capabilities
from sdcpd.engine.text.tokenizer import Tokenizer
from sdcpd.protocol.messages import LogitOptions, Origin, Rule, Sampling
from sdcpd.protocol.problems import to_base64url
from sdcpd.serve.vocabulary_server import pack_vocabulary
from sdcpd.transport.exchange import Peer
from sdcpd.transport.identity import Role
from sdcpd.transport.routes import Route
from tests.support import llama_cpp_files
from tests.support.cluster import GREEDY, TOKENIZER, Cluster, job
from tests.support.texts import AWKWARD, STORY
from tests.support.tiny_gguf import write_gguf
from tests.support.toy_model import TextModel
from tests.support.virtual_time import run_virtually, virtually

OWN = b"o" * 32
OPENING = b"Here it is:"
SCRIPT = (
    " In 2024 it cost 1,250,000 or so.\n\nif ready:\n    for crate in hold:\n        unload(crate)"
    "\n\nZażółć 猫と狐 🦊, said the unflappable harbourmaster."
).encode()


@functools.cache
def tokenizer(name):
    return Tokenizer(llama_cpp_files.vocabulary(name))


@functools.cache
def vocabulary(name, digest=TOKENIZER):
    return Vocabulary(digest, lambda: tokenizer(name))


def reciter(words, text, capacity=4096):
    """Knows `text` by heart, but like a real model only as its own vocabulary splits it."""
    tokens = words.encode(text)

    def place(given):
        return words.decode(given[-len(OPENING) :])[-len(OPENING) :], given[-1]

    following = {place(tokens[:end]): tokens[end] for end in range(1, len(tokens))}

    def logits_after(given):
        logits = np.zeros(words.size, np.float32)
        logits[following.get(place(given), words.eos)] = 30
        return logits

    return TextModel(words.size, logits_after, capacity)


def start_drafter(cluster, model, own, target):
    node = cluster.world.add_node(Role.DRAFTER)
    vocabularies = Vocabularies(Peer(node.network, cluster.node.uri), own, target)
    return cluster.start_drafter(model, 0.001, node=node, tokenizer=OWN, vocabularies=vocabularies)


async def recite(
    target_name, own_name, opening=OPENING, capacity=4096, can_cut_back=True, **options
):
    """Returns the share of the answer that the model drafted, and the drafter."""
    target, own = vocabulary(target_name), vocabulary(own_name, OWN)
    words = target.as_bytes
    prompt, expected = words.encode(opening), words.encode(SCRIPT)
    async with Cluster(vocabulary_size=words.size) as cluster:
        verifier = cluster.start_verifier(
            reciter(words, OPENING + SCRIPT), 0.05, compile_grammar=target.grammars.compile
        )
        model = reciter(own.as_bytes, OPENING + SCRIPT, capacity)
        model.capabilities = Capabilities(can_cut_back, can_cut_back, can_cut_back, is_exact=True)
        drafter = start_drafter(cluster, model, own, target)
        await cluster.joined(verifier, drafter)
        origins = b""
        with cluster.router.start(job(len(expected), prompt=prompt, **options)) as generation:
            tokens = ()
            async for output in generation.outputs():
                tokens += output.tokens
                origins += output.x_origins or b""
        assert tokens == expected
        assert len(cluster.exchanges("assignments")) == 1, "the drafter dropped the session"
    return 1 - origins.count(Origin.VERIFIER) / len(expected), drafter


PAIRS = [("gpt-2", "starcoder"), ("starcoder", "llama-spm"), ("llama-spm", "gpt-2")]


@pytest.mark.parametrize(("target", "own"), PAIRS)
def test_a_model_that_knows_the_text_drafts_it_wherever_the_vocabularies_cut(target, own):
    share, _ = run_virtually(recite(target, own))
    assert share > 0.8


@pytest.mark.parametrize(
    "options",
    [
        {"sampling": Sampling()},
        {"sampling": Sampling(seed=3, top_p_milli=900)},
        {"sampling": GREEDY, "logit_options": LogitOptions(grammar="start: /[^#]*/")},
    ],
    ids=["rule 2", "rule 192", "a grammar"],
)
def test_it_drafts_under_every_rule(options):
    share, _ = run_virtually(recite(*PAIRS[0], **options))
    assert share > 0.75


@pytest.mark.parametrize(("target", "own"), PAIRS)
def test_it_reads_ahead_through_what_lookup_expects(target, own):
    edited = vocabulary(target).as_bytes.encode(SCRIPT.replace(b"crate", b"box"))
    _, unaided = run_virtually(recite(target, own))
    share, drafter = run_virtually(recite(target, own, prediction=edited))
    assert share > 0.8 and len(drafter.model.passes) < 0.7 * len(unaided.model.passes)
    assert max(chunk.num_logits for (chunk,) in drafter.model.passes) > 4


def test_a_model_that_cannot_cut_back_freely_does_not_read_ahead():
    target, own = PAIRS[0]
    edited = vocabulary(target).as_bytes.encode(SCRIPT.replace(b"crate", b"box"))
    _, drafter = run_virtually(recite(target, own, can_cut_back=False, prediction=edited))
    assert 0 < max(chunk.num_logits for (chunk,) in drafter.model.passes) <= 2


def test_its_own_context_may_be_far_shorter_than_the_text():
    opening = STORY.encode() * 4 + b"\n" + OPENING
    share, drafter = run_virtually(recite(*PAIRS[0], opening=opening, capacity=80))
    assert share > 0.6 and drafter.model.num_rows_computed < 400


@pytest.mark.parametrize("name", ["gpt-2", "starcoder", "llama-spm"])
def test_any_bytes_are_spelled_exactly(name):
    words = vocabulary(name).as_bytes
    randomness = random.Random(0)
    whole = "".join([*AWKWARD, "</s><|endoftext|>\u2581"]).encode()
    cuts = [sorted(randomness.sample(range(len(whole)), 2)) for _ in range(40)]
    texts = [whole[start : min(end, start + 80)] for start, end in cuts]
    texts += [whole, b"a" * 30_000, b" " * 3000, *(randomness.randbytes(20) for _ in range(40))]
    # StarCoder's vocabulary lacks the bytes that UTF-8 never or hardly ever has.
    unspellable = bytes(byte for byte in range(256) if not words.encode(bytes([byte])))
    assert all(byte >= 0xC0 for byte in unspellable)
    for text in texts:
        tokens = words.encode(text)
        assert words.decode(tokens) == text.translate(None, unspellable)
        assert not words.control_spellings.keys() & tokens
    # SentencePiece puts a space before a text.
    usual = tokenizer(name).encode(STORY if name == "llama-spm" else " " + STORY, False)
    assert list(words.encode(b" " + STORY.encode())) == usual


@pytest.mark.parametrize(("target", "own"), PAIRS)
def test_the_transcript_tokenises_only_the_end_and_gets_what_the_whole_would(target, own):
    target, own = vocabulary(target).as_bytes, vocabulary(own).as_bytes
    text = STORY.encode() + SCRIPT
    transcript = Transcript(target, own)
    for token in target.encode(text):
        transcript.extend([token])
        assert len(transcript.open_text) < 64
    tokens = [*transcript.settled, *own.encode(transcript.open_text)]
    assert [token for token in tokens if token != own.bos] == list(own.encode(text))


def test_control_tokens_become_the_models_own_or_else_text(tmp_path):
    def words(name, controls):
        path = write_gguf(tmp_path / f"{name}.gguf", controls=controls)
        return Vocabulary(b"", lambda: Tokenizer(path)).as_bytes

    target, own = words("target", ["<|tool|>", "<|eot_id|>"]), words("own", [])
    transcript = Transcript(target, own)
    names = ("<s>", "<|tool|>", "<|user|>", "<|eot_id|>")
    beyond = target.size + 5
    transcript.extend([*(target.controls[name] for name in names), beyond])
    spelled = own.encode(b"<|tool|>")
    assert transcript.settled == [own.bos, *spelled, own.controls["<|user|>"], own.eos]


@virtually
async def test_a_drafter_without_the_vocabulary_fetches_it_once_or_refuses():
    target, own = vocabulary("llama-spm").as_bytes, vocabulary("gpt-2", OWN)
    answers = [b"not a vocabulary", pack_vocabulary(llama_cpp_files.vocabulary("llama-spm"))]

    async def serve(call):
        return answers.pop(0)

    path = f"vocabularies/{to_base64url(TOKENIZER)}"
    route = Route("GET", path, {Role.DRAFTER}, serve)
    async with Cluster(vocabulary_size=target.size, routes=[route]) as cluster:
        text = OPENING + SCRIPT
        verifier = cluster.start_verifier(reciter(target, text), 0.05)
        await cluster.joined(
            verifier, start_drafter(cluster, reciter(own.as_bytes, text), own, None)
        )

        async def accepted():
            tokens = await cluster.generate(job(20, prompt=target.encode(OPENING), scope=None))
            assert SCRIPT.startswith(target.decode(tokens))
            return cluster.last_output.x_counts.accepted

        assert await accepted() == await accepted() == 0
        await asyncio.sleep(RETRY_S)
        assert await accepted() > 10 and await accepted() > 10
        assert len(cluster.exchanges(path)) == 2


# Exceeded by chance once in a million runs, at 12 degrees of freedom.
CHI_SQUARED_LIMIT = 51


def markov_model(words, pieces, transitions):
    ids = [words.encode(piece)[0] for piece in pieces]
    table = np.full((words.size, words.size), -np.inf, np.float32)
    table[:, ids] = 0
    table[np.ix_(ids, ids)] = np.log(transitions)
    return ids, TextModel(words.size, lambda tokens: table[tokens[-1]])


@pytest.mark.slow
@virtually
async def test_rule_2_stays_exact_though_tokens_are_drawn_replaced_and_withheld(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(Lookup, "after", lambda *_: None)  # so that every token is the model's
    target = Vocabulary(TOKENIZER, lambda: Tokenizer(write_gguf(tmp_path / "t.gguf", runs=".")))
    own = Vocabulary(OWN, lambda: Tokenizer(write_gguf(tmp_path / "own.gguf")))
    transitions = np.array([np.roll([0.5, 0.3, 0.15, 0.05], shift) for shift in range(4)])
    ids, target_model = markov_model(target.as_bytes, [b"x", b"y", b".", b".."], transitions)
    guesses = [[0.5, 0.2, 0.3], [0.2, 0.3, 0.5], [0.3, 0.1, 0.6]]
    _, own_model = markov_model(own.as_bytes, [b"x", b"y", b"."], guesses)
    counts = np.zeros((4, 4))
    async with Cluster(vocabulary_size=target.as_bytes.size, forced_rule=Rule.SAMPLED) as cluster:
        verifier = cluster.start_verifier(target_model, 0.05)
        await cluster.joined(verifier, start_drafter(cluster, own_model, own, target))
        for _ in range(8):
            tokens = await cluster.generate(job(250, Sampling(), prompt=ids[:1], scope=None))
            places = [0, *map(ids.index, tokens)]
            np.add.at(counts, (places[:-1], places[1:]), 1)
        proposals = [exchange.sent for exchange in cluster.exchanges("proposals")]
    # The model has no token of two full stops, so each of these replaced one.
    assert sum(ids[3] in proposal["tokens"] for proposal in proposals) > 100
    expected = counts.sum(axis=1, keepdims=True) * transitions
    assert ((counts - expected) ** 2 / expected).sum() < CHI_SQUARED_LIMIT
