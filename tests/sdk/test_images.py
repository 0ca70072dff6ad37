"""Images as users hand them over: files, messages, tools, HTTP, tables and the command line."""

import base64
import io
import json
import os
import struct
import zlib
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy
import openai
import pyarrow
import pyarrow.parquet
import pydantic
import pytest
from PIL import Image, ImageFile, ImageOps

import headrace
from headrace import AsyncEngine, ContextTooLong, Engine, InvalidConfig, InvalidRequest, ToolCall
from headrace.engine.images.decoding import Inspector, decode
from headrace.engine.images.parts import take_image
from headrace.sdk.cli import main
from tests import checkpoints
from tests.models import vision
from tests.models.vision import PLAIN_REPLY, ask, encoded, parts, picture
from tests.sdk.test_http import client_of, serving
from tests.support import bits

PHOTO = picture(48, 32)
PNG = encoded(PHOTO)
URL = "data:image/png;base64," + base64.b64encode(PNG).decode()
GREEDY = {"temperature": 0, "max_tokens": 8}


@pytest.fixture
async def engine(seeing):
    async with AsyncEngine(seeing("qwen3_vl"), device="cpu") as started:
        yield started


def inspect(given):
    return Inspector().inspect(given, None)


def pixels(value):
    given = take_image({"type": "image", "image": value})
    _, height, width = inspect(given)
    image = decode(given)
    assert (image.mode, image.size) == ("RGB", (width, height))
    return numpy.asarray(image).astype(int)


def in_every_form(data):
    loaded = Image.open(io.BytesIO(data))
    loaded.load()
    return [data, Image.open(io.BytesIO(data)), loaded]


GREY = PHOTO.convert("L")


def animated():
    return {"save_all": True, "append_images": [picture(48, 32, 1)]}


