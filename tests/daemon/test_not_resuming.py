"""A daemon that is to leave an earlier one's background responses alone."""

from tests.support.background import all_events, kill, restart, text_in, until_written
from tests.support.daemon import Daemon, sdcpd


def test_a_chat_with_another_model_costs_no_unfinished_answer(tmp_path, capitals_model, tiny_model):
    with Daemon(tmp_path, capitals_model, "none", context=2048) as daemon:
        asked = {"model": "local", "input": "Go on.", "max_output_tokens": 1000}
        id = daemon.client.responses.create(**asked, background=True).id
        until_written(daemon, id, 5000)
        kill(daemon)
        chat = ("run", tiny_model, "--state-dir", daemon.state, "--max-tokens", 50, "Hi")
        sdcpd(*chat, input="", models_dir=tmp_path / "store")
        restart(daemon)
        events = all_events(daemon.client, id)
        assert len(text_in(events)) == 1000 and events[-1].response.timings["failovers"] == 1
