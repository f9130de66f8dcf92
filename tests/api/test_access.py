import json
import socket
import ssl
import urllib.request

import anthropic
import pytest
from aiohttp.test_utils import make_mocked_request

from sdcpd.api.access import Access
from sdcpd.api_errors import ApiError
from sdcpd.transport.certificates import Authority
from sdcpd.transport.identity import Identity, Role
from tests.support.daemon import BY_LOOKUP, Daemon, sdcpd, user_says, wait_for

PAGE = "https://chat.example"


@pytest.fixture(scope="module")
def keyed(tmp_path_factory, tiny_model):
    settings = {
        "api_keys": "first-secret,second-secret",
        "cors_origins": f'"{PAGE},chrome-extension://*,http://[fd00::1]:*,typo.example"',
        "log_level": "debug",
    }
    with Daemon(tmp_path_factory.mktemp("keyed"), tiny_model, **settings) as running:
        yield running


@pytest.mark.parametrize(
    ("headers", "setting"),
    [
        ({"Host": "rebound.example"}, "allowed_hosts"),
        ({"Origin": PAGE}, "cors_origins"),
        ({"Origin": "null"}, "cors_origins"),
        ({"Origin": "http://localhost.example"}, "cors_origins"),
        ({"Origin": "https://app.example"}, "cors_origins"),
        ({"Host": "docker.internal.example"}, "allowed_hosts"),
        ({"Host": "[::1]:1"}, None),
        ({"Host": "host.docker.internal:11434"}, None),
        ({"Host": "Laptop.local"}, None),
        ({"Host": "ollama:11434"}, None),
        ({"Origin": "http://192.168.1.9:8642", "Host": "192.168.1.9:8642"}, None),
    ],
)
def test_a_foreign_web_page_is_kept_out(tiny_daemon, headers, setting):
    response = tiny_daemon.send("/v1/models", headers=headers)
    assert response.status == (403 if setting else 200)
    assert (setting or "") in response.read().decode()
    assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.parametrize(
    "origin",
    [
        "http://localhost:5173",
        "https://127.0.0.1",
        "http://tauri.localhost",
        "tauri://localhost",
        "app://obsidian.md",
        "file://",
        "vscode-webview://1a2b",
    ],
)
def test_local_pages_and_desktop_apps_get_cors_headers(tiny_daemon, origin):
    for method, status in (("OPTIONS", 204), ("GET", 200)):
        response = tiny_daemon.send("/api/tags", headers={"Origin": origin}, method=method)
        assert (response.status, response.headers["Access-Control-Allow-Origin"]) == (
            status,
            origin,
        )


def test_a_range_of_addresses_fits_no_name_that_begins_like_one():
    access = Access((), "key", ["192.168.*"], ["http://192.168.1.*"], str.encode, str.encode)

    def send(**headers):
        access.check_sender(make_mocked_request("POST", "/", {"Host": "localhost"} | headers))

    send(Origin="http://192.168.1.9:3000")
    with pytest.raises(ApiError, match="cors_origins"):
        send(Origin="http://192.168.1.example")
    with pytest.raises(ApiError, match="allowed_hosts"):
        send(Host="192.168.1.example")


def test_every_route_but_health_and_the_page_needs_a_key(keyed):
    wrong = {"Authorization": "Bearer first-secreT"}
    for path in ("/v1/models", "/status", "/metrics", "/v1/chat/completions", "/tokenize"):
        assert keyed.send(path, headers=wrong).status == 401
    assert [keyed.send(path, headers=wrong).status for path in ("/health", "/")] == [200, 200]
    client = anthropic.Anthropic(base_url=keyed.url, api_key="second-secret")
    assert client.messages.count_tokens(model="any", messages=user_says("Hi")).input_tokens
    assert keyed.send("/cache", method="DELETE").status == 403


def test_cors_is_for_the_configured_origins_only(keyed):
    asking = {"Authorization": "", "Access-Control-Request-Headers": "authorization"}
    preflight = keyed.send("/v1/completions", headers=asking | {"Origin": PAGE}, method="OPTIONS")
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (
        204,
        "authorization",
    )
    assert "'typo.example': it lacks a scheme" in keyed.log.read_text()
    wanted = (PAGE, "chrome-extension://abc", "http://[fd00::1]:3000")
    for origin in (*wanted, PAGE + ".evil", "moz-extension://abc", "http://f:3000"):
        allowed = origin if origin in wanted else None
        request = {"prompt": "a", "max_tokens": 1, "stream": True}
        response = keyed.send("/v1/completions", request, {"Origin": origin})
        assert response.headers["Access-Control-Allow-Origin"] == allowed


def test_no_kv_or_drafted_text_passes_between_keys(keyed):
    def timings(key):
        request = {
            "messages": user_says("a shared start " * 20),
            "temperature": 0,
            "max_tokens": 40,
            **BY_LOOKUP,
        }
        reply = keyed.send("/v1/chat/completions", request, {"Authorization": f"Bearer {key}"})
        return json.load(reply)["timings"]

    first, again, other = timings("first-secret"), timings("first-secret"), timings("second-secret")
    # Other tests use the first key, so its first request may find the start of a prompt cached.
    assert again["cache_n"] > first["cache_n"] + 100
    assert other["cache_n"] == 0
    assert again["draft_n_accepted"] > other["draft_n_accepted"] + 10


def test_the_log_holds_no_prompt_and_no_key(keyed):
    keyed.say("confidential", max_tokens=3, response_format={"type": "json_object"})
    keyed.send("/v1/chat/completions?key=first-secret", {"messages": "confidential"})
    with socket.create_connection(("127.0.0.1", keyed.port)) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nAuthorization : Bearer first-secret\r\n\r\n")
        assert b" 400 " in connection.recv(100)
    log = keyed.log.read_text()
    assert "tokens at" in log and "confidential" not in log and "-secret" not in log


def test_a_reader_that_never_reads_stalls_nobody(keyed):
    body = json.dumps({"prompt": "a", "n": 4, "logprobs": 20, "max_tokens": 200, "stream": True})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nX-Api-Key: {keyed.key}\r\n"
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(("127.0.0.1", keyed.port))
        connection.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode())
        wait_for(lambda: keyed.status()["sessions"]["active"])
        assert keyed.chat("Hi", max_tokens=20).usage.completion_tokens == 20
        wait_for(lambda: not keyed.status()["sessions"]["active"])


def test_the_api_can_be_served_over_tls(tmp_path, tiny_model):
    Authority(tmp_path / "ca").issue(Identity(Role.ROUTER, "https://127.0.0.1:1/"), tmp_path)
    files = {"tls_certificate": tmp_path / "cert.pem", "tls_key": tmp_path / "key.pem"}
    daemon = Daemon(tmp_path, tiny_model, **files).launch()
    try:
        wait_for(lambda: "Ready" in daemon.log.read_text())
        context = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        url = daemon.url.replace("http", "https")
        assert urllib.request.urlopen(f"{url}/health", context=context).status == 200
        assert daemon.health() is None
        assert ": ok" in sdcpd("status", "--state-dir", daemon.state).stdout

        Authority(tmp_path / "new").issue(Identity(Role.ROUTER, "https://127.0.0.1:1/"), tmp_path)
        sdcpd("reload", "--state-dir", daemon.state)
        renewed = ssl.create_default_context(cafile=tmp_path / "ca.pem")
        assert urllib.request.urlopen(f"{url}/health", context=renewed).status == 200
    finally:
        daemon.stop()
    assert "tls_key" in sdcpd("serve", status=78, tls_certificate=tmp_path / "cert.pem").stderr
