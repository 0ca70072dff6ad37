"""Makes variants of the GGUF files that llama.cpp's converter wrote, with the gguf library."""

import functools
import struct
from pathlib import Path

import gguf
import numpy as np

CONVERTED = Path(__file__).with_name("converted")
NAMES = sorted(path.stem for path in CONVERTED.glob("*.gguf"))


@functools.cache
def contents(name):
    """Returns a converted file's keys, with "*" for its architecture's name, and its tensors as floats."""
    reader = gguf.GGUFReader(CONVERTED / f"{name}.gguf")
    prefix = reader.fields["general.architecture"].contents() + "."
    fields = {
        key.replace(prefix, "*.", 1): field.contents()
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }
    return fields, {each.name: np.array(gguf.dequantize(each.data, each.tensor_type)) for each in reader.tensors}


def _write(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_keys(writer, fields):
    for key, value in fields.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key.replace("*", writer.arch), value, gguf.GGUFValueType.get_type(value))


def rewrite(name, path, fields=(), tensors=(), **options):
    """Writes a converted file again. None removes a key or a tensor, and a tensor may be (bytes, ggml's type)."""
    own_fields, own_tensors = contents(name)
    writer = gguf.GGUFWriter(path, own_fields["general.architecture"], **options)
    _add_keys(writer, own_fields | dict(fields))
    for key, value in (own_tensors | dict(tensors)).items():
        if isinstance(value, tuple):
            writer.add_tensor(key, value[0], raw_dtype=value[1])
        elif value is not None:
            writer.add_tensor(key, np.asarray(value, np.float32))
    _write(writer)
    return path


def with_key(name, path, key, value):
    """Works like `rewrite` for one key, and is far quicker: it retires the old entry and splices in the new one."""
    architecture = contents(name)[0]["general.architecture"]
    key = key.replace("*", architecture).encode()

    def text(data):
        return struct.pack("<Q", len(data)) + data

    data = (CONVERTED / f"{name}.gguf").read_bytes().replace(text(key), text(b"general.".ljust(len(key), b"x")))
    entries = []
    if value is not None:
        packer = gguf.GGUFWriter(None, architecture)
        entries.append(text(key) + packer._pack_val(value, gguf.GGUFValueType.get_type(value), add_vtype=True))
    # The filler keeps the tensors aligned.
    filler = text(b"general.filler") + struct.pack("<I", gguf.GGUFValueType.STRING)
    entries.append(filler + text(b" " * (-len(b"".join(entries) + filler + text(b"")) % 32)))
    count = struct.pack("<Q", struct.unpack_from("<Q", data, 16)[0] + len(entries))
    path.write_bytes(data[:16] + count + b"".join(entries) + data[24:])
    return path
