"""The settings, with their types and defaults."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
from msgspec import Meta, Struct
from msgspec.structs import asdict

from sdcpd.config.tuning import UNTUNED, Tuning

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct:Q4_0"
DEFAULT_DRAFTS = (
    "HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M",
    "HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0",
)
# The `model` of a table that holds the settings of every stored model without a table.
ANY_STORED_MODEL = "*"
# What `kernels = "auto"` becomes where llama.cpp's were timed as quicker. No user sets it.
SLOWER = "slower"
# What `kernels` becomes for a model whose experts are read from its file as they are needed.
PAGED = "paged"
# Why there is no GPU, where no driver is to blame.
NO_GPU_MODULE = "llama.cpp was built for the CPU alone"
MAX_FILE_BYTES = 1 << 20

Text = Annotated[str, Meta(min_length=1)]
Port = Annotated[int, Meta(ge=0, le=65535)]
Size = Annotated[int, Meta(ge=0, le=1 << 42)]
Budget = Size | Literal["auto"]
Drafts = Annotated[tuple[Text, ...], Meta(max_length=16)] | Literal["auto"]
Folders = Annotated[tuple[Text, ...], Meta(max_length=64)]
StopStrings = Annotated[tuple[Text, ...], Meta(max_length=64)]
Count = Annotated[int, Meta(ge=0, lt=1 << 32)] | Literal["auto"]
Seed = Annotated[int, Meta(ge=0)] | Literal["auto"]
Context = Annotated[int, Meta(ge=0, le=1 << 20)]
Layers = Annotated[int, Meta(ge=0, le=10_000)] | Literal["auto", "all"]
TuningSetting = Tuning | Literal["auto"]
KvType = Literal["f16", "q8_0", "q4_0"]
Thinking = bool | Annotated[int, Meta(ge=0, le=1 << 20)] | Literal["auto", "low", "medium", "high"]
SamplingSource = Literal["api", "recommended"]
Temperature = Annotated[float, Meta(ge=0, le=100)] | Literal["auto"]
Share = Annotated[float, Meta(ge=0, le=1)] | Literal["auto"]
RepeatPenalty = Annotated[float, Meta(ge=0.01, le=100)] | Literal["auto"]
Penalty = Annotated[float, Meta(ge=-2, le=2)] | Literal["auto"]


class SamplingSettings(Struct, frozen=True, kw_only=True):
    """The values for sampling that a model's requests get if they state none."""

    temperature: Temperature = "auto"
    top_k: Count = "auto"
    top_p: Share = "auto"
    min_p: Share = "auto"
    typical_p: Share = "auto"
    repeat_penalty: RepeatPenalty = "auto"
    repeat_last_n: Count = "auto"
    presence_penalty: Penalty = "auto"
    frequency_penalty: Penalty = "auto"
    seed: Seed = "auto"


class ModelSettings(SamplingSettings, frozen=True, kw_only=True):
    """All that can be set for one model, at the top of the file or in a table of `[[models]]`."""

    model: Text
    name: str = ""
    drafts: Drafts = "auto"
    context: Context = 0
    chat_template: str = ""
    projector: Text = "auto"
    lora: str = ""
    lora_scale: Annotated[float, Meta(ge=-100, le=100)] = 1.0
    image_tokens: Annotated[int, Meta(ge=0, le=16_384)] = 0
    gpu_layers: Layers = "auto"
    draft_gpu_layers: Layers = "auto"
    kv_type: KvType = "f16"
    system: str = ""
    thinking: Thinking = "auto"
    sampling: SamplingSource = "recommended"
    stop: StopStrings = ()
    max_tokens: Context = 0
    truncate: bool = False

    @property
    def named_drafts(self) -> tuple[str, ...]:
        return () if self.drafts == "auto" else self.drafts

    @property
    def are_drafts_optional(self) -> bool:
        """Whether sdcpd chose the drafters, in which case the model is served without them too."""
        return self.drafts == "auto" or (self.model, self.drafts) == (DEFAULT_MODEL, DEFAULT_DRAFTS)


