"""Takes the image out of a message's part. This runs on the caller's thread, so it decodes nothing."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...content import HOW_TO_PASS, IMAGE_KEYS, is_data_url, is_pil_image
from ...errors import InvalidRequest
from ...sizes import KiB, MiB

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_IMAGES = 1024  # in one prompt
MAX_PIXELS = 80_000_000
MAX_FILE_BYTES = 64 * MiB
FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow hands some others to outside programs
LEAST_SIZE = 64 * KiB
ORIENTATION = 274  # the EXIF tag
_RESIZING_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # Qwen's


class Inspected(NamedTuple):
    digest: bytes
    height: int  # when upright
    width: int


@dataclass(eq=False, repr=False)
class GivenImage:
    """An image as the caller gave it. A `str` is a data URL. The requests of one call share this object."""

    source: "bytes | str | Path | Image"
    frame: int = 0
    is_upright: bool = False  # whatever the EXIF data that came with it says
    inspected: Inspected | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def size(self) -> int:
        """About how many bytes a request holds for this image while it waits."""
        source = self.source
        if isinstance(source, Path):
            return LEAST_SIZE
        return max(LEAST_SIZE, len(source) if isinstance(source, bytes | str) else 4 * source.width * source.height)


def take_image(part: Mapping[Any, Any]) -> GivenImage:
    if resizing := next(filter(part.get, _RESIZING_KEYS), None):
        raise InvalidRequest(f"An image part has {resizing}, which headrace doesn't apply. Resize the image yourself.")
    value = next((part[key] for key in IMAGE_KEYS if part.get(key) is not None), None)
    if isinstance(value, Mapping):
        value = value.get("url") or value.get("bytes")
    if isinstance(value, str):
        if not is_data_url(value):
            raise InvalidRequest(f"headrace opens no file and fetches no URL that a string names. {HOW_TO_PASS}")
        check_file_size(len(value) * 3 // 4)
        return GivenImage(value)
    if isinstance(value, bytes | bytearray | memoryview):
        check_file_size(memoryview(value).nbytes)
        return GivenImage(bytes(value))
    if isinstance(value, Path):
        return GivenImage(value.absolute())
    if is_pil_image(value):
        return _copy(value)
    found = "no image" if value is None else f"a {type(value).__name__}"
    raise InvalidRequest(f"A part of the type {part.get('type')} has {found}. {HOW_TO_PASS}")


def _copy(image: Any) -> GivenImage:
    """Copying would decode an image that was only opened, so the bytes of its file are taken instead."""
    check_pixels(*image.size)
    is_only_opened = image._im is None and image.format in (*FORMATS, "MPO") and not image.decoderconfig
    if is_only_opened and (image.fp is None or getattr(image.fp, "closed", False)):
        raise InvalidRequest("A PIL image's file was closed before it was loaded. Pass its pathlib.Path instead.")
    # The caller's change to `getexif()` is in neither the file nor a copy. Calling that here might decode the image.
    is_upright = image._exif is not None and image._exif.get(ORIENTATION, 1) == 1
    try:
        if is_only_opened:
            position = image.fp.tell()
            image.fp.seek(0)
            data = image.fp.read(MAX_FILE_BYTES + 1)
            image.fp.seek(position)
            if len(data) <= MAX_FILE_BYTES:
                return GivenImage(data, image.tell(), is_upright)
        return GivenImage(image.copy(), is_upright=is_upright)
    except (OSError, ValueError) as error:
        raise InvalidRequest(f"A PIL image can't be read: {error}.") from error


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InvalidRequest(f"An image's file has {size:,} bytes, and the limit is {MAX_FILE_BYTES // MiB} MiB.")


def check_pixels(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InvalidRequest(f"An image is {width:,} by {height:,}, and it must have from 1 to {MAX_PIXELS:,} pixels.")
