"""Turns an image's file into pixels. It runs native decoders on strangers' files."""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageFile, PngImagePlugin
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import JpegImageFile
from PIL.WebPImagePlugin import WebPImageFile

from sdcpd.api_errors import ApiError
from sdcpd.processes.forking.limits import Activity, doing, extra_time
from sdcpd.processes.image_wire import Pixels
from sdcpd.prompting.images import BAD_IMAGE

MAX_SIDE = 65_535
MAX_PIXELS = 52_000_000
# A JPEG can be decoded at a fraction of its size. A progressive one is held whole even then.
MAX_JPEG_PIXELS = 256_000_000
# A larger picture has its sides halved until it has no more than this.
MAX_KEPT_PIXELS = 4096 * 4096
# A large picture may need more than the time limit, so work at this pace is not counted.
DECODING_S_PER_PIXEL = 100e-9

# Pillow's own limit refuses the large notes and profiles that editors leave in a PNG.
PngImagePlugin.MAX_TEXT_CHUNK = 32 << 20

_DECODERS: dict[bytes, tuple[str, type[ImageFile.ImageFile]]] = {
    rb"\x89PNG\r\n\x1a\n": ("PNG", PngImagePlugin.PngImageFile),
    # This also reads the first picture of a phone's MPO file, which is a JPEG with more behind it.
    rb"\xff\xd8\xff": ("JPEG", JpegImageFile),
    rb"RIFF....WEBP": ("WebP", WebPImageFile),
    rb"GIF8[79]a": ("GIF", GifImageFile),
}
_OTHER_FORMATS = {
    rb"....ftyp.{0,24}avi[fs]": "AVIF",
    rb"....ftyp(?:he[iv][cxms]|m[is]f1)": "HEIC",
    rb"II[*+]\0|MM\0[*+]": "TIFF",
    rb"BM....\0\0\0\0": "BMP",
    rb"%PDF-": "PDF",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"\0\0\0\x0cjP  ": "JPEG 2000",
    rb"\0\0\x01\0": "ICO",
    rb"(?:\xef\xbb\xbf)?\s*(?=<).{0,1000}<svg": "SVG",
}
# The profiles of phones and screens, whose conversion would take longer than decoding for little.
_NEAR_SRGB = re.compile("sRGB|P3|Display|LCD")
# By the value of EXIF's orientation. From 5 on, width and height change places.
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def measure(data: bytes) -> tuple[int, int]:
    """Checks the whole file, and returns the size that `decode` gives. Raises ApiError."""
    with _opened(data) as file:
        factor = _reduction(file.size)
        width, height = (math.ceil(side / factor) for side in file.size)
        # A JPEG is still read to its end, but only an eighth of each side is computed.
        file.draft(None, (1, 1))
        file.load()
        return (height, width) if _orientation(file) >= 5 else (width, height)


def decode(data: bytes) -> Pixels:
    """Returns the file's first picture, upright and on white. Raises ApiError."""
    picture = _upright(data)
    return Pixels(picture.width, picture.height, picture.tobytes())


