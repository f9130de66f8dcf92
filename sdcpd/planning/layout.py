"""Where each model of a deployment runs, and how much context and how many sessions fit."""

import logging
from collections.abc import Callable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from sdcpd.config.settings import Config, Layers, ModelSettings
from sdcpd.errors import ConfigurationError, UserError
from sdcpd.models.identity import ModelFile
from sdcpd.models.mtp import as_drafter
from sdcpd.planning.gpu_fit import DEVICE_RESERVE_BYTES, fit_to_gpu, gpu_charge, has_room
from sdcpd.planning.placement import ALL_LAYERS, LARGE_STATE_BYTES, ModelPlacement
from sdcpd.planning.probing import GpuMemory, ask_gpu_memory, find_gpus, has_gpu
from sdcpd.planning.projector_placement import ProjectorPlacement
from sdcpd.sizes import show_size

MAX_DEFAULT_CONTEXT = 32_768
MIN_DEFAULT_CONTEXT = 2048
# A default context shrinks only to this once weights are left out of the GPU, or out of memory.
USEFUL_CONTEXT = 8192
MAX_DEFAULT_SESSIONS = 8
TOKENS_PER_DEFAULT_SESSION = 512
# llama.cpp rounds a context up to a multiple of this.
CONTEXT_STEP = 256
# A default context leaves the rest of the memory to saved KV and to the machine's other work.
DEFAULT_MEMORY_SHARE = 0.9
# Models stay loaded together within this share, so a small one fits beside one that was fitted.
SHARED_MEMORY_SHARE = 0.95
# The room for an encoder has this share more, since free memory is never quite the same twice.
DRIFT_SHARE = 0.01
# Room for an encoder, which may never be asked for, leaves at least this share of the context.
MIN_SHARE_OF_CONTEXT = 1 / 3
# The most of a mixture's experts that may be left on disk.
MAX_PAGED_SHARE = 0.75
# Measured: the processes that prepare a model's prompts, and a drafter that has no model.
PREPARER_BYTES = 80 << 20
PREPARER_BYTES_PER_VOCABULARY_ENTRY = 500
LOOKUP_DRAFTER_BYTES = 50 << 20
# Where a recurrent state is large, there are fewer sessions by default.
LARGE_STATE_SESSIONS = 4
# Each snapshot is one more state for every sequence, and lets drafts be one token longer cheaply.
MAX_SNAPSHOTS = 7
SNAPSHOT_SHARE_OF_WEIGHTS = 0.3
MIN_SNAPSHOT_BUDGET = 150 << 20

log = logging.getLogger(__name__)


class Layout(Struct, frozen=True):
    """How one model and its drafters will run, with estimates of their memory."""

    target: ModelPlacement
    drafters: tuple[ModelPlacement, ...]
    context: int
    sessions: int
    # What its processes besides `serve` and the models' workers take.
    other_bytes: int = 0
    # The GPU memory that all models share, if it is known and this one has a use for it.
    gpu: GpuMemory | None = None
    # The memory that was left for encoders when its context was chosen.
    encoder_bytes: int = 0
    projector: ProjectorPlacement | None = None
    # A sentence, if the model has a projector but must do without it.
    why_blind: str | None = None

    @property
    def models(self) -> tuple[ModelPlacement, ...]:
        return (self.target, *self.drafters)

    @property
    def gpu_bytes(self) -> int:
        of_models = sum(model.gpu_bytes(self.context, self.sessions) for model in self.models)
        return of_models + (self.projector.gpu_bytes if self.projector else 0)

    @property
    def gpu_charge(self) -> int:
        """What it counts for when models share a GPU."""
        num_devices = self.gpu.num_devices if self.gpu else 1
        charge = gpu_charge(self.models, self.context, self.sessions, num_devices)
        if self.projector and self.projector.uses_gpu:
            charge += self.projector.gpu_bytes + DEVICE_RESERVE_BYTES
        return charge

    @property
    def total_bytes(self) -> int:
        on_cpu = sum(model.cpu_bytes(self.context, self.sessions) for model in self.models)
        if self.projector:
            on_cpu += self.projector.cpu_bytes(self.target.file.vocabulary_size)
            on_cpu += self.projector.verifier_bytes(self.target.kv_bytes_per_token)
        return on_cpu + self.other_bytes + self.gpu_bytes

    @property
    def needed_bytes(self) -> int:
        """The part of the machine's own memory that it takes, with an integrated GPU's."""
        return self.total_bytes - (0 if self.gpu and self.gpu.is_integrated else self.gpu_bytes)


