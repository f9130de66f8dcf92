"""What our kernels may do in another way on each machine. None of it changes a bit of a result."""

from typing import Annotated, Literal

from msgspec import Meta, Struct


class Tuning(Struct, frozen=True, forbid_unknown_fields=True):
    """The defaults are for a machine that was not timed, and are nowhere far from the best."""

    # The runs of addresses over which a matrix is laid out, and so is read.
    streams: Literal[1, 2, 4, 8] = 2
    # How far ahead along each of them the weights are asked for, but at least the next block.
    prefetch_bytes: Annotated[int, Meta(ge=0, le=65_536)] = 2048
    # The most rows whose sums are in registers together, when a pass has many.
    step_rows: Literal[4, 5] = 4
    # How long a thread waits for the others before it sleeps.
    spin_us: Annotated[int, Meta(ge=0, le=10_000)] = 200

    def __str__(self) -> str:
        return (
            f"{self.streams} {'stream' if self.streams == 1 else 'streams'}, "
            f"prefetching {self.prefetch_bytes} bytes ahead, "
            f"{self.step_rows} rows a step, spinning for {self.spin_us} microseconds"
        )


UNTUNED = Tuning()
