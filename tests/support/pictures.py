"""Small files of pictures, as Pillow writes them."""

import base64
import io

from PIL import Image


def file_of(picture, format="PNG", **options):
    written = io.BytesIO()
    picture.save(written, format, **options)
    return written.getvalue()


def plain(colour="red", format="PNG", size=(24, 16)):
    return file_of(Image.new("RGB", size, colour), format)


def in_base64(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{in_base64(data)}"
