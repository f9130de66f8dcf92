"""Files of real repositories, as their makers published them."""

from pathlib import Path

from huggingface_hub import hf_hub_download

SETTINGS = ("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json")


def original_files(repository, *names):
    """Returns a folder with the repository's settings, its tokenizer and these further files.

    They are asked for by name, since a mirror of the hub may not list a repository's tree.
    """
    paths = [hf_hub_download(repository, name) for name in (*SETTINGS, *names)]
    return Path(paths[0]).parent
