import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from sdcpd.daemon.config import Config
from tests.support.daemon import Daemon, sdcpd
from tests.support.tiny_checkpoint import write_checkpoint

SMALLEST = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_configure():
    for name in [name for name in os.environ if name.startswith("SDCPD_")]:
        if name != "SDCPD_MODELS_DIR":
            del os.environ[name]
    # The developer's own settings stay out, and so does a system service when run as root.
    os.environ["XDG_CONFIG_HOME"] = os.devnull
    os.environ.setdefault("SDCPD_MODELS_DIR", str(Config().models_path))


def pulled(spec):
    return Path(sdcpd("pull", spec).stdout.splitlines()[-1])


@pytest.fixture(scope="session")
def original_135m():
    """The safetensors repository itself."""
    return Path(snapshot_download(SMALLEST, allow_patterns=["model.safetensors", "*.json"]))


@pytest.fixture(scope="session")
def model_135m():
    return pulled(f"{SMALLEST}:Q8_0")


@pytest.fixture(scope="session")
def model_360m():
    return pulled("HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A GGUF file with random weights and a vocabulary of its own. It loads in no time."""
    folder = tmp_path_factory.mktemp("tiny")
    spec = f"{write_checkpoint(folder / 'tiny')}:Q4_0"
    return Path(sdcpd("pull", spec, models_dir=folder / "store").stdout.splitlines()[-1])


@pytest.fixture(scope="session")
def daemon(tmp_path_factory, model_360m, model_135m):
    """Shared by the tests that only send it requests."""
    with Daemon(tmp_path_factory.mktemp("daemon"), model_360m, model_135m) as running:
        yield running
