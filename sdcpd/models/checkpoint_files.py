"""Which files of a Hugging Face checkpoint go into the GGUF files that are made from it."""

from pathlib import Path

POOLING_FOLDER = "1_Pooling"
SETTINGS_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    # In these, a model that sees says how its images are prepared, and where they go in a chat.
    "preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    # In these, sentence-transformers says how a text's tokens become one vector.
    "modules.json",
    f"{POOLING_FOLDER}/config.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
)


def weight_files(names: list[str]) -> list[str]:
    """Picks out model*.safetensors. Some repositories hold a second copy under another name."""
    return sorted(
        n for n in names if n.startswith("model") and n.endswith(".safetensors") and "/" not in n
    )


def files_to_convert(folder: Path) -> list[Path]:
    """Lists the settings and the weights of the checkpoint in a folder."""
    names = [path.name for path in folder.iterdir()]
    settings = [name for name in SETTINGS_FILES if (folder / name).is_file()]
    return [folder / name for name in settings + weight_files(names)]
