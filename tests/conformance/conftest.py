"""These tests run over real HTTP/2, mutual TLS and LMDB; only the models are toys."""

import pytest

from tests.conformance.actors import HandSession
from tests.support.cluster import Cluster
from tests.support.networks import TlsWorld


@pytest.fixture
async def cluster(tmp_path):
    async with Cluster(TlsWorld(tmp_path)) as running:
        yield running


@pytest.fixture
async def verifier(cluster):
    return cluster.start_verifier()


@pytest.fixture
def new_session(cluster, verifier):
    return lambda **contract: HandSession(cluster, verifier, **contract)


@pytest.fixture
async def session(new_session):
    return await new_session().start()
