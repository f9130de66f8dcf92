import threading

import pytest

from tests.support.daemon import sdcpd
from tests.support.stand_in_hub import StandInHub


@pytest.fixture
def hub(tmp_path, tiny_model):
    with StandInHub() as server:
        server.settings = {
            "HF_ENDPOINT": server.url,
            "HF_HOME": tmp_path / "hf",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "models_dir": tmp_path / "store",
        }
        server.pull = lambda spec, status=0: sdcpd("pull", spec, status=status, **server.settings)
        server.repositories["own/gguf"] = {
            "Tiny-Q4_0.gguf": tiny_model.read_bytes(),
            "Tiny-Q4_0_4_4.gguf": b"another",
            "Tiny-Q8_0.gguf": tiny_model.read_bytes()[:-100],
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_finish.set()
        server.shutdown()
