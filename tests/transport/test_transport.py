import asyncio
import contextlib
import math
import os
import shutil
import stat
from datetime import UTC, datetime, timedelta

import pytest
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.events import RequestReceived
from h2.settings import SettingCodes, Settings
from hyperframe.frame import GoAwayFrame

from sdcpd.errors import UserError
from sdcpd.protocol.problems import Code, Problem
from sdcpd.transport.certificates import Authority, Credentials
from sdcpd.transport.client import Client
from sdcpd.transport.exchange import MAX_BODY_BYTES, Peer, Request, Response
from sdcpd.transport.identity import BaseUri, Identity, Role
from sdcpd.transport.server import listen
from tests.support.cluster import until
from tests.support.networks import TlsWorld


@pytest.fixture
async def world(tmp_path):
    made = TlsWorld(tmp_path)
    yield made
    await made.close()


async def echo(caller, request):
    if request.path == "never":
        await asyncio.Event().wait()
    return Response(200, request.body or f"{caller.role} {caller.uri}".encode())


@pytest.fixture
async def server(world):
    node = world.add_node(Role.VERIFIER)
    node.serve(echo)
    return node


@pytest.fixture
def client(world):
    return world.add_node(Role.DRAFTER)


async def test_the_handler_learns_who_called(server, client):
    answer = await client.network.send(server.uri, Request("GET", ""))
    assert answer.body.decode() == f"drafter {client.uri}"


async def test_large_and_many_requests_share_one_connection(world, client):
    bodies = [os.urandom(MAX_BODY_BYTES), *(os.urandom(n + 1) for n in range(500))]
    all_have_come = asyncio.Barrier(len(bodies))

    async def echo_together(caller, request):
        await all_have_come.wait()
        return await echo(caller, request)

    server = world.add_node(Role.VERIFIER)
    server.serve(echo_together)
    answers = await asyncio.gather(
        *(client.network.send(server.uri, Request("POST", "", body)) for body in bodies)
    )
    assert [answer.body for answer in answers] == bodies
    assert len(client.network._connections[server.uri]) == 1


async def test_a_connection_does_not_grow_with_the_requests_it_has_carried(server, client):
    for _ in range(6):
        await asyncio.gather(
            *(client.network.send(server.uri, Request("GET", "")) for _ in range(500))
        )
    (connection,) = client.network._connections[server.uri]
    assert connection.last_stream == 2 * 3000 - 1 and not connection.streams


async def test_a_request_that_is_given_up_leaves_the_connection_usable(server, client, monkeypatch):
    monkeypatch.setattr("sdcpd.transport.client.SILENCE_LIMIT_S", math.inf)
    await client.network.send(server.uri, Request("GET", ""))
    (connection,) = client.network._connections[server.uri]
    with pytest.raises(Problem) as raised:
        await Peer(client.network, server.uri).call("GET", "never", attempts=2, timeout_s=0.01)
    assert raised.value.code == Code.UNAVAILABLE
    assert (await connection.exchange(Request("POST", "", b"again"))).body == b"again"
    assert connection.last_stream == 2 * 4 - 1 and not connection.streams


async def test_a_server_with_another_instances_certificate_is_refused(world, client):
    impostor = world.add_node(Role.DRAFTER)
    world.authority.issue(Identity(Role.DRAFTER, client.uri), impostor.folder)
    impostor.credentials.refresh()
    impostor.serve(echo)
    with pytest.raises(ConnectionError, match="names another instance"):
        await client.network.send(impostor.uri, Request("GET", ""))


@pytest.mark.parametrize("issued", [timedelta(days=-400), timedelta(days=5)], ids=["old", "early"])
async def test_a_certificate_out_of_its_time_is_renewed_under_live_connections(
    world, server, client, issued
):
    identity = server.credentials.identity
    request = Request("POST", "", b"hello")
    await client.network.send(server.uri, request)
    world.authority.issue(identity, server.folder, now=datetime.now(UTC) + issued)
    server.credentials.refresh()
    newcomer = Client(client.credentials)
    with pytest.raises(OSError, match="certificate"):
        await newcomer.send(server.uri, request)

    world.authority.renew_if_due(identity, server.folder)
    server.credentials.refresh()
    for network in (newcomer, client.network):
        assert (await network.send(server.uri, request)).body == b"hello"
    newcomer.close()


