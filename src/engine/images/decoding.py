"""Reads image files with Pillow. Only worker threads call this module.

An image is read twice. `inspect` checks it when its request arrives, and keeps only its size and digest, so that a long
queue holds no pixels. `decode` gives the pixels when the encoder is about to need them.
"""

import binascii
import contextlib
import hashlib
import io
import stat
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy
from PIL import ExifTags, Image, UnidentifiedImageError

from ...errors import InvalidRequest
from .parts import FORMATS, MAX_PIXELS, GivenImage, Inspected, check_file_size, check_pixels

_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


def inspect(given: GivenImage) -> Inspected:
    with given.lock, _explained():
        if given.inspected is None:
            given.inspected = _inspect(given)
        return given.inspected


def _inspect(given: GivenImage) -> Inspected:
    if isinstance(given.source, Image.Image):
        image = _upright_rgb(given.source)
        digest = hashlib.sha256(b"pixels %d\n" % image.width)
        digest.update(image.tobytes())
        return Inspected(digest.digest(), image.height, image.width)
    data = _read(given.source)
    image = _open(data, given.frame)
    width, height = image.size
    image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size, which still finds any damage
    image.load()
    _check_mode(image)
    if _orientation(image) in _SIDEWAYS:
        width, height = height, width
    return Inspected(_digest(data, given.frame), height, width)


def decode(given: GivenImage) -> Image.Image:
    """Returns the image upright, in RGB, and with any transparency laid on white."""
    with _explained():
        if isinstance(given.source, Image.Image):
            return _upright_rgb(given.source)
        data = _read(given.source)
        if isinstance(given.source, Path) and _digest(data, given.frame) != inspect(given).digest:
            raise InvalidRequest(f"{given.source} changed while its request waited. Pass its bytes instead.")
        image = _open(data, given.frame)
        image.load()
        return _upright_rgb(image)


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (InvalidRequest, MemoryError):
        raise
    except UnidentifiedImageError:
        raise InvalidRequest(f"It is not a file of any of these formats: {', '.join(FORMATS)}.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise InvalidRequest(f"It has too many pixels. The limit is {MAX_PIXELS:,}.") from None
    except Exception as error:  # Pillow's decoders raise errors of many kinds
        raise InvalidRequest(f"It is damaged or cut short ({error}).") from error


def _digest(data: bytes, frame: int) -> bytes:
    digest = hashlib.sha256(b"file %d\n" % frame)
    digest.update(data)
    return digest.digest()


def _read(source: bytes | str | Path) -> bytes:
    if isinstance(source, bytes):
        return source
    if isinstance(source, str):
        header, _, payload = source.partition(",")
        if not header.lower().endswith(";base64"):
            raise InvalidRequest('Its data URL must begin like "data:image/png;base64,".')
        try:  # the extra padding makes up for any that a client left off
            return binascii.a2b_base64(unquote(payload).replace("-", "+").replace("_", "/") + "==")
        except ValueError as error:
            raise InvalidRequest(f"Its data URL is not valid base64 ({error}).") from None
    try:
        status = source.stat()
        if not stat.S_ISREG(status.st_mode):  # reading a pipe or a device might never end
            raise InvalidRequest(f"{source} is not a regular file.")
        check_file_size(status.st_size)
        return source.read_bytes()
    except OSError as error:
        raise InvalidRequest(f"{source} can't be opened: {error.strerror}.") from None


def _open(data: bytes, frame: int) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if frame:
        image.seek(frame)
    check_pixels(*image.size)
    return image


def _orientation(image: Image.Image) -> int:
    """A viewer shows a photo whose EXIF data is damaged, so that is no reason to refuse one."""
    with contextlib.suppress(Exception):
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return 1


def _check_mode(image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise InvalidRequest("Its pixels are 32-bit numbers, with no set range. Scale them to 8 or 16 bits.")


def _upright_rgb(image: Image.Image) -> Image.Image:
    _check_mode(image)
    turn = _UPRIGHT.get(_orientation(image))
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255, and doesn't scale
        values = numpy.asarray(image)
        grey = (values >> 8).astype(numpy.uint8)
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)