# These fit only the model for which they were written, so no other model inherits them.
NOT_INHERITED = (
    *("model", "name", "drafts", "context", "chat_template", "projector"),
    *("lora", "lora_scale"),
)
# These only complete requests, so names that differ in nothing else can share a loaded model.
REQUEST_DEFAULTS = (
    *SamplingSettings.__struct_fields__,
    *("system", "thinking", "sampling", "stop", "max_tokens"),
)


def merged(top: Mapping[str, Any], table: Mapping[str, Any]) -> ModelSettings:
    """Returns a table's settings, completed from the top of the file and then from the defaults."""
    inherited = top.keys() & set(ModelSettings.__struct_fields__) - set(NOT_INHERITED)
    return ModelSettings(**{key: top[key] for key in inherited} | dict(table))


def without_request_defaults(entry: ModelSettings) -> ModelSettings:
    return ModelSettings(**{k: v for k, v in asdict(entry).items() if k not in REQUEST_DEFAULTS})


class Config(ModelSettings, frozen=True, kw_only=True):
    """The daemon's settings, with its default model's. config/sdcpd.toml explains each."""

    model: Text = DEFAULT_MODEL
    drafts: Drafts = DEFAULT_DRAFTS
    # The further models, each already merged with the top of the file.
    models: Annotated[tuple[ModelSettings, ...], Meta(max_length=256)] = ()
    max_loaded_models: Annotated[int, Meta(ge=1, le=64)] = 8
    overcommit: bool = False
    require_gpu: bool = False
    gpu_memory: Budget = "auto"
    sessions: Annotated[int, Meta(ge=0, le=64)] = 0
    threads: Annotated[int, Meta(ge=0, le=1024)] = 0
    fixed_threads: bool = False
    kernels: Literal["auto", "avx512_vnni", "avx512", "avx_vnni", "avx2", "i8mm", "neon", "off"] = (
        "auto"
    )
    tuning: TuningSetting = "auto"
    rule: Literal["auto", "2", "192"] = "auto"
    idle_minutes: Annotated[float, Meta(ge=0, le=1e6)] = 0
    host: Text = "127.0.0.1"
    port: Port = 8642
    api_keys: tuple[Text, ...] = ()
    allow_unauthenticated: bool = False
    allowed_hosts: tuple[Text, ...] = ()
    cors_origins: tuple[Text, ...] = ()
    tls_certificate: str = ""
    tls_key: str = ""
    sdcp_host: Text = "127.0.0.1"
    sdcp_port: Port = 0
    trusted_drafters: tuple[Text, ...] = ()
    own_drafters: bool = True
    cache_memory: Budget = "auto"
    cache_disk: Budget = "auto"
    cache_hours: Annotated[float, Meta(gt=0, le=1e6)] = 168
    response_hours: Annotated[float, Meta(ge=0, le=1e6)] = 24
    response_disk: Size = 1 << 30
    flush_each_round: bool = False
    stop_seconds: Annotated[float, Meta(ge=0, le=86_400)] = 30
    state_dir: str = ""
    models_dir: str = ""
    # "auto" among them stands for the folders of Ollama, LM Studio and Hugging Face.
    model_folders: Folders = ("auto",)
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    @property
    def default_model(self) -> ModelSettings:
        return ModelSettings(**{key: getattr(self, key) for key in ModelSettings.__struct_fields__})

    @property
    def kernel_tuning(self) -> Tuning:
        """The tuning for a worker. KernelChoice has replaced "auto" by what it timed, if it ran."""
        return UNTUNED if self.tuning == "auto" else self.tuning

    @property
    def idle_s(self) -> float:
        return 60 * self.idle_minutes or math.inf

    @property
    def has_tls(self) -> bool:
        return bool(self.tls_certificate or self.tls_key)

    @property
    def state_path(self) -> Path:
        return _folder(self.state_dir or platformdirs.user_state_path("sdcpd") / "state")

    @property
    def models_path(self) -> Path:
        return _folder(self.models_dir or platformdirs.user_data_path("sdcpd") / "models")


def _folder(path: str | Path) -> Path:
    return Path(os.path.expanduser(path)).absolute()
