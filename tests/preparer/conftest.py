from datetime import datetime
from types import SimpleNamespace

import pytest


@pytest.fixture(autouse=True, scope="module")
def unchanging_date():
    """Some templates print today's date, so two renderings would differ across midnight."""
    now = datetime.now()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("sdcpd.preparer.template.datetime", SimpleNamespace(now=lambda: now))
        yield