def lay_out(
    config: Config,
    entry: ModelSettings,
    files: Sequence[ModelFile],
    memory_bytes: int,
    cached_bytes: int = 0,
    gpu_memory: Callable[[], GpuMemory | None] = ask_gpu_memory,
    encoder_needs: Callable[[], Sequence[int]] = tuple,
    earlier: Layout | None = None,
    projector: ProjectorPlacement | None = None,
) -> Layout:
    """Chooses the devices, context and sessions for `files`: a target, and then its drafters.

    Where memory is short, it gives up in turn: part of a default context, an optional projector,
    optional drafters, and keeping all experts in memory. Raises UserError if they still do not fit.

    `memory_bytes` is free, and the prefix cache's memory tier holds `cached_bytes` besides.
    `gpu_memory` is what it may have there if other models make way. This may wait for a probe.
    `encoder_needs` lists amounts of memory worth leaving free, the best first. `earlier` is how
    the model ran when it was last loaded.
    """
    if config.require_gpu:
        _demand_gpu("require_gpu")
    target_file = files[0]
    if target_file.is_head:
        raise ConfigurationError(
            f"{target_file.path} is an MTP head, which cannot run without its model. Serve that "
            "model, and name this file in its `drafts`."
        )
    configured = _configured_context(config, entry, target_file)
    wanted = configured or wanted_context(entry, target_file.trained_context)
    layout = _with_context(config, _place(config, entry, files, projector, memory_bytes), wanted)
    if any(model.gpu_layers for model in layout.models):
        least = configured or max(USEFUL_CONTEXT, earlier.context if earlier else 0)
        layout = _on_gpu(config, entry, layout, least, gpu_memory())
    reserved_bytes = unfilled_cache_bytes(config, cached_bytes)
    if not configured:
        fitted = _fitted(config, layout, memory_bytes - reserved_bytes, encoder_needs)
        layout = _as_earlier(config, layout, fitted, earlier, memory_bytes) or fitted

    def again(files: Sequence[ModelFile], projector: ProjectorPlacement | None) -> Layout:
        return lay_out(
            config,
            entry,
            files,
            memory_bytes,
            cached_bytes,
            gpu_memory,
            encoder_needs,
            earlier,
            projector,
        )

    if projector and projector.is_optional and _is_short(layout, wanted, memory_bytes):
        why_blind = (
            f"Memory is short, so its projector {projector.file.name} is not loaded. Free some and "
            "load the model again, or name that file as its `projector`."
        )
        blind = again(files, projector=None)
        log.warning("%s takes no images. %s", target_file.name, why_blind)
        return replace(blind, why_blind=why_blind)
    has_optional_drafter = any(drafter.is_optional for drafter in layout.drafters)
    if layout.needed_bytes > memory_bytes and not has_optional_drafter:
        context = configured or min(wanted, USEFUL_CONTEXT)
        layout = (
            _paged(_with_context(config, layout, context), memory_bytes - reserved_bytes) or layout
        )
    if layout.context < wanted:
        log.warning("Memory is short: the context is %d tokens, not %d.", layout.context, wanted)
    if layout.needed_bytes > memory_bytes and has_optional_drafter:
        last = layout.drafters[-1]
        log.warning("Memory is short: %s is not started as a drafter.", last.file.name)
        return again(files[:-1], projector)
    _check_memory(config, layout, memory_bytes, reserved_bytes)
    return layout


def _as_earlier(
    config: Config, layout: Layout, fitted: Layout, earlier: Layout | None, memory_bytes: int
) -> Layout | None:
    """Returns `layout` with its earlier context if that is to replace the shorter one of `fitted`.

    A conversation that fitted before the model was unloaded must fit again. Only an encoder that
    is new since then, or a real lack of memory, makes the context shorter.
    """
    if not (earlier and fitted.context < earlier.context <= layout.context):
        return None
    same = _with_context(config, layout, earlier.context)
    has_new_encoder = fitted.encoder_bytes > earlier.encoder_bytes
    if has_new_encoder or same.needed_bytes > memory_bytes:
        return None
    return replace(same, encoder_bytes=earlier.encoder_bytes)


def _check_memory(config: Config, layout: Layout, memory_bytes: int, reserved_bytes: int) -> None:
    """Refuses a layout that does not fit, and warns of one that crowds the prefix cache."""
    name, context, needed_bytes = layout.target.file.name, layout.context, layout.needed_bytes
    if needed_bytes > memory_bytes:
        refuse_unless_overcommitted(
            config,
            f"{name} needs {show_size(needed_bytes)} with a context of {context}, but "
            f"{show_size(memory_bytes)} is free. Choose a smaller model or context, fewer "
            'drafters, or kv_type = "q8_0".',
        )
    elif needed_bytes + reserved_bytes > memory_bytes:
        # This is no reason to refuse the model, since the tier may never fill.
        log.warning(
            "%s needs %s and cache_memory up to %s more, but %s is free. Lower cache_memory.",
            name,
            show_size(needed_bytes),
            show_size(reserved_bytes),
            show_size(memory_bytes),
        )


