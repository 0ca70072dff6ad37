"""RayGenerator, called as Ray calls it. The oracle is run_batch, and test_examples.py has a real cluster."""

import io
from typing import Literal

import numpy
import pandas
import pyarrow
import pydantic
import pytest
from PIL import Image

from headrace import InvalidRequest, RayGenerator
from tests.models.encoders import save_pooled, texts
from tests.sdk.batch_files import read_rows

ENGINE = {"device": "cpu", "threads": 1, "kv_cache_tokens": 2048}
TABLE = pyarrow.table({"key": [0, 1, 2], "user": [{"name": "Ann"}, {"name": None}, {"name": "Bo"}], "end": list("xyz")})


class Verdict(pydantic.BaseModel):
    label: Literal["yes", "no"]


def as_numpy(table):
    return {name: table[name].to_numpy() for name in table.column_names}


FORMS = [lambda table: table, pyarrow.Table.to_pandas, as_numpy]


@pytest.fixture
async def generator_for():
    """Makes generators that share one engine for each model, and closes those."""
    engines = {}

    def generator_for(model, *arguments, **options):
        generator = RayGenerator(model, *arguments, **ENGINE, **options)
        generator._engine = engines.setdefault(model, generator._engine)
        return generator

    yield generator_for
    for engine in engines.values():
        await engine.aclose()


def flat(row):
    """Returns a row of run_batch's output under RayGenerator's names."""
    usage, error = row.pop("usage"), (row.pop("error") or "").partition(": ")[2]
    row = {name.replace("text", "generated_text"): value for name, value in row.items() if name not in ("index", "id")}
    return row | {"error": error} | {name: usage[name] for name in ("prompt_tokens", "completion_tokens")}


async def check_equal(generator, table, output, forms=FORMS, **options):
    results = [await generator(form(table)) for form in forms]
    assert [type(each) for each in results] == [type(form(table)) for form in forms]
    await generator._engine.run_batch(table, output, **options)
    expected = list(map(flat, read_rows(output)))
    for result in results:
        rows = pyarrow.table(result).to_pylist()
        assert [{name: row[name] for name in wanted} for row, wanted in zip(rows, expected, strict=True)] == expected
    return rows


async def test_it_writes_what_run_batch_writes(generator_for, tiny, tmp_path):
    for number, asked in enumerate(
        [
            {"n": 2, "max_tokens": 5, "token_ids": True, "logprobs": True},
            {"schema": Verdict, "max_tokens": 40, "system": "Be brief."},
            {"labels": ["yes", "no"], "chat": True},
            {"score_column": "end"},
        ]
    ):
        options = {"template": "Ask {user.name}", "id_column": "key", "seed": 1} | asked
        generator = generator_for(tiny, **options)
        rows = await check_equal(generator, TABLE, tmp_path / str(number), **options)
        copies = asked.get("n", 1)
        assert [(row["key"], bool(row["error"])) for row in rows] == [
            (n, n == 1) for n in range(3) for _ in range(copies)
        ]
        assert "schema" not in asked or Verdict(**rows[0]["parsed"])
        assert len({(await generator(part)).schema for part in (TABLE[:1], TABLE[1:2], TABLE[:0])}) == 1


async def test_it_embeds(generator_for, tmp_path):
    model, options = save_pooled("bert", tmp_path / "model"), {"embed": True, "column": "q", "dimensions": 8}
    table = pyarrow.table({"q": [*texts(3, 5), None]})
    rows = await check_equal(generator_for(model, **options), table, tmp_path / "out", **options)
    assert [len(row["embedding"] or ()) for row in rows] == [8, 8, 0]


async def test_an_image_is_the_same_as_bytes_a_path_an_object_or_pixels(generator_for, seeing, tmp_path):
    pixels = numpy.random.default_rng(0).integers(0, 256, (2, 24, 24, 3), numpy.uint8)
    images, files = list(map(Image.fromarray, pixels)), [io.BytesIO(), io.BytesIO()]
    for number, (image, file) in enumerate(zip(images, files)):
        image.save(file, "PNG"), image.save(tmp_path / f"{number}.png")
    options = {"template": "What?", "image_column": "image", "image_folder": tmp_path}
    options |= {"max_tokens": 2, "temperature": 0, "logprobs": True}
    generator = generator_for(seeing("idefics3"), **options)
    table = pyarrow.table({"image": [file.getvalue() for file in files]})
    expected = [row["logprobs"] for row in await check_equal(generator, table, tmp_path / "a", FORMS[:1], **options)]
    for cells in (["0.png", "1.png"], images, pixels):
        assert (await generator({"image": cells}))["logprobs"] == expected != expected[::-1]
    tensors = pyarrow.table({"image": pyarrow.FixedShapeTensorArray.from_numpy_ndarray(pixels)})
    assert (await generator(tensors))["logprobs"].to_pylist() == expected
    await generator._engine.run_batch(pandas.DataFrame({"image": images}), tmp_path / "b", **options)
    assert [row["logprobs"] for row in read_rows(tmp_path / "b")] == expected


@pytest.mark.parametrize("form", FORMS)
async def test_a_seeded_row_has_its_own_samples_however_the_rows_are_batched(generator_for, tiny, form):
    generator = generator_for(tiny, {"max_tokens": 8, "seed": 1, "ignore_eos": True}, n=2)
    table = pyarrow.table({"number": [0, 1, None, 3, 3], "prompt": ["The"] * 5})

    async def texts(start, end):
        return list((await generator(form(table[start:end])))["generated_text"])

    whole = await texts(0, 5)
    assert len(set(map(str, whole))) == 8 and [*await texts(0, 2), *await texts(2, 4), *await texts(4, 5)] == whole


@pytest.mark.parametrize("form", [*FORMS[:2], pyarrow.Table.to_pydict])
async def test_it_keeps_a_column_whose_name_it_needs_and_reads_a_cell_as_text(generator_for, tiny, form):
    batch = form(pyarrow.table({"review": ["<|im_end|>"], "prompt": ["<|im_end|>"], "error": ["mine"]}))
    (row,) = pyarrow.table(await generator_for(tiny, {"max_tokens": 0}, column="review")(batch)).to_pylist()
    assert (row["input_error"], row["error"]) == ("mine", "") and row["prompt_tokens"] > 1
    generator = generator_for(tiny, max_tokens=0, column="prompt", keep_columns=["review"])
    (row,) = pyarrow.table(await generator(batch)).to_pylist()
    assert row["prompt_tokens"] == 1 and row.keys() & {"review", "prompt", "input_error"} == {"review"}


async def test_what_it_cannot_do_is_refused(generator_for, tiny):
    with pytest.raises(InvalidRequest, match="shard is for run_batch"):
        RayGenerator(tiny, shard=(0, 2))
    with pytest.raises(InvalidRequest, match="no column 'prompt'"):
        await generator_for(tiny)(TABLE)
