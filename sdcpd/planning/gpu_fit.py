"""Decides what is left to the CPU when models do not fit in a GPU's free memory."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from sdcpd.planning.placement import ModelPlacement
from sdcpd.planning.probing import GpuMemory

# Allowed for each worker on each device, for the driver's context and the buffers of a pass.
DEVICE_RESERVE_BYTES = 768 << 20


def has_room(gpu: GpuMemory, models: Sequence[ModelPlacement], context: int, sessions: int) -> bool:
    reserve = DEVICE_RESERVE_BYTES * gpu.num_devices
    needs = (model.gpu_bytes(context, sessions) + reserve for model in models if model.gpu_layers)
    return sum(needs) <= gpu.free_bytes


def fit_to_gpu(
    gpu: GpuMemory,
    models: Sequence[ModelPlacement],
    context: int,
    sessions: int,
    may_move_drafters: bool,
) -> tuple[ModelPlacement, ...]:
    """Moves parts of the models to the CPU until the rest fits on the GPU.

    `models` is the target, wholly on the GPU, and then its drafters, which give way first.
    """
    target, *drafters = models
    for index in reversed(range(len(drafters)) if may_move_drafters else ()):
        if not has_room(gpu, [target, *drafters], context, sessions):
            drafters[index] = replace(drafters[index], gpu_layers=0)
    for smaller in _ever_less_on_gpu(target):
        if has_room(gpu, [smaller, *drafters], context, sessions):
            return (smaller, *drafters)
    return (replace(target, gpu_layers=0), *drafters)


def _ever_less_on_gpu(model: ModelPlacement) -> Iterator[ModelPlacement]:
    """Yields ever less on the GPU: first fewer experts, which are seldom read, then layers."""
    yield model
    mixtures = [layer for layer, size in enumerate(model.file.expert_bytes) if size]
    for count in range(1, len(mixtures) + 1):
        # They are spread evenly, since llama.cpp divides layers among devices by their number.
        layers = tuple(mixtures[index * len(mixtures) // count] for index in range(count))
        yield replace(model, cpu_expert_layers=layers)
    for count in range(model.file.num_layers, 1, -1):
        fewer = replace(model, gpu_layers=count)
        layers = tuple(layer for layer in mixtures if layer >= fewer.num_cpu_layers)
        yield replace(fewer, cpu_expert_layers=layers)
