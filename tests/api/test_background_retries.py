"""A background response has no client to send it again, so it does that itself."""

from types import SimpleNamespace

import pytest

from sdcpd.api.dialects.openai.responses import background
from sdcpd.api.dialects.openai.responses.call import ResponsesCall
from sdcpd.api.dialects.openai.responses.journal import Journal
from sdcpd.api_errors import ApiError
from sdcpd.response_store.file_format import Contents
from sdcpd.response_store.folder import Key


@pytest.mark.parametrize(
    ("statuses", "num_tried"), [([422, 503], 1), ([503] * 9, 3), ([429] * 9 + [503, 422, 503], 11)]
)
async def test_only_faults_that_may_pass_are_tried_again(monkeypatch, statuses, num_tried):
    monkeypatch.setattr(background, "RETRY_S", 0)
    numbered = enumerate(statuses, 1)

    def use(*_):
        number, status = next(numbered)
        raise ApiError(f"Try {number}", status=status, code="model_not_loaded")

    call = ResponsesCall(b'{"input": "Hi", "background": true}')
    created = {"type": "response.created", "response": call.queued("0", "m", is_stored=False)}
    journal = Journal(Key("", "0"), None, [created])
    services = background.Services(SimpleNamespace(use=use), None, None)
    await background.BackgroundResponse("0", Contents(), journal, services).run(call, "a test")
    assert journal.events[-1]["response"]["error"]["message"] == f"Try {num_tried}"
