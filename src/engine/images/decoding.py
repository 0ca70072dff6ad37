"""Reads image files with Pillow. Only worker threads call this module.

An image is read twice. An `Inspector` checks it when its request arrives, and keeps only its size and digest, so that a
long queue holds no pixels. `decode` gives the pixels when the encoder is about to need them.
"""

import binascii
import contextlib
import hashlib
import io
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy
from PIL import ExifTags, Image, UnidentifiedImageError

from ...errors import InvalidRequest
from .parts import FORMATS, MAX_PIXELS, ORIENTATION, GivenImage, Inspected, check_file_size, check_pixels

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
_REMEMBERED = 4096
_WHITE_IS_ZERO = 0  # as the photometric interpretation of a TIFF file


class Inspector:
    """Remembers the files that were sound, since a conversation brings all its images again at every turn."""

    def __init__(self) -> None:
        self._sound: dict[tuple[str | None, bytes], Inspected] = {}  # the least recently seen first
        self._lock = threading.Lock()

    def inspect(self, given: GivenImage, salt: str | None) -> Inspected:
        with given.lock, _explained():
            if given.inspected is None:
                is_file = not isinstance(given.source, Image.Image)
                given.inspected = self._of_file(given, salt) if is_file else _of_pixels(decode(given))
            return given.inspected

    def _of_file(self, given: GivenImage, salt: str | None) -> Inspected:
        data = _read(given)
        digest = _digest(data, given)
        found = self._sound.get((salt, digest)) or Inspected(digest, *_checked_size(data, given))
        with self._lock:
            self._sound.pop((salt, digest), None)
            self._sound[salt, digest] = found
            if len(self._sound) > _REMEMBERED:
                del self._sound[next(iter(self._sound))]
        return found


def _of_pixels(image: Image.Image) -> Inspected:
    digest = hashlib.sha256(b"pixels %d\n" % image.width)
    digest.update(image.tobytes())
    return Inspected(digest.digest(), image.height, image.width)


def _checked_size(data: bytes, given: GivenImage) -> tuple[int, int]:
    image = _open(data, given.frame)
    width, height = image.size
    image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size, which still finds any damage
    image.load()
    _check_mode(image)
    return (width, height) if _orientation(image, given) in _SIDEWAYS else (height, width)


def decode(given: GivenImage) -> Image.Image:
    """Returns the image upright, in RGB, and with any transparency laid on white."""
    with _explained():
        if isinstance(given.source, Image.Image):
            return _upright_rgb(given.source, given)
        data = _read(given)
        if isinstance(given.source, Path) and given.inspected and _digest(data, given) != given.inspected.digest:
            raise InvalidRequest(f"{given.source} changed while its request waited. Pass its bytes instead.")
        image = _open(data, given.frame)
        image.load()
        return _upright_rgb(image, given)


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


def _digest(data: bytes, given: GivenImage) -> bytes:
    digest = hashlib.sha256(b"file %d %d\n" % (given.frame, given.is_upright))
    digest.update(data)
    return digest.digest()


def _read(given: GivenImage) -> bytes:
    source = given.source
    assert not isinstance(source, Image.Image)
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


def _orientation(image: Image.Image, given: GivenImage) -> int:
    """A viewer shows a photo whose EXIF data is damaged, so that is no reason to refuse one."""
    with contextlib.suppress(Exception):
        return 1 if given.is_upright else int(image.getexif().get(ORIENTATION, 1))
    return 1


def _check_mode(image: Image.Image) -> None:
    if image.mode in ("I", "F"):
        raise InvalidRequest("Its pixels are 32-bit numbers, with no set range. Scale them to 8 or 16 bits.")


def _upright_rgb(image: Image.Image, given: GivenImage) -> Image.Image:
    _check_mode(image)
    turn = _UPRIGHT.get(_orientation(image, given))
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips at 255, and doesn't scale
        values = numpy.asarray(image)
        grey = (values >> 8).astype(numpy.uint8)
        if getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            grey = 255 - grey  # Pillow inverts only 8 bits and fewer
        grey[values == image.info.get("transparency", -1)] = 255
        image = Image.fromarray(grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if image.mode != "RGB":
        image = image.convert("RGB")
    return image if turn is None else image.transpose(turn)