def _is_short(layout: Layout, wanted: int, memory_bytes: int) -> bool:
    """Says whether the layout does not fit, or fits only with a context too short to be useful."""
    is_cramped = layout.context < min(wanted, USEFUL_CONTEXT) and not layout.encoder_bytes
    return is_cramped or layout.needed_bytes > memory_bytes


def refuse_unless_overcommitted(config: Config, shortage: str) -> None:
    """Raises UserError for a lack of memory, or only warns if the settings accept that."""
    if not config.overcommit:
        raise UserError(f"{shortage} With overcommit = true it is loaded all the same.")
    log.warning("%s", shortage)


def _place(
    config: Config,
    entry: ModelSettings,
    files: Sequence[ModelFile],
    projector: ProjectorPlacement | None,
    memory_bytes: int,
) -> Layout:
    """Places the models as the settings say, as yet with no context."""
    target_file, *drafter_files = files
    kv_type = entry.kv_type
    target = ModelPlacement(
        target_file,
        layers_on_gpu(entry.gpu_layers, "gpu_layers"),
        kv_type,
        may_leave_gpu=entry.gpu_layers == "auto" and not config.require_gpu,
        image_rows=projector.pass_rows if projector else 0,
    )
    target = _with_snapshots(target, _most_sessions(config, target_file), memory_bytes)
    drafters = tuple(
        ModelPlacement(
            as_drafter(file, target_file),
            layers_on_gpu(entry.draft_gpu_layers, "draft_gpu_layers"),
            kv_type,
            entry.are_drafts_optional,
            may_leave_gpu=entry.draft_gpu_layers == "auto",
        )
        for file in drafter_files
    )
    other_bytes = PREPARER_BYTES + PREPARER_BYTES_PER_VOCABULARY_ENTRY * target_file.vocabulary_size
    if config.own_drafters and not drafters:
        other_bytes += LOOKUP_DRAFTER_BYTES
    return Layout(target, drafters, 0, 0, other_bytes, projector=projector)


def _most_sessions(config: Config, target: ModelFile) -> int:
    has_large_state = target.state_bytes >= LARGE_STATE_BYTES
    return config.sessions or (LARGE_STATE_SESSIONS if has_large_state else MAX_DEFAULT_SESSIONS)


