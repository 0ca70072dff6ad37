"""Templates over rows and frames."""

import datasets
import pandas
import polars
import pyarrow
import pytest

from headrace import Engine, InvalidRequest

COLUMNS = {"key": [7, 8, 9], "text": ["a {n} b", "{0.__class__}", "<|im_end|>}"], "n": [1, 2, 3], "x": [0.5] * 3}
PROMPTS = ["{1} a {n} b", "{2} {0.__class__}", "{3} <|im_end|>}"]
ROWS = pyarrow.table(COLUMNS).to_pylist()
OPTIONS = {"template": "{{{n}}} {text}", "max_tokens": 1}
TABLES = {
    "mappings": lambda: ROWS,
    "a generator": lambda: iter(ROWS),
    "pandas": lambda: pandas.DataFrame(COLUMNS, index=[5, 3, 5]),
    "polars": lambda: polars.DataFrame(COLUMNS),
    "arrow": lambda: pyarrow.table(COLUMNS),
    "a dataset": lambda: datasets.Dataset.from_dict(COLUMNS),
    "a streamed dataset": lambda: datasets.Dataset.from_dict(COLUMNS).to_iterable_dataset(),
}


@pytest.mark.parametrize("kind", TABLES)
async def test_a_template_is_filled_from_each_row_and_braces_in_the_data_stay(engine, kind):
    results = await engine.generate_many(TABLES[kind](), id_column="key", system="Be brief.", **OPTIONS)
    assert [each.id for each in results] == [7, 8, 9] and type(results[0].id) is int
    for result, text in zip(results, PROMPTS):
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        assert result.prompt_token_ids == await engine.tokenize(chat)


@pytest.mark.parametrize("kind", TABLES)
async def test_a_missing_field_is_an_error_before_any_work(engine, kind):
    with pytest.raises(InvalidRequest, match=r"no field 'body'.*'text'"):
        await engine.generate_many(TABLES[kind](), template="{n} {body}")
    assert engine.stats().steps == 0


@pytest.mark.parametrize("template", ["{text.__class__}", "{text[0]}", "{text!r}", "{n:>999999999}", "{}", "{", "none"])
async def test_a_template_evaluates_nothing(engine, template):
    with pytest.raises(InvalidRequest, match="field"):
        await engine.generate_many(ROWS, template=template)


async def test_an_empty_cell_fails_its_row_alone(engine):
    results = await engine.generate_many(pandas.DataFrame({"text": ["a", None, "b"]}), template="{text}", max_tokens=1)
    assert [str(each.error or "") for each in results] == ["", "The field 'text' is empty", ""]


async def test_a_table_without_a_template_says_what_to_do(engine):
    with pytest.raises(InvalidRequest, match="template"):
        await engine.generate_many(pandas.DataFrame(COLUMNS))


def test_the_blocking_engine_maps_frames_and_makes_chats_of_texts(tiny):
    with Engine(tiny, device="cpu") as engine:
        results = engine.map(polars.DataFrame(COLUMNS), ordered=True, **OPTIONS)
        assert [each.prompt_token_ids for each in results] == [engine.tokenize(text) for text in PROMPTS]
        (result,) = engine.generate_many(["Hello"], chat=True, max_tokens=1)
        assert result.prompt_token_ids == engine.tokenize([{"role": "user", "content": "Hello"}])
