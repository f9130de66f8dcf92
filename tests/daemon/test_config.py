import codecs
import re
import tomllib
from pathlib import Path

import pytest

from sdcpd.daemon.config import Config, load_config
from sdcpd.errors import ConfigurationError

EXAMPLE = Path(__file__).parents[2] / "config" / "sdcpd.toml"


@pytest.fixture
def load(tmp_path):
    def load(content, flags=None, **environment):
        data = content if isinstance(content, bytes) else content.encode()
        (tmp_path / "sdcpd.toml").write_bytes(data)
        return load_config(tmp_path / "sdcpd.toml", flags or {}, environment)

    return load


def test_the_example_shows_every_setting_with_its_default(load):
    uncommented = re.sub(r"^#(?=\w+ = )", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    assert tomllib.loads(uncommented).keys() == set(Config.__struct_fields__)
    assert load(uncommented) == load(EXAMPLE.read_text()) == Config()


def test_flags_override_variables_which_override_the_file(load):
    config = load(
        "port = 1\nthreads = 1\nsessions = 1",
        {"port": 3, "host": None},
        SDCPD_PORT="2",
        SDCPD_THREADS="2",
        SDCPD_API_KEYS="a, b",
    )
    assert (config.port, config.threads, config.sessions) == (3, 2, 1)
    assert config.api_keys == ("a", "b")


def test_naming_a_model_drops_the_drafters_of_another(load):
    assert load('model = "a/b"').drafts == ()
    assert load('model = "a/b"\ndrafts = ["a/c"]', {"model": "d/e"}).drafts == ()
    assert load('model = "a/b"', {"drafts": ("a/c",)}).drafts == ("a/c",)


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + b"# settings\r\nport = 7\r\n",
        "port = 7\r\n".encode("utf-16"),
        b'# settings\rport = "7"',
    ],
)
def test_a_file_is_read_as_editors_save_it(load, data):
    assert load(data).port == 7


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("prot = 1", "'prot' .* Did you mean 'port'"),
        ("port = 70000", "'port' .* is not valid"),
        ('kernels = "neon"', "Choose from auto"),
        ('trusted_drafters = ["http://a"]', "not a base URI"),
        ("port = ", "cannot be read as TOML"),
        (b"\n# caf\xe9", "line 2 is not UTF-8"),
    ],
)
def test_a_mistake_is_named(load, content, message):
    with pytest.raises(ConfigurationError, match=message):
        load(content)