def _with_context(config: Config, layout: Layout, context: int) -> Layout:
    """Sets the context, and with it the default number of sessions and the form of the KV."""
    most = _most_sessions(config, layout.target.file)
    sessions = config.sessions or max(1, min(most, context // TOKENS_PER_DEFAULT_SESSION))
    target, *drafters = (model.with_smaller_kv(context, sessions) for model in layout.models)
    return replace(
        layout, target=target, drafters=tuple(drafters), context=context, sessions=sessions
    )


def _shortened(
    config: Config, layout: Layout, least: int, fits: Callable[[Layout], bool]
) -> Layout:
    """Shortens the context until the layout fits, but not below `least`."""
    while layout.context > least and not fits(layout):
        shorter = (layout.context - 1) // CONTEXT_STEP * CONTEXT_STEP
        layout = _with_context(config, layout, max(least, shorter))
    return layout


def _fitted(
    config: Config, layout: Layout, memory_bytes: int, encoder_needs: Callable[[], Sequence[int]]
) -> Layout:
    """Shortens a default context to fit the memory, and further if an encoder then fits too."""

    def within(budget: float, least: int) -> Layout:
        return _shortened(config, layout, least, lambda each: each.needed_bytes <= budget)

    layout = within(DEFAULT_MEMORY_SHARE * memory_bytes, MIN_DEFAULT_CONTEXT)
    if layout.needed_bytes <= memory_bytes / 2:
        return layout  # Looking for encoders would only slow the start.
    least = max(MIN_DEFAULT_CONTEXT, int(MIN_SHARE_OF_CONTEXT * layout.context))
    for need in encoder_needs():
        budget = (SHARED_MEMORY_SHARE - DRIFT_SHARE) * memory_bytes - need
        if (shorter := within(budget, least // CONTEXT_STEP * CONTEXT_STEP)).needed_bytes <= budget:
            return replace(shorter, encoder_bytes=need)
    return layout


def _paged(layout: Layout, memory_bytes: int) -> Layout | None:
    """Leaves on disk the experts that do not fit, or returns None if too few of them would.

    A token needs only a few experts. A dense model would read its whole file for every token.
    """
    target = layout.target
    excess = layout.needed_bytes - int(DEFAULT_MEMORY_SHARE * memory_bytes)
    if target.gpu_layers or excess > MAX_PAGED_SHARE * sum(target.file.expert_bytes):
        return None
    log.warning(
        "Memory is short: %s of %s's experts are read from disk as needed, which is slow.",
        show_size(excess),
        target.file.name,
    )
    return replace(layout, target=replace(target, paged_bytes=excess))


def _on_gpu(
    config: Config, entry: ModelSettings, layout: Layout, least: int, known: GpuMemory | None
) -> Layout:
    """Gives up context down to `least`, and then leaves to the CPU what still does not fit."""
    if known is None:
        return layout
    gpu = known.within(config.gpu_memory)
    layout = replace(layout, gpu=gpu)
    may_move_target = entry.gpu_layers == "auto"
    if may_move_target:
        layout = _shortened(
            config,
            layout,
            least,
            lambda each: has_room(gpu, each.models, each.context, each.sessions),
        )
    target, *drafters = fit_to_gpu(
        gpu, layout.models, layout.context, layout.sessions, may_move_target
    )
    for model, asked in zip((target, *drafters), layout.models, strict=True):
        if model != asked:
            log.warning(
                "The GPU has %s free: %s.", show_size(gpu.free_bytes), model.describe_split()
            )
    if config.require_gpu and may_move_target and not target.gpu_layers:
        raise UserError(
            f"require_gpu is set, but no layer of {target.file.name} fits in the GPU's "
            f"{show_size(gpu.free_bytes)} of free memory. Free some, or turn that setting off."
        )
    layout = replace(layout, target=target, drafters=tuple(drafters))
    if (projector := layout.projector) and projector.is_encoded_here and target.gpu_layers:
        # It takes only the room that is left, since every token needs the target's layers.
        on_gpu = replace(layout, projector=replace(projector, uses_gpu=True))
        if on_gpu.gpu_charge <= gpu.free_bytes:
            return on_gpu
        log.info("The GPU has no room for %s, which runs on the CPU.", projector.file.name)
    return layout


def _with_snapshots(target: ModelPlacement, sessions: int, memory_bytes: int) -> ModelPlacement:
    file = target.file
    if not file.state_bytes:
        return target
    # At most half of what is left, so that they never crowd out the context.
    left_bytes = memory_bytes - file.file_bytes - target.recurrent_bytes(sessions)
    left_bytes -= target.process_bytes
    wanted_bytes = max(MIN_SNAPSHOT_BUDGET, SNAPSHOT_SHARE_OF_WEIGHTS * file.file_bytes)
    budget = min(left_bytes / 2, wanted_bytes)
    affordable = int(budget // (target.num_states(sessions) * file.state_bytes))
    return replace(target, num_snapshots=max(0, min(MAX_SNAPSHOTS, affordable)))


def unfilled_cache_bytes(config: Config, cached_bytes: int) -> int:
    """Returns the empty part of a configured `cache_memory`, which is set aside for it to fill."""
    return 0 if config.cache_memory == "auto" else max(0, config.cache_memory - cached_bytes)


def wanted_context(entry: ModelSettings, trained_context: int) -> int:
    """Returns the context that a model gets unless memory is short."""
    return min(trained_context, entry.context or MAX_DEFAULT_CONTEXT)


def _configured_context(config: Config, entry: ModelSettings, target: ModelFile) -> int:
    """Returns the configured context, checked against the model, or 0 if none is set."""
    longest = target.trained_context
    if (config.models or entry.context != config.context) and entry.context > longest:
        # One setting may stand for several models, and should not shut out the shortest of them.
        # Nor should a Modelfile's num_ctx, which Ollama cuts down likewise.
        log.warning("%s takes a context of %d, not %d.", target.name, longest, entry.context)
        return longest
    if entry.context == 1 or entry.context > longest:
        raise ConfigurationError(f"context must be from 2 to {longest} for {target.name}.")
    return entry.context


def layers_on_gpu(asked: Layers, setting: str) -> int:
    if asked == "auto":
        return ALL_LAYERS if has_gpu() else 0
    if asked:
        _demand_gpu(setting)
    return asked if isinstance(asked, int) else ALL_LAYERS


def _demand_gpu(setting: str) -> None:
    if not has_gpu():
        # Not a ConfigurationError: at boot a driver may only be late, and another start may work.
        raise UserError(
            f"{setting} asks for a GPU, but llama.cpp finds none: {find_gpus().why_none}. Check "
            "the driver and the build (make run GPU=cuda, vulkan or metal), or turn that "
            "setting off."
        )