def test_renewal_comes_a_month_early_and_no_earlier(tmp_path):
    authority, identity = Authority(tmp_path / "ca"), Identity(Role.DRAFTER, "https://host:1/")
    for age_days, is_renewed in ((300, False), (340, True)):
        authority.issue(identity, tmp_path, now=datetime.now(UTC) - timedelta(days=age_days))
        before = (tmp_path / "cert.pem").read_bytes()
        authority.renew_if_due(identity, tmp_path)
        assert ((tmp_path / "cert.pem").read_bytes() != before) == is_renewed


def test_keys_are_private_and_the_authority_lasts(tmp_path):
    for name in ("first", "second"):
        Authority(tmp_path / "ca").issue(Identity(Role.ROUTER, "https://[::1]:9/"), tmp_path / name)
    assert (tmp_path / "first/ca.pem").read_bytes() == (tmp_path / "second/ca.pem").read_bytes()
    assert [stat.S_IMODE(key.stat().st_mode) for key in tmp_path.glob("*/key.pem")] == [0o600] * 3


def test_damaged_credentials_get_a_message_that_says_what_to_do(tmp_path):
    Authority(tmp_path / "ca").issue(Identity(Role.ROUTER, "https://host:9/"), tmp_path / "own")
    shutil.copy(tmp_path / "ca/key.pem", tmp_path / "own/key.pem")
    with pytest.raises(UserError, match="sdcpd cert issue"):
        Credentials(tmp_path / "own")
    (tmp_path / "ca/key.pem").write_text("")
    with pytest.raises(UserError, match="is damaged"):
        Authority(tmp_path / "ca")


def test_a_base_uri_has_one_spelling():
    assert str(BaseUri.parse("https://Box.Local/sdcp")) == "https://box.local:443/sdcp/"
    for text in ("http://a/", "https://", "https://a/?b", "https://u@a/", "https://a:x/", "a:1"):
        with pytest.raises(ValueError):
            BaseUri.parse(text)


@pytest.mark.parametrize("goes_away", [False, True])
async def test_a_peer_with_few_streams_or_a_graceful_goaway_loses_no_call(tmp_path, goes_away):
    """The server is written on h2 alone, and answers only once all six requests have come."""
    authority, listener = Authority(tmp_path / "authority"), listen("127.0.0.1", 0)
    uri = f"https://127.0.0.1:{listener.getsockname()[1]}/"
    authority.issue(Identity(Role.VERIFIER, uri), tmp_path / "peer")
    credentials, received = Credentials(tmp_path / "peer"), []

    async def serve(reader, writer):
        connection = H2Connection(H2Configuration(client_side=False))
        limit = {SettingCodes.MAX_CONCURRENT_STREAMS: 100 if goes_away else 2}
        connection.local_settings = Settings(client=False, initial_values=limit)
        connection.initiate_connection()
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(65536):
                events = connection.receive_data(data)
                writer.write(connection.data_to_send())
                for event in (e for e in events if isinstance(e, RequestReceived)):
                    received.append((connection, writer, event.stream_id))
                    if goes_away:
                        writer.write(GoAwayFrame(last_stream_id=event.stream_id).serialize())

    client = Client(credentials)
    async with await asyncio.start_server(serve, sock=listener, ssl=credentials.server_context):
        calls = []
        for _ in range(6):
            calls.append(asyncio.create_task(client.send(uri, Request("GET", ""))))
            await until(lambda: len(received) == len(calls))
            if goes_away:
                await until(lambda: not any(c.has_free_stream for c in client._connections[uri]))
        for connection, writer, stream in received:
            connection.send_headers(stream, [(":status", "204")], end_stream=True)
            writer.write(connection.data_to_send())
        assert [answer.status for answer in await asyncio.gather(*calls)] == [204] * 6
        assert len({writer for _, writer, _ in received}) == (6 if goes_away else 3)
        client.close()