def _upright(data: bytes) -> Image.Image:
    with _opened(data) as file:
        if (factor := _reduction(file.size)) > 1:
            file.draft(None, (file.width // factor, file.height // factor))
        file.load()
        picture = _in_rgb(file)
        if (factor := _reduction(picture.size)) > 1:
            picture = picture.reduce(factor)
        if (turn := _TURNS.get(_orientation(file))) is not None:
            picture = picture.transpose(turn)
        return picture


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[ImageFile.ImageFile]:
    """Reads the file's header, and turns the block's failures into errors for the client."""
    name, decoder = _decoder_for(data)
    with doing(Activity.DECODING), warnings.catch_warnings(action="ignore"):
        try:
            if name == "WebP":  # its decoder takes the memory as it opens the file
                _check_size(name, *_size_of_webp(data))
            with decoder(io.BytesIO(data)) as file:
                _check_size("progressive JPEG" if "progressive" in file.info else name, *file.size)
                with extra_time(DECODING_S_PER_PIXEL * file.width * file.height):
                    yield file
        except (ApiError, MemoryError):
            raise
        except Image.DecompressionBombError:
            raise _too_large(name, "too many") from None
        except Exception:  # Pillow raises many kinds for a bad file
            raise _refusal(f"The {name} file is cut short or damaged.") from None


def _decoder_for(data: bytes) -> tuple[str, type[ImageFile.ImageFile]]:
    for start, decoder in _DECODERS.items():
        if re.match(start, data, re.DOTALL):
            return decoder
    names = (name for start, name in _OTHER_FORMATS.items() if re.match(start, data, re.DOTALL))
    name = next(names, "unknown")
    raise _refusal(f"The file's format is {name}. Only PNG, JPEG, WebP and GIF are read.")


def _size_of_webp(data: bytes) -> tuple[int, int]:
    """Reads the size in the first chunk of the file, as RFC 9649 lays it out for each kind."""
    match data[12:16]:
        case b"VP8X":
            start, bits, step, least = 24, 24, 24, 1
        case b"VP8L":
            start, bits, step, least = 21, 14, 14, 1
        case _:
            start, bits, step, least = 26, 14, 16, 0
    both = int.from_bytes(data[start : start + 6], "little")
    return both % (1 << bits) + least, (both >> step) % (1 << bits) + least


def _most_pixels(name: str) -> int:
    return MAX_JPEG_PIXELS if name == "JPEG" else MAX_PIXELS


def _check_size(name: str, width: int, height: int) -> None:
    if width * height > _most_pixels(name) or max(width, height) > MAX_SIDE:
        raise _too_large(name, f"{width:,} x {height:,}")


def _too_large(name: str, count: str) -> ApiError:
    return _refusal(
        f"The picture has {count} pixels. A {name} file may have "
        f"{_most_pixels(name) // 10**6} million, and {MAX_SIDE:,} on a side."
    )


def _refusal(message: str) -> ApiError:
    return ApiError(message, code=BAD_IMAGE)


def _reduction(size: tuple[int, int]) -> int:
    factor = 1
    while math.prod(math.ceil(side / factor) for side in size) > MAX_KEPT_PIXELS:
        factor *= 2
    return factor


def _orientation(file: Image.Image) -> int:
    try:
        value = file.getexif().get(ExifTags.Base.Orientation)
    except Exception:  # as in any viewer, a picture with broken EXIF data is shown as it lies
        return 1
    return int(value) if value in _TURNS else 1


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode == "I;16":
        picture = _in_8_bits(picture)
    profile = picture.info.get("icc_profile")
    if not picture.has_transparency_data:
        return _in_srgb(picture, profile, "RGB")
    layer = _in_srgb(picture, profile, "RGBA")
    blended = Image.new("RGB", picture.size, "white")
    blended.paste(layer, mask=layer)
    return blended


def _in_srgb(picture: Image.Image, profile: bytes | None, mode: str) -> Image.Image:
    """Converts a picture to `mode`, by its colour profile if that can be used and matters."""
    if picture.mode not in (mode, "CMYK"):
        picture = picture.convert(mode)
    with contextlib.suppress(OSError, ImageCms.PyCMSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile or b""))
        if not _NEAR_SRGB.search(own.profile.profile_description or ""):
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.buildTransform(own, srgb, picture.mode, mode).apply(picture)
    return picture if picture.mode == mode else picture.convert(mode)


def _in_8_bits(grey: Image.Image) -> Image.Image:
    """Scales 16 bits of grey, which Pillow's own conversion would clip."""
    values = np.asarray(grey)
    scaled = (values >> 8).astype(np.uint8)
    if (transparent := grey.info.get("transparency")) is not None:
        scaled[values == transparent] = 255
    return Image.fromarray(scaled)
