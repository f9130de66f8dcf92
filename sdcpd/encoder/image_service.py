"""Lays out and encodes the images that `serve` sends to an image encoder's worker."""

from hashlib import sha256
from importlib.metadata import version
from pathlib import Path

from sdcpd.api_errors import ApiError
from sdcpd.engine.devices import gpu_names
from sdcpd.engine.kernels.choice import KernelPath, attach_kernels
from sdcpd.engine.library import build_description
from sdcpd.engine.model import ModelFailed
from sdcpd.engine.projector import OpenImage, Projector
from sdcpd.errors import GpuUnavailable
from sdcpd.planning.image_encoder_plan import ImageEncoderPlan
from sdcpd.processes.core_share import CoreShare
from sdcpd.processes.environment import llama_cpp_variables
from sdcpd.processes.image_encoder_wire import EncodeTile, ImageCall, ImageReply, LayOut
from sdcpd.processes.image_wire import EncodedTile, ImageLayout, Tile
from sdcpd.protocol.codec import encode

# Raise this with any change to how a file becomes pixels, or to how the projector is set up, that
# alters an image's rows.
IMAGE_REVISION = 1


class ImageService:
    """Loads the projector, and answers calls with it. It keeps images open between their tiles."""

    def __init__(self, plan: ImageEncoderPlan) -> None:
        placement = plan.projector
        self._plan = plan
        self.kernels = attach_kernels(
            plan.kernels, placement.uses_gpu, plan.tuning, plan.fixed_threads
        )
        self._projector = Projector(
            Path(placement.file.path),
            Path(plan.target.path),
            self.kernels,
            placement.uses_gpu,
            plan.threads,
            placement.max_tokens,
            CoreShare(plan.core_share).of,
        )
        self._fingerprint = rows_fingerprint(plan, self.kernels)
        self._open: dict[bytes, OpenImage] = {}

    def answer(self, call: ImageCall) -> ImageReply:
        try:
            return self._lay_out(call) if isinstance(call, LayOut) else self._encode(call)
        except ValueError as error:
            return ImageReply(refusal=ApiError(str(error), code="invalid_image"))
        except ModelFailed as error:
            if self._plan.projector.uses_gpu:
                # A GPU may be full, or overflow in half precision, where the CPU would do.
                raise GpuUnavailable(f"On the GPU, {error}.") from None
            message = (
                f"{self._plan.name} could not read an image: {error}. If that happens with others "
                "too, fetch its projector again, or try another precision."
            )
            return ImageReply(refusal=ApiError(message, status=500, code="damaged_weights"))

    def _lay_out(self, call: LayOut) -> ImageReply:
        parts = self._projector.lay_out(call.width, call.height)
        most = self._plan.projector.pass_rows
        for part in parts:
            if isinstance(part, Tile) and not part.is_causal and part.num_rows > most:
                raise ValueError(
                    f"An image of {call.width} x {call.height} pixels makes {part.num_rows} "
                    f"tokens, but {self._plan.name} takes at most {most}. Crop it."
                )
        return ImageReply(layout=ImageLayout(parts, self._projector.row_width, self._fingerprint))

    def _encode(self, call: EncodeTile) -> ImageReply:
        for key in self._open.keys() - call.open_keys:
            self._open.pop(key).close()
        if call.key not in self._open:
            if call.pixels is None:
                return ImageReply()
            self._open[call.key] = self._projector.open(call.pixels)
        self._projector.use_threads(self._plan.threads)
        image = self._open[call.key]
        rows = image.encode(call.index)
        if call.index + 1 == sum(isinstance(part, Tile) for part in image.parts):
            self._open.pop(call.key).close()  # The next call may be hours away.
        return ImageReply(tile=EncodedTile(rows.tobytes(), self._fingerprint))


def rows_fingerprint(plan: ImageEncoderPlan, kernels: KernelPath) -> bytes:
    """Hashes all that an image's layout and rows depend on, besides its file."""
    placement = plan.projector
    depends_on = [
        IMAGE_REVISION,
        placement.file.digest,
        plan.target.tokenizer_digest,
        build_description(),
        gpu_names() if placement.uses_gpu else None,
        kernels.digest,
        placement.max_tokens,
        version("pillow"),
        llama_cpp_variables(),
    ]
    return sha256(encode(depends_on)).digest()
