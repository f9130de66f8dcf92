"""How a model that embeds or reranks will run, and what its worker needs to know."""

from dataclasses import dataclass

from sdcpd.config.settings import Config, ModelSettings
from sdcpd.config.tuning import Tuning
from sdcpd.errors import UserError
from sdcpd.models.identity import ModelFile, Outline
from sdcpd.planning.hardware import default_threads
from sdcpd.planning.layout import layers_on_gpu, wanted_context
from sdcpd.processes.child import Launch
from sdcpd.processes.environment import worker_environment
from sdcpd.sizes import show_size

# An input is computed in one pass, whose memory and time grow faster than its length.
MAX_DEFAULT_CONTEXT = 4096
# Processor time for tokenising one slice. After that the worker ends by SIGPROF.
TOKENISING_LIMIT_S = 10.0
# Python, llama.cpp and a tokenizer, without the vocabulary or the code that all workers share.
PROCESS_BYTES = 70 << 20
BYTES_PER_VOCABULARY_ENTRY = 1000


@dataclass(frozen=True)
class EncoderPlan:
    """An encoder's whole configuration, settled before any other model is unloaded for it."""

    entry: ModelSettings
    file: ModelFile
    context: int
    gpu_layers: int
    needed_bytes: int
    threads: int
    kernels: str
    tuning: Tuning
    fixed_threads: bool
    log_level: str
    # The descriptor of the CoreShare, which the worker inherits.
    core_share: int | None = None
    tokenising_limit_s: float = TOKENISING_LIMIT_S
    # These models are small, and a retrieval script needs one beside its chat model.
    needs_gpu_alone = False

    @property
    def gpu_bytes(self) -> int:
        return self.file.file_bytes if self.gpu_layers else 0

    @property
    def total_bytes(self) -> int:
        return self.needed_bytes + self.gpu_bytes

    def launch(self) -> Launch:
        inherited = () if self.core_share is None else (self.core_share,)
        return Launch("sdcpd.encoder.main", self, inherited, worker_environment())


def plan_encoder(
    config: Config, entry: ModelSettings, file: ModelFile, memory_bytes: int
) -> EncoderPlan:
    """Chooses the context and the device. Raises UserError if the model cannot fit."""
    context = context_for(entry, file.outline)
    needed = needed_bytes(file, context)
    if needed > memory_bytes:
        raise UserError(
            f"{file.name} needs {show_size(needed)} with a context of {context}, but "
            f"{show_size(memory_bytes)} is free. Choose a smaller model or context."
        )
    gpu_layers = layers_on_gpu(entry.gpu_layers, "gpu_layers")
    threads = config.threads or default_threads()
    return EncoderPlan(
        entry,
        file,
        context,
        gpu_layers,
        needed,
        threads,
        config.kernels,
        config.kernel_tuning,
        config.fixed_threads,
        config.log_level,
    )


def context_for(entry: ModelSettings, outline: Outline) -> int:
    """Returns the context that a model of any kind gets, unless memory is short."""
    if outline.kind == "chat":
        return wanted_context(entry, outline.trained_context)
    usual = min(outline.usual_context or outline.trained_context, MAX_DEFAULT_CONTEXT)
    # BERT has no position beyond those that it was trained for, and llama.cpp would abort there.
    return min(entry.context or usual, outline.trained_context)


def needed_bytes(file: ModelFile, context: int) -> int:
    """Estimates, on the safe side, the worker's memory after an input of `context` tokens."""
    # A reranker's worker copies its table of tokens, which may be most of the file.
    weights = file.file_bytes * (2 if file.kind == "reranker" else 1)
    activations = 4 * (8 * file.hidden_size + 3 * file.feed_forward_size)
    # The mask that says which tokens see which, of which a sliding window needs a second.
    masks = 2 * 6 * context
    vocabulary = BYTES_PER_VOCABULARY_ENTRY * file.vocabulary_size
    per_token = file.kv_bytes_per_token + activations + masks
    return PROCESS_BYTES + vocabulary + weights + context * per_token
