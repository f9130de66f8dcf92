"""Our roles with peers that know only the draft: no `x_` members and no extra routes."""

import asyncio
import json

import cbor2
import numpy as np
import pytest

from sdcpd.protocol.messages import Sampling
from sdcpd.transport.exchange import Response
from sdcpd.transport.identity import Role
from tests.conformance.actors import CBOR, Actor, chain
from tests.support.cluster import GREEDY, PROMPT, job
from tests.support.toy_model import WIDTH, decode_plainly, logits_after


class MinimalDrafter(Actor):
    """The draft leaves the cache's interface open, so that alone is ours."""

    def __init__(self, cluster):
        super().__init__(cluster, Role.DRAFTER, self._handle)
        self._random = np.random.default_rng(0)

    async def _handle(self, caller, request):
        if (request.method, request.path) != ("POST", "assignments"):
            return Response(404)
        self.node.spawn(self._draft(cbor2.loads(request.body)))
        return Response(204)

    async def _draft(self, assignment):
        contract, prompt = assignment["contract"], assignment["prompt"]
        round, cap, output = assignment["round"], assignment["m_init"], []
        if "committed_tokens" in assignment:
            output = cbor2.loads((await self.fetch(assignment["committed_tokens"])).body)
        while True:
            tokens, rows = [], []
            for _ in range(min(3, cap)):
                weights = np.exp(logits_after([*prompt, *output, *tokens], noise=1.0))
                rows.append((weights / weights.sum()).astype("<f4"))
                q = rows[-1].astype(float) / rows[-1].sum(dtype=float)
                is_greedy = contract["rule"] == 1
                tokens.append(int(q.argmax() if is_greedy else self._random.choice(WIDTH, p=q)))
            proposal = {
                "session": assignment["session"],
                "epoch": assignment["epoch"],
                "round": round + 1,
                "drafter": self.uri,
                "base": len(output),
                "base_digest": chain(contract, prompt, output),
                "tokens": tokens,
                "status": self.status(),
            }
            if contract["rule"] == 2:
                proposal["q_rows"] = await self.publish_rows(assignment["session"], rows)
            verdict = await self.send(assignment["verifier"], "POST", "proposals", proposal)
            if verdict.status != 200 or verdict["action"] not in (0, 1):
                return
            round, cap, output = verdict["round"], verdict["m_cap"], output + verdict["emitted"]


@pytest.mark.parametrize(("rule", "profile"), [(1, GREEDY), (2, Sampling(top_k=4))])
async def test_a_minimal_drafter_completes_sessions(cluster, verifier, rule, profile):
    drafter = MinimalDrafter(cluster)
    cluster.registry.trusted_drafters.append(drafter.uri)
    await drafter.report()
    await cluster.joined(verifier)
    output = await cluster.generate(job(120, profile))

    assert cluster.exchanges("sessions")[0].sent["contract"]["rule"] == rule
    assert len(output) == 120
    for index, token in enumerate(output):
        likeliest = np.argsort(-logits_after([*PROMPT, *output[:index]]))
        assert token in likeliest[: profile.top_k or 1]
    counts = cluster.last_output.x_counts
    assert 30 < counts.accepted < counts.drafted
    sent = [e.sent for e in cluster.traffic if e.caller == drafter.uri]
    assert not [
        key for message in sent if isinstance(message, dict) for key in message if "x_" in key
    ]
    assert {e.request.path for e in cluster.traffic if e.server == drafter.uri} == {"assignments"}


class MinimalVerifier(Actor):
    """Rule 1 for one session at a time."""

    def __init__(self, cluster):
        super().__init__(cluster, Role.VERIFIER, self._handle)
        self.num_unknown_requests = 0

    async def _handle(self, caller, request):
        message = cbor2.loads(request.body) if request.body else None
        match request.method, request.path.partition("?")[0].split("/"):
            case "POST", ["sessions"]:
                self._opening, self._round, self._output = message, 0, []
                answer = self._state()
            case "PUT", ["sessions", _, "drafter"]:
                answer = self._state() | {"state": 4}  # the draft gives `state` no meaning
            case "POST", ["proposals"]:
                answer = self._verify(message["tokens"])
            case "GET", ["sessions", _, "output"]:
                await asyncio.sleep(0.01)
                start = int(request.path.rpartition("=")[2])
                answer = {"session": self._opening["session"], "epoch": 1, "from": start}
                answer |= {"tokens": self._output[start:], "final": not self._room()}
                answer |= {} if self._room() else {"finish": 4}
            case _:
                self.num_unknown_requests += 1
                return Response(404, json.dumps({}).encode(), "application/problem+json")
        return Response(200, cbor2.dumps(answer), CBOR)

    def _room(self):
        return self._opening["contract"]["max_new"] - len(self._output)

    def _state(self):
        opening = self._opening
        digest = chain(opening["contract"], opening["prompt"], self._output)
        position = {"round": self._round, "committed": len(self._output), "digest": digest}
        return {"session": opening["session"], "epoch": opening["epoch"]} | position

    def _verify(self, draft):
        greedy = decode_plainly([*self._opening["prompt"], *self._output], len(draft) + 1)
        accepted = next((i for i, token in enumerate(draft) if token != greedy[i]), len(draft))
        emitted = greedy[: min(accepted + 1, self._room())]
        self._round, self._output = self._round + 1, self._output + emitted
        control = {"action": 0 if self._room() else 4, "m_cap": 4, "low": 0, "load": 0}
        return self._state() | {"accepted": accepted, "emitted": emitted} | control


@pytest.mark.parametrize("model", [None, "lookup"])
async def test_our_router_and_drafter_work_with_a_minimal_verifier(cluster, model):
    verifier = MinimalVerifier(cluster)
    await verifier.report()
    await cluster.joined(cluster.start_drafter(model))
    assert await cluster.generate(job(60)) == decode_plainly(PROMPT, 60)
    assert verifier.num_unknown_requests == 0
