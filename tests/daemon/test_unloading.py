"""What `serve` still holds after a model has been unloaded."""

import gc
import json
import sys
import weakref
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from sdcpd.config.catalogue import Catalogue
from sdcpd.config.settings import Config
from sdcpd.models.store import ModelStore
from sdcpd.processes.forking.call_memory import CallMemory
from sdcpd.serve.hosting.deployer import Deployer
from sdcpd.serve.hosting.model_finder import ModelVersion
from tests.support.daemon import Daemon, wait_for
from tests.support.tiny_gguf import write_gguf


def mapped_arenas(pid):
    return Path(f"/proc/{pid}/maps").read_text().count("sdcpd-rows")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_unloaded_model_leaves_no_shared_memory_or_descriptor_behind(tmp_path):
    model = write_gguf(tmp_path / "tiny.gguf", num_layers=1)
    with Daemon(tmp_path, model, own_drafters="false", models_dir=tmp_path / "store") as daemon:
        serve = psutil.Process(daemon.process.pid)

        def generate(**fields):
            with daemon.send("/api/generate", {"model": "tiny", "stream": False} | fields) as reply:
                assert json.load(reply)["done"]

        def use_and_unload():
            generate(prompt="Hi", options={"num_predict": 1})
            assert mapped_arenas(serve.pid)
            generate(keep_alive=0)
            wait_for(lambda: not daemon.status()["models"])
            assert not mapped_arenas(serve.pid)

        use_and_unload()
        num_descriptors = serve.num_fds()
        use_and_unload()
        wait_for(lambda: serve.num_fds() <= num_descriptors)


async def test_a_closed_vocabulary_is_freed_before_the_next_is_opened(tmp_path, capitals_model):
    config = Config(model=str(capitals_model), models_dir=str(tmp_path))
    catalogue = Catalogue(config)
    file = ModelStore(tmp_path).identify_file(capitals_model, "capitals")
    version = ModelVersion(catalogue.default.entry, file.digest, file)
    memory = CallMemory(lambda: 1 << 32)
    deployer = Deployer(SimpleNamespace(config=config), catalogue, None, None, memory)
    gc.disable()  # or a collection might come by chance
    try:
        async with deployer.open_preparer(version) as preparer:
            vocabulary = weakref.ref(preparer.vocabulary)
        del preparer
        async with deployer.open_preparer(version):
            assert vocabulary() is None
    finally:
        gc.enable()