@pytest.mark.parametrize(
    ("data", "expected", "tolerance"),
    [
        (encoded(PHOTO, "JPEG", quality=98, subsampling=0, progressive=True), PHOTO, 2),
        (encoded(PHOTO.convert("CMYK"), "JPEG", quality=98), PHOTO, 2),
        (encoded(PHOTO, "MPO", quality=98, subsampling=0, **animated()), PHOTO, 2),
        (encoded(PHOTO, "WEBP", lossless=True, **animated()), PHOTO, 0),
        (encoded(PHOTO.quantize(64), "GIF", **animated()), PHOTO.quantize(64), 0),
        (encoded(PHOTO, "TIFF", **animated()), PHOTO, 0),
        (encoded(PHOTO, "BMP"), PHOTO, 0),
        (encoded(PHOTO, "AVIF", quality=100, subsampling="4:4:4"), PHOTO, 2),
        (encoded(PHOTO.quantize(64)), PHOTO.quantize(64), 0),
        (encoded(GREY), GREY, 0),
        (encoded(GREY.convert("1")), GREY.convert("1"), 0),
        (encoded(Image.fromarray(numpy.asarray(GREY).astype("<u2") * 257)), GREY, 0),
        (encoded(Image.fromarray((numpy.asarray(GREY).astype("u2") * 257).astype(">u2")), "TIFF"), GREY, 0),
        (PNG + b"bytes after the end", PHOTO, 0),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_file_reads_as_the_picture_that_it_shows(data, expected, tolerance):
    for form in in_every_form(data):
        assert numpy.abs(pixels(form) - numpy.asarray(expected.convert("RGB"))).mean() <= tolerance


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_is_applied_once(format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    data = encoded(PHOTO, format, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    assert upright.size == (PHOTO.size[::-1] if 5 <= orientation <= 8 else PHOTO.size)
    for form in [*in_every_form(data), upright]:
        assert (pixels(form) == numpy.asarray(upright)).all()


def test_a_cleared_exif_tag_is_honoured():
    exif = Image.Exif()
    exif[274] = 6
    for image in in_every_form(encoded(PHOTO, "JPEG", exif=exif))[1:]:
        turned = inspect(take_image({"image": image}))
        image.getexif()[274] = 1
        assert pixels(image).shape == (32, 48, 3) and inspect(take_image({"image": image})).digest != turned.digest


def test_a_16_bit_scan_whose_white_is_zero_is_inverted():
    data = encoded(Image.new("I;16", (2, 2), 0), "TIFF")
    black_is_zero = struct.pack("<HHIH", 262, 3, 1, 1)
    assert (pixels(data) == 0).all() and (
        pixels(data.replace(black_is_zero, black_is_zero[:-2] + b"\0\0")) == 255
    ).all()


async def test_a_conversations_files_are_checked_once_and_no_further_than_the_context(seeing):
    files = [encoded(picture(48, 32, seed)) for seed in range(20)]
    async with AsyncEngine(seeing("qwen3_vl"), max_context=100) as engine:
        with mock.patch.object(Image, "open", wraps=Image.open) as opened:
            for salt, count in ((None, 5), (None, 5), ("other", 10)):
                with pytest.raises(ContextTooLong, match="20 images, of which the first 5 take 120 tokens"):
                    await engine.generate(ask(*files), cache_salt=salt)
                assert opened.call_count == count


def test_transparency_is_laid_on_white():
    half, palette = Image.new("RGBA", (2, 2), (0, 0, 100, 128)), Image.new("P", (2, 2), 0)
    assert (pixels(encoded(half)) == (127, 127, 177)).all() and (pixels(half) == (127, 127, 177)).all()
    for data in (
        encoded(Image.new("LA", (2, 2))),
        encoded(palette, transparency=0),
        encoded(palette, "GIF", transparency=0),
        encoded(Image.new("RGB", (2, 2), (1, 2, 3)), transparency=(1, 2, 3)),
        encoded(Image.new("I;16", (2, 2), 300), transparency=300),
        encoded(Image.new("RGBA", (2, 2)), "WEBP"),
    ):
        assert all((pixels(form) == 255).all() for form in in_every_form(data))


def test_a_later_page_is_read_after_seek():
    pages = Image.open(io.BytesIO(encoded(PHOTO, "TIFF", **animated())))
    first = take_image({"image": pages})
    pages.seek(1)
    assert (pixels(pages) == numpy.asarray(picture(48, 32, 1))).all()
    assert inspect(first).digest != inspect(take_image({"image": pages})).digest


def png_claiming(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + PNG[24:29]
    return PNG[:12] + header + struct.pack(">I", zlib.crc32(header)) + PNG[33:]


def cut(format):
    data = encoded(picture(300, 200), format)
    return data[: len(data) * 3 // 4]


def part(**fields):
    return [{"role": "user", "content": [fields]}]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
async def test_a_bad_image_is_refused_before_it_is_queued(engine, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    os.mkfifo(tmp_path / "pipe")
    with (tmp_path / "huge").open("wb") as huge:
        huge.truncate(2**26 + 1)
    with Image.open(path) as closed:
        pass
    cases = [
        *(
            (ask(PNG, cut(format)), "Image 2 .* damaged or cut short")
            for format in ("JPEG", "PNG", "WEBP", "GIF", "BMP")
        ),
        *((ask(data), "not a file of any of these formats") for data in (b"", b"<svg/>", b"%!PS-Adobe-3.0 EPSF-3.0\n")),
        (ask(png_claiming(9000, 9000)), "9,000 by 9,000.* 80,000,000 pixels"),
        (ask(png_claiming(12000, 12000)), "80,000,000"),
        (ask(png_claiming(10**5, 10**5)), "too many pixels"),
        (ask(Image.new("1", (9000, 9000))), "80,000,000 pixels"),
        (ask(Image.new("RGB", (0, 5))), "from 1 to"),
        (ask(Image.new("F", (5, 5))), "32-bit"),
        (ask(Image.new("RGB", (402, 2))), "200 times"),
        (ask(bytes(2**26 + 1)), "limit is 64 MiB"),
        (ask(tmp_path / "huge"), "limit is 64 MiB"),
        (ask(*[PNG] * 1025), "at most 1,024 images"),
        (ask(tmp_path / "absent.png"), "absent.png can't be opened"),
        (ask(tmp_path / "pipe"), "not a regular file"),
        (ask(tmp_path), "not a regular file"),
        (ask(closed), "closed before it was loaded"),
        (ask(numpy.zeros((4, 4, 3))), "has a ndarray"),
        (part(type="image"), "has no image"),
        (part(type="image", image=PNG, max_pixels=100), "has max_pixels"),
        (part(type="input_image", file_id="file-1"), "has no image"),
        (part(type="image_file", image_file={}), "unknown type 'image_file'"),
        (part(type="image_url", image_url={"url": "data:image/png,abc"}), "must begin like"),
        (part(type="image_url", image_url={"url": "data:image/png;base64,é"}), "not valid base64"),
        (part(type="video", video=[PNG]), "a video"),
        ([{"role": "user", "content": [PHOTO]}], "bare Image"),
        ([{"role": "user", "content": PNG}], "bare bytes"),
        ([{"role": "user", "content": ["What?", path]}], "bare PosixPath"),
        ([{"role": "user", "content": "What?", "images": [URL]}], "unknown key 'images'"),
        ([{"role": "user", "content": "What?", "image": PNG}], "unknown key 'image'"),
        (PHOTO, "as a part of a message"),
    ]
    for messages, reason in cases:
        with pytest.raises(InvalidRequest, match=reason):
            await engine.submit(messages)
    assert engine.stats().steps == 0


async def test_too_many_pixels_are_refused_from_the_header(engine):
    with mock.patch.object(ImageFile.ImageFile, "load") as load, pytest.raises(InvalidRequest, match="pixels"):
        await engine.generate(ask(png_claiming(9000, 9000)))
    assert not load.called


async def test_no_string_is_opened_or_fetched(engine, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    for name in (str(path), path.as_uri(), "http://images.invalid/a.png"):
        for fields in ({"image": name}, {"url": name}, {"path": name}, {"image_url": {"url": name}}):
            with pytest.raises(InvalidRequest, match=r"opens no file and fetches no URL.*pathlib.Path"):
                await engine.generate(part(type="image_url" if "image_url" in fields else "image", **fields))


async def test_every_way_of_passing_an_image_gives_one_answer(engine, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    loose = "DATA:image/jpeg;BASE64," + base64.urlsafe_b64encode(PNG).decode().rstrip("=")
    wrapped = "data:image/png;base64," + base64.encodebytes(PNG).decode()
    prompts = [ask(each) for each in (PHOTO, PNG, bytearray(PNG), path, Image.open(path))]
    prompts += [part(type="image_url", image_url={"url": url, "detail": "low"}) for url in (URL, loose, wrapped)]
    prompts += [part(type="input_image", image_url=URL)]
    found = bits(await engine.generate_many(prompts, **PLAIN_REPLY, on_error="raise"))
    assert found == found[:1] * len(prompts)


async def test_the_caller_may_change_its_image_after_the_call(engine):
    expected, image = await engine.generate(ask(PHOTO), **PLAIN_REPLY), PHOTO.copy()
    stream = engine.stream(ask(image), **PLAIN_REPLY)
    image.paste("red", (0, 0, 30, 30))
    assert [token.logprob async for token in stream] == expected.logprobs


async def test_a_file_that_changes_while_its_request_waits_is_not_answered_for(engine, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PNG)
    await engine.sleep()
    stream = await engine.submit(ask(path), max_tokens=1)
    path.write_bytes(encoded(picture(48, 32, 1)))
    await engine.wake()
    with pytest.raises(InvalidRequest, match="changed while its request waited"):
        await anext(stream)


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "mistral3"])
async def test_text_that_spells_an_image_token_stays_text(seeing, name):
    spelled = "".join(vision.SPECIAL)
    async with AsyncEngine(seeing(name)) as engine:
        plain, ids = [await engine.tokenize(ask(text, PHOTO, text)) for text in ("a", spelled)]
        assert [each for each in ids if each >= vision.IMAGE] == [each for each in plain if each >= vision.IMAGE]
        assert (await engine.detokenize(ids, skip_special_tokens=True)).count(spelled) == 2


_FRAMED = "<boi><image><eoi>"
_PARTS = "{% for p in m.content %}{{ '" + _FRAMED + "' if p.type == 'image' else p.text }}{% endfor %}"
_ONLY_TEXT = "{% for p in m.content %}{{ p.text }}{% endfor %}"
_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\nBODY<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
BODIES = {
    "prints strings": "{{ m.content }}",
    "joins strings": "{{ '' + m.content }}",
    "reads only text parts": _ONLY_TEXT,
    "reads parts": _PARTS,
    "shows only a user's": "{% if m.role == 'user' %}" + _PARTS + "{% else %}" + _ONLY_TEXT + "{% endif %}",
    "shows only the last": "{% if loop.last %}" + _PARTS + "{% else %}" + _ONLY_TEXT + "{% endif %}",
    "refuses a system's": "{{ raise_exception('no') if m.role == 'system' and m.content[1:] }}" + _PARTS,
}


@pytest.mark.parametrize("body", BODIES)
async def test_every_image_reaches_the_model_in_its_place_whatever_the_template(seeing, body):
    """Each image has another number of tokens. The results come in the wrong order, and are put in the calls'."""
    one, two, three, four, five = (picture(8 * side, 8 * side) for side in range(2, 7))
    calls = [{"id": name, "function": {"name": name, "arguments": {}}} for name in "ab"]
    messages = [
        {"role": "system", "content": parts("A", one)},
        *ask("B", two, "C"),
        {"role": "assistant", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": parts(four, "E")},
        {"role": "tool", "tool_call_id": "a", "content": parts("D", three)},
        *ask(five),
    ]
    async with AsyncEngine(seeing("qwen3_vl"), chat_template=_TURNS.replace("BODY", BODIES[body])) as engine:
        text = await engine.detokenize(await engine.tokenize(messages))
    one, two, three, four, five = (f"<boi>{'<image>' * side**2}<eoi>" for side in range(2, 7))
    places = [text.index(each) for each in (f"A{one}", f"B{two}C", f"D{three}", f"{four}E", five)]
    assert places == sorted(places) and text.count("<boi>") == 5


class McpImage(pydantic.BaseModel):
    type: str = "image"
    data: str = URL.partition(",")[2]
    mimeType: str = "image/png"


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (PHOTO, ""),
        (PNG, ""),
        (["Here", PHOTO], "Here"),
        (parts("Here", PNG), "Here"),
        ({"type": "image_url", "image_url": {"url": URL}}, ""),
        ([{"type": "text", "text": "Here"}, McpImage()], "Here"),
        (McpImage().model_dump(), ""),
        ({"shots": [PHOTO], "page": 1}, '{"shots":["(image 1, below)"],"page":1}'),
    ],
    ids=range(8),
)
async def test_a_tools_image_is_shown(engine, result, text):
    asked = [
        *ask("Look"),
        {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": {}}}]},
    ]
    message = await ToolCall(id="1", name="f", arguments={}).invoke({"f": lambda: result})
    expected = [*asked, message | {"content": parts(text, PHOTO)}]
    assert bits([await engine.generate([*asked, message], **PLAIN_REPLY)]) == bits(
        [await engine.generate(expected, **PLAIN_REPLY)]
    )


@pytest.mark.parametrize("result", [{"type": "image", "image": "cat.png"}, [{"type": "text", "text": "a"}], b"text"])
def test_a_tools_result_without_pixels_stays_json(result):
    content = ToolCall(id="1", name="f", arguments={}).invoke_blocking({"f": lambda: result})["content"]
    assert json.loads(content) == ("text" if isinstance(result, bytes) else result)


async def test_schemas_scores_and_continuing_see_the_image(engine, seeing):
    assert (await engine.generate(ask(PHOTO), schema=Literal["cat", "dog"])).parsed in ("cat", "dog")
    first, second = [await engine.classify(ask(each, "Which?"), ["the", "dog"]) for each in (PHOTO, picture(48, 32, 1))]
    assert first != second
    reply = await engine.generate(ask(PHOTO), **PLAIN_REPLY)
    assert (await engine.score(ask(PHOTO), [reply.token_ids]))[0].logprob == sum(reply.logprobs)
    continued = await engine.generate(ask("See", PHOTO), continue_final_message=True, max_tokens=1)
    assert continued.prompt_token_ids[-2:] == [vision.IMAGE, vision.CLOSING]


async def test_truncate_drops_images_with_their_messages(seeing):
    turns = [[*ask(picture(48, 32, seed)), {"role": "assistant", "content": "A dog"}] for seed in range(8)]
    messages = [*(message for turn in turns for message in turn), *ask(PHOTO, "And this?")]
    async with AsyncEngine(seeing("qwen3_vl"), max_context=200) as engine:
        with pytest.raises(ContextTooLong):
            await engine.generate(messages)
        cut_short = await engine.generate(messages, truncate=True, **PLAIN_REPLY)
        kept = cut_short.prompt_token_ids.count(vision.IMAGE) // 24
        shorter = [messages[0], *messages[len(messages) - 2 * (kept - 1) :]]
        options = (shorter, [messages[0], *shorter[2:]], [*messages[:2], *shorter[2:]])
        assert 2 <= kept < 9 and bits([cut_short])[0] in bits(await engine.generate_many(options, **PLAIN_REPLY))


async def test_openais_two_apis_take_data_urls(engine):
    expected = await engine.generate(ask(PNG, "What?"), **GREEDY)
    chat = [{"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "What?"}]
    items = [{"type": "input_image", "image_url": URL, "detail": "auto"}, {"type": "input_text", "text": "What?"}]
    async with serving(headrace.asgi_app(engine)) as url, client_of(url) as client:
        reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": chat}], **GREEDY)
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
            expected.text,
            expected.usage.prompt_tokens,
        )
        options = {"model": "m", "temperature": 0, "max_output_tokens": 8}
        response = await client.responses.create(input=[{"role": "user", "content": items}], **options)
        assert response.output_text == expected.text
        call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
        output = {"type": "function_call_output", "call_id": "1", "output": items}
        before = engine.stats().encoded_image_tokens
        await client.responses.create(
            input=[{"role": "user", "content": "Look"}, call, output], prompt_cache_key="k", **options
        )
        assert engine.stats().encoded_image_tokens == before + 24
        for bad in (f"{url}/health", URL[:200]):
            with pytest.raises(openai.BadRequestError):
                messages = part(type="image_url", image_url={"url": bad})
                await client.chat.completions.create(model="m", messages=messages, stream=True)


def rows_of(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda row: row["index"])


@pytest.mark.parametrize("kind", ["csv", "jsonl", "bytes", "struct"])
async def test_a_batch_job_shows_each_rows_image(engine, tmp_path, kind):
    files = [encoded(picture(48, 32, seed)) for seed in range(3)]
    names = [f"scans/{number} é.png" for number in range(3)]
    (tmp_path / "scans").mkdir()
    for name, data in zip(names, files):
        (tmp_path / name).write_bytes(data)
    source, options = tmp_path / f"in.{kind if kind in ('csv', 'jsonl') else 'parquet'}", {"template": "What?"}
    if kind == "csv":
        source.write_text(
            "\r\n".join(["File", names[0], names[1].replace("/", "\\"), str(tmp_path / names[2])]), "utf-8-sig"
        )
    elif kind == "jsonl":
        rows = [{"prompt": "What?", "file": names[0]}, {"messages": ask("What?"), "file": [names[1]]}]
        rows.append({"prompt": "What?", "file": "data:image/png;base64," + base64.b64encode(files[2]).decode()})
        source.write_text("\n".join(map(json.dumps, rows)))
        options = {}
    else:
        structs = [{"bytes": files[0], "path": "gone.png"}, {"bytes": None, "path": names[1]}, {"bytes": files[2]}]
        pyarrow.parquet.write_table(pyarrow.table({"file": files if kind == "bytes" else structs}), source)
    summary = await engine.run_batch(source, tmp_path / "out.jsonl", image_column="file", **options, **GREEDY)
    expected = await engine.generate_many([ask(data, "What?") for data in files], **GREEDY)
    assert not summary.errors and len({each.text for each in expected}) == 3
    assert [row["text"] for row in rows_of(tmp_path / "out.jsonl")] == [each.text for each in expected]


async def test_a_cells_images_fill_a_training_sets_empty_parts_or_are_listed_in_csv(engine, tmp_path):
    files = [encoded(picture(48, 32, seed)) for seed in range(2)]
    empty, text = {"type": "image", "text": None}, {"type": "text", "text": "or"}
    rows = [
        {"messages": [{"role": "user", "content": [empty, text, empty]}], "images": each} for each in (files, files[:1])
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in.parquet")
    await engine.run_batch(tmp_path / "in.parquet", tmp_path / "a.jsonl", image_column="images", **GREEDY)
    filled, short = rows_of(tmp_path / "a.jsonl")
    assert filled["text"] == (await engine.generate(ask(files[0], "or", files[1]), **GREEDY)).text
    assert "2 image parts to fill, and 1 images" in short["error"]
    for name, data in zip(("0.png", "[1].png"), files):
        (tmp_path / name).write_bytes(data)
    (tmp_path / "in.csv").write_text('prompt,file\nWhat?,"[""0.png"", ""[1].png""]"\nWhat?,[1].png\n')
    await engine.run_batch(tmp_path / "in.csv", tmp_path / "b.jsonl", image_column="file", **GREEDY)
    expected = await engine.generate_many([ask(*files, "What?"), ask(files[1], "What?")], **GREEDY)
    assert [row["text"] for row in rows_of(tmp_path / "b.jsonl")] == [each.text for each in expected]


async def test_an_image_that_a_job_would_read_as_text_or_ignore_fails_its_row(engine, tmp_path):
    table = pyarrow.table({"plain": [PNG], "struct": [{"bytes": PNG, "path": None}], "list": [[{"bytes": PNG}]]})
    pyarrow.parquet.write_table(table, tmp_path / "in.parquet")
    for name in table.column_names:
        await engine.run_batch(tmp_path / "in.parquet", tmp_path / f"{name}.jsonl", template=f"What is {{{name}}}?")
        assert "--image-column" in rows_of(tmp_path / f"{name}.jsonl")[0]["error"]
    rows = [{"multi_modal_data": {"image": URL}}, {"images": [URL]}, {"image": "a.png"}]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"prompt": "What?", **row}) for row in rows))
    await engine.run_batch(tmp_path / "in.jsonl", tmp_path / "out.jsonl", max_tokens=1)
    assert all("--image-column" in row["error"] for row in rows_of(tmp_path / "out.jsonl"))
    summary = await engine.run_batch(tmp_path / "in.jsonl", tmp_path / "kept.jsonl", keep_columns=True, max_tokens=1)
    assert summary.errors == 1


async def test_a_row_with_a_bad_image_fails_alone_and_reads_nothing_outside(engine, tmp_path):
    (folder := tmp_path / "job").mkdir()
    for path in (tmp_path / "private.png", folder / "a.png"):
        path.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "private.png")
    cells = {"../private.png": "outside", str(tmp_path / "private.png"): "outside", "link.png": "outside"}
    cells |= {
        "": "no image",
        "b.png": "can't be opened",
        "http://images.invalid/a": "URL",
        "a\0": "no path",
        "A" * 5000: "too long for a path",
        7: "no image",
    }
    (source := folder / "in.jsonl").write_text("\n".join(json.dumps({"file": each}) for each in [*cells, "a.png"]))
    job = {"input": source, "output": folder / "out.jsonl", "template": "What?", "max_tokens": 1}
    await engine.run_batch(**job, image_column="file")
    *failed, last = rows_of(folder / "out.jsonl")
    assert all(reason in row["error"] for reason, row in zip(cells.values(), failed, strict=True)) and not last["error"]
    (folder / "b.png").write_bytes(PNG)
    assert (await engine.run_batch(**job, image_column="file", retry_errors=True)).errors == len(cells) - 1
    with pytest.raises(InvalidConfig, match="image_column was 'file' and is 'File'"):
        await engine.run_batch(**job, image_column="File")


def test_a_job_stops_for_other_image_settings_and_text_resumes_without_the_encoder(seeing, tmp_path):
    (source := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": "The dog", "file": URL}))
    job = {"input": source, "output": tmp_path / "out.jsonl", "max_tokens": 1}
    with Engine(seeing("qwen3_vl")) as engine:
        engine.run_batch(**job)
    with Engine(seeing("qwen3_vl"), images="off") as engine:
        assert engine.run_batch(**job).resumed == 1
        with pytest.raises(InvalidRequest, match='images="off"'):
            engine.run_batch(source, tmp_path / "other.jsonl", image_column="file")
    path = Path(checkpoints.variant(seeing("qwen3_vl"), tmp_path / "model"), "preprocessor_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_pixels": 1024}))
    with Engine(path.parent) as engine, pytest.raises(InvalidConfig, match="other vision settings or weights"):
        engine.run_batch(**job)


def test_the_command_line_takes_images(seeing, tmp_path, capsys, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(PNG)
    model, flags = str(seeing("qwen3_vl")), ["--temperature", "0", "--max-tokens", "8"]
    with Engine(model) as engine:
        once, twice = (engine.generate(ask(*[PNG] * count, "What?"), **GREEDY).text for count in (1, 2))
    main(["generate", model, "What?", "--image", str(path), "--image", str(path), *flags])
    assert capsys.readouterr().out == twice + "\n"
    monkeypatch.setattr("sys.stdin", io.StringIO("What?\n/clear\nWhat?\n"))
    main(["chat", model, "--image", str(path), *flags])
    assert capsys.readouterr().out == 2 * (once + "\n")
    (tmp_path / "in.csv").write_text("file\na.png\n")
    files = [str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.jsonl")]
    main(["batch", model, *files, "--image-column", "file", "--template", "What?", *flags])
    assert rows_of(tmp_path / "out.jsonl")[0]["text"] == once
