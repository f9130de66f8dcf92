"""Files as people have them become the pixels that a viewer would show."""

import io
import random
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps, PngImagePlugin

from sdcpd.api_errors import ApiError
from sdcpd.preparer import pictures
from tests.support.pictures import file_of, plain

FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]
RED, GREEN, WHITE = (255, 0, 0), (0, 255, 0), (255, 255, 255)


def noise(width=40, height=24):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def decoded(data):
    pixels = pictures.decode(data)
    assert pictures.measure(data) == (pixels.width, pixels.height)
    return np.frombuffer(pixels.rgb, np.uint8).reshape(pixels.height, pixels.width, 3)


def refusal(data):
    with pytest.raises(ApiError) as measuring:
        pictures.measure(data)
    with pytest.raises(ApiError) as decoding:
        pictures.decode(data)
    assert str(measuring.value) == str(decoding.value)
    assert measuring.value.status == 400
    return str(measuring.value)


def turned(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif


def swapping(name):
    """Returns a colour profile in which red and green have changed places."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for old, new in [(b"rXYZ", b"qXYZ"), (b"gXYZ", b"rXYZ"), (b"qXYZ", b"gXYZ")]:
        profile = profile.replace(old, new)
    return profile.replace("sRGB".encode("utf-16-be"), name.encode("utf-16-be"))


@pytest.mark.parametrize("format", FORMATS[:3])
@pytest.mark.parametrize("orientation", range(10))
def test_a_picture_is_turned_by_its_exif_data_and_otherwise_untouched(format, orientation):
    data = file_of(noise(), format, exif=turned(orientation))
    expected = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert expected.size == ((24, 40) if 5 <= orientation <= 8 else (40, 24))
    assert np.array_equal(decoded(data), expected)


def flat(mode, colour, format="PNG", **options):
    return file_of(Image.new(mode, (16, 16), colour), format, **options)


def animation(format):
    later = [Image.new("RGB", (16, 16), GREEN)]
    return flat("RGB", RED, format, save_all=True, append_images=later, lossless=True)


def large_note():
    notes = PngImagePlugin.PngInfo()
    notes.add_text("history", "edited " * 300_000, zip=True)
    return notes


KINDS = {
    "clear": (lambda: flat("RGBA", (0, 0, 0, 0)), WHITE),
    "half clear": (lambda: flat("RGBA", (255, 0, 0, 128)), (255, 127, 127)),
    "clear WebP": (lambda: flat("RGBA", (0, 0, 0, 0), "WEBP"), WHITE),
    "grey and alpha": (lambda: flat("LA", (0, 51)), (204, 204, 204)),
    "clear colour": (lambda: flat("RGB", RED, transparency=RED), WHITE),
    "palette": (lambda: flat("P", RED), RED),
    "clear palette": (lambda: flat("P", RED, transparency=0), WHITE),
    "clear GIF": (lambda: flat("P", RED, "GIF", transparency=0), WHITE),
    "one bit": (lambda: flat("1", 1), WHITE),
    "grey JPEG": (lambda: flat("L", 90, "JPEG"), (90, 90, 90)),
    "16 bits": (lambda: flat("I;16", 0x4080), (64, 64, 64)),
    "16 bits, clear": (lambda: flat("I;16", 0x4080, transparency=0x4080), WHITE),
    "CMYK": (lambda: flat("CMYK", (0, 255, 255, 0), "JPEG"), RED),
    "progressive": (lambda: flat("RGB", RED, "JPEG", progressive=True), RED),
    **{f"first of {f}": (lambda f=f: animation(f), RED) for f in ("MPO", "GIF", "WEBP", "PNG")},
    "profile": (lambda: flat("RGB", RED, icc_profile=swapping("Wide")), GREEN),
    "profile and alpha": (
        lambda: flat("RGBA", (*RED, 128), icc_profile=swapping("Wide")),
        (127, 255, 127),
    ),
    "a phone's profile": (
        lambda: flat("RGB", RED, icc_profile=swapping("D P3")),
        RED,
    ),
    "profile for another mode": (
        lambda: flat("CMYK", (0, 255, 255, 0), "JPEG", icc_profile=swapping("Wide")),
        RED,
    ),
    "broken profile": (lambda: flat("RGB", RED, icc_profile=b"none"), RED),
    "broken EXIF": (lambda: flat("RGB", RED, "JPEG", exif=b"Exif\0\0nonsense"), RED),
    "large note": (lambda: flat("RGB", RED, pnginfo=large_note()), RED),
    "more behind it": (lambda: flat("RGB", RED, "JPEG") + b"a motion photo's video", RED),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_file_gives_the_colour_that_a_viewer_shows(kind):
    make, colour = KINDS[kind]
    assert np.abs(decoded(make()) - np.array(colour)).max() <= 2


@pytest.mark.parametrize("format", FORMATS[:3])
@pytest.mark.parametrize(
    ("size", "kept"), [((50, 20), (50, 20)), ((51, 21), (26, 11)), ((131, 75), (33, 19))]
)
def test_only_a_picture_beyond_the_limit_is_reduced(monkeypatch, format, size, kept):
    monkeypatch.setattr(pictures, "MAX_KEPT_PIXELS", 1000)
    picture = Image.new("RGB", size, RED)
    picture.paste(WHITE, (0, 0, size[0] // 2, size[1]))
    pixels = decoded(file_of(picture, format, exif=turned(6)))
    assert pixels.shape[:2] == kept
    assert np.abs(pixels[[0, -1], 0] - np.array([WHITE, RED])).max() < 9


@pytest.mark.parametrize(
    ("name", "data"),
    [
        *((name, plain(format=name)) for name in ("TIFF", "BMP", "PDF", "ICO")),
        ("HEIC", b"\0\0\0\x18ftypheic\0\0\0\0mif1heic"),
        ("AVIF", b"\0\0\0\x1cftypmif1\0\0\0\0mif1avifmiaf"),
        ("SVG", b'<?xml version="1.0"?>\n<svg xmlns="http://www.w3.org/2000/svg"/>'),
        ("unknown", b"Hello"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_another_format_is_refused_by_name(name, data):
    assert f"format is {name}." in refusal(data)


def overwritten(data, start, new):
    return data[:start] + new + data[start + len(new) :]


def claiming(kind, width, height):
    """Returns a small file whose header gives this size."""
    match kind:
        case "PNG":
            data = overwritten(plain(), 16, struct.pack(">II", width, height))
            return overwritten(data, 29, struct.pack(">I", zlib.crc32(data[12:29])))
        case "JPEG" | "progressive JPEG":
            data = flat("RGB", RED, "JPEG", progressive=kind != "JPEG")
            frame = data.index(b"\xff\xc0" if kind == "JPEG" else b"\xff\xc2")
            return overwritten(data, frame + 5, struct.pack(">HH", height, width))
        case "GIF":
            return overwritten(plain(format="GIF"), 6, struct.pack("<HH", width, height))
        case "lossy WebP":
            return overwritten(plain(format="WEBP"), 26, struct.pack("<HH", width, height))
        case "lossless WebP":
            size = struct.pack("<I", width - 1 | height - 1 << 14)
            return overwritten(flat("RGB", RED, "WEBP", lossless=True), 21, size)
    size = (width - 1 | height - 1 << 24).to_bytes(6, "little")
    return overwritten(animation("WEBP"), 24, size)


@pytest.mark.parametrize(
    ("kind", "width", "height"),
    [
        ("PNG", 10_000, 9_000),
        ("PNG", 70_000, 1),
        ("JPEG", 60_000, 50_000),
        ("progressive JPEG", 16_000, 12_000),
        ("GIF", 60_000, 50_000),
        *((f"{kind} WebP", 16_000, 15_000) for kind in ("lossy", "lossless", "animated")),
    ],
)
def test_a_small_file_of_huge_dimensions_is_refused_from_its_header(kind, width, height):
    assert f"has {width:,} x {height:,} pixels" in refusal(claiming(kind, width, height))


def test_the_size_of_a_phones_largest_photo_is_taken():
    assert pictures.measure(claiming("JPEG", 16_320, 12_240)) == (4080, 3060)


def damageable():
    picture = noise(64, 48)
    return [
        *(file_of(picture, format, exif=turned(6)) for format in FORMATS),
        file_of(picture, "JPEG", progressive=True),
        file_of(picture.convert("RGBA"), "WEBP", lossless=True),
        file_of(picture.quantize(), transparency=3),
        file_of(picture, "JPEG", icc_profile=swapping("Wide")),
    ]


def test_a_file_that_is_cut_within_its_pixels_is_refused():
    for data in damageable():
        for length in range(12, len(data) - 100, 97):
            assert "cut short or damaged" in refusal(data[:length])


def test_a_damaged_file_is_refused_or_decoded_to_the_size_that_was_measured(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_PIXELS", 100_000)
    monkeypatch.setattr(pictures, "MAX_JPEG_PIXELS", 100_000)
    files = damageable()
    outcomes = []
    for seed in range(1000):
        rng = random.Random(seed)
        data = bytearray(rng.choice(files))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(rng.choice([40, 700, len(data)]))
            count = rng.randint(1, 4)
            data[start : start + rng.choice([count, count, 0, 50])] = rng.randbytes(count)
        try:
            pictures.measure(bytes(data))
        except ApiError:
            outcomes.append(refusal(bytes(data)))
        else:
            outcomes.append(decoded(bytes(data)).shape)
    assert 100 < sum(isinstance(outcome, str) for outcome in outcomes) < 900
