"""Each family reads images as llama.cpp's own helpers do, and as llama-server does."""

import pytest

from sdcpd.bench.own_peer import own_peer
from tests.support.daemon import DaemonOfModels
from tests.support.stock_images import (
    ASKED,
    CHATS,
    TOLERANCE,
    Reading,
    fresh_process,
    messages_of,
    reading_by,
    stock_reading,
    write_pair,
)

IN_A_GRID = ("a position for each row", "rows for columns", "text one position late")
MISTAKES = {
    "idefics3": ("rows in reverse", "the other mask"),
    "qwen3vl": (*IN_A_GRID, "no deepstack", "the other mask"),
    "qwen35": IN_A_GRID,
    "gemma3": ("rows in reverse", "the other mask"),
    "gemma4": ("rows in reverse", "the other mask"),
}


@pytest.fixture(scope="module", params=MISTAKES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {name: write_pair(tmp_path_factory.mktemp(name), name) for name in MISTAKES}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory, pairs):
    models = {name: (model, {}) for name, (model, _) in pairs.items()}
    with DaemonOfModels(tmp_path_factory.mktemp("daemon"), models, max_loaded_models=1) as running:
        yield running


@pytest.fixture
def pair(pairs, family):
    return pairs[family]


@pytest.fixture(scope="module")
def ours(daemon, family):
    daemon.current = family
    return {name: reading_by(daemon, chat) for name, chat in CHATS.items()}


@pytest.fixture(scope="module")
def process():
    with fresh_process() as running:
        yield running


@pytest.mark.parametrize("chat", CHATS)
def test_the_logprobs_are_mtmds_and_a_mistake_would_show(ours, pair, family, chat, process):
    def distance(mistake=None):
        job = process.submit(stock_reading, pair, CHATS[chat], ours[chat].text, mistake)
        return ours[chat].distance(job.result())

    assert distance() < TOLERANCE
    assert distance("none") < TOLERANCE
    for mistake in MISTAKES[family]:
        assert distance(mistake) > 3 * TOLERANCE, mistake


async def test_the_logprobs_are_llama_servers(pytestconfig, ours, pair, tmp_path):
    if not (program := pytestconfig.getoption("llama_server")):
        pytest.skip("needs --llama-server")
    flags = ("--mmproj", str(pair[1]), "-c", "1024", "-np", "1", "-t", "1")
    async with own_peer(program, pair[0], flags, tmp_path, tmp_path / "log") as api:
        for name, chat in CHATS.items():
            body = {"messages": messages_of(chat), "cache_prompt": False} | ASKED
            theirs = Reading.of(await api.ask("POST", "/v1/chat/completions", body))
            distance = ours[name].distance(theirs)
            print(f"{pair[0].stem}, {name}: logprobs within {distance:.4f}")
            assert distance < TOLERANCE
