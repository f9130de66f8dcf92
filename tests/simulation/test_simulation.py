import os
from collections import Counter

import pytest

from sdcpd.commit_log import rules
from sdcpd.commit_log.rules import Tail
from sdcpd.protocol.logit_processor import LogitProcessor
from tests.simulation.scenario import simulate

NUM_SEEDS = int(os.environ.get("SIMULATION_SEEDS", "300"))


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_answers_survive_any_mix_of_faults():
    seen = Counter()
    for seed in range(NUM_SEEDS):
        seen += simulate(seed).seen
    hard_paths = {
        "failovers with output",
        "kill drafter",
        "long freeze verifier",
        "sleep",
        "sleep serve",
        "kill serve",
        "stop serve",
        "power loss serve",
        "released",
        "resumed with output",
        "resumed under a grammar",
        "resumed again",
        "resumed without a log",
        "resumed behind the client",
        "resumed ahead of the client",
        "resumed after its ending",
        "poll",
        "quiet poll",
        "q_rows",
        "x_rows",
        "early verdict never logged",
        "group appended",
        "group refused",
        "tokens decoded alone in one round",
        "KV loaded",
        "checkpoint loaded",
        "checkpoint shared",
        "back to a checkpoint",
        "finished under a grammar",
        "failovers under a grammar",
        "failed pass drafter",
        "failed pass verifier",
        "client left",
        "sdcp-stale-epoch",
        "sdcp-not-assigned",
    }
    assert hard_paths - seen.keys() == set()


def test_a_seed_replays_exactly():
    def transcript(seed):
        return [(e.caller, e.request, e.response) for e in simulate(seed).cluster.traffic]

    for seed in range(10):
        assert transcript(seed) == transcript(seed)


def test_the_simulation_catches_a_log_that_ignores_its_fence(monkeypatch):
    honest = rules.append

    def append(transaction, log, index, epoch, record):
        tail = transaction.tail(log)
        if epoch >= tail.epoch:
            return honest(transaction, log, index, epoch, record)
        return transaction.add(log, record, Tail(tail.length + 1, tail.epoch))

    monkeypatch.setattr(rules, "append", append)
    with pytest.raises(AssertionError, match="a fenced epoch committed"):
        for seed in range(400):
            simulate(seed)


def test_the_simulation_catches_a_grammar_that_follows_rejected_drafts(monkeypatch):
    def fork(processor):
        forked = honest(processor)
        forked.grammar = processor.grammar
        return forked

    honest = LogitProcessor.fork
    monkeypatch.setattr(LogitProcessor, "fork", fork)
    with pytest.raises(AssertionError, match="the output is not the target's"):
        for seed in range(400):
            simulate(seed)
