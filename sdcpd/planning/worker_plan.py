"""Everything a worker process needs to know, and the environment it must start in."""

import os
import socket
from pathlib import Path

from msgspec import Struct

from sdcpd.config.settings import Config
from sdcpd.models.identity import ModelFile
from sdcpd.planning.hardware import default_threads
from sdcpd.planning.layout import MAX_DEFAULT_SESSIONS, Layout
from sdcpd.planning.placement import ModelPlacement
from sdcpd.transport.identity import Role

# A worker's exit status when it cannot start, or cannot go on because a model's file has changed.
# It has then written the reason to standard output.
CANNOT_START = 78
# How long a worker may take after SIGTERM to save its KV. It is killed after that.
SAVE_LIMIT_S = 10
# Why a verifier takes no drafts and saves no KV, for its log, /status and `sdcpd doctor`.
CANNOT_GO_BACK = "the model's recurrent state or window did not come back whole from a checkpoint"


class WorkerPlan(Struct, frozen=True, kw_only=True):
    """A worker's whole configuration. It reads no file of settings and no SDCPD_* variable."""

    role: Role
    # What the log calls it, such as "drafter 2".
    name: str
    # The folder with its certificate, which also gives its URI.
    credentials: str
    router: str
    # None for a drafter that drafts by lookup alone.
    model: ModelPlacement | None
    # The file from which it reads the target's vocabulary, for grammars and for translating.
    vocabulary_file: ModelFile | None
    context: int
    sessions: int
    threads: int
    kernels: str
    log_level: str
    # Descriptors that it inherits: its socket, every worker's arena of shared memory, the memory
    # tier of the prefix cache, the CoreShare, and the target's hidden rows if an MTP head drafts.
    listener: int
    arenas: tuple[int, ...] = ()
    kv_pages: int | None = None
    core_share: int | None = None
    hidden_rows: int | None = None
    # The index of the one arena that it may write.
    own_arena: int | None = None
    # The costs of passes that the verifier measured at its first start, which a restart reuses.
    pass_us: tuple[int, ...] | None = None

    @property
    def files(self) -> list[ModelFile]:
        model_file = self.model.file if self.model else None
        return [file for file in (model_file, self.vocabulary_file) if file]

    @property
    def descriptors(self) -> list[int]:
        descriptors = (
            self.listener,
            *self.arenas,
            self.kv_pages,
            self.core_share,
            self.hidden_rows,
        )
        return [descriptor for descriptor in descriptors if descriptor is not None]


def plan_worker(
    config: Config,
    layout: Layout | None,
    model: ModelPlacement | None,
    *,
    role: Role,
    name: str,
    credentials: Path,
    router: str,
    listener: socket.socket,
    arenas: tuple[int, ...] = (),
    own_arena: int | None = None,
    kv_pages: int | None = None,
    core_share: int | None = None,
    hidden_rows: int | None = None,
) -> WorkerPlan:
    """`layout` is None for a lookup drafter on another host, which has no model file at all."""
    context = layout.context if layout else 0
    if model:
        context = min(context, model.file.trained_context)
    return WorkerPlan(
        role=role,
        name=name,
        credentials=str(credentials),
        router=router,
        model=model,
        vocabulary_file=layout.target.file if layout else None,
        context=context,
        sessions=layout.sessions if layout else config.sessions or MAX_DEFAULT_SESSIONS,
        threads=config.threads or default_threads(),
        kernels=config.kernels,
        log_level=config.log_level,
        listener=listener.fileno(),
        arenas=arenas,
        kv_pages=kv_pages,
        core_share=core_share,
        hidden_rows=hidden_rows,
        own_arena=own_arena,
    )


def worker_environment() -> dict[str, str]:
    """The C library and OpenMP read these as a process starts. The user's own values win."""
    return {
        # Workers take turns on the same cores, so an idle one's threads must soon stop spinning;
        # but not at once, or they would sleep between the operations of a pass.
        "GOMP_SPINCOUNT": "10000",
        # Huge pages for the KV memory, in which every position of a layer is a page of its own.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
        "OPENBLAS_NUM_THREADS": "1",
        **os.environ,
    }
