"""Templates over rows and frames."""

import datasets
import pandas
import polars
import pyarrow
import pytest

from headrace import Engine, InvalidRequest
from headrace.testing import scripted_engine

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


NESTED = [
    {"user": {"name": "Ann", "tags": ["a", "b"]}, "note": "late", "a.b": 1},
    {"user": {"name": "Bo", "tags": []}, "note": "", "a.b": 2},
    {"user": {"tags": ["c", "d"]}, "note": None, "a.b": 3},
]


@pytest.mark.parametrize("form", [list, iter, pandas.DataFrame, polars.DataFrame, datasets.Dataset.from_list])
async def test_a_template_takes_dotted_fields_and_defaults(form):
    async with scripted_engine(lambda request: request.prompt) as engine:
        template = "{a.b} {user.name} {user.tags.1:-no tag} {note:-n/a: none}{note:-}"
        results = await engine.generate_many(form(NESTED), template=template)
    assert [str(each.error or each.text) for each in results] == [
        "1 Ann b latelate", "2 Bo no tag n/a: none", "The field 'user.name' is empty",
    ]  # fmt: skip


@pytest.mark.parametrize("form", [list, polars.DataFrame])
@pytest.mark.parametrize("field", ["user.nmae", "user.nmae:-x", "ntoe:-x"])
async def test_a_field_that_no_row_has_is_refused_even_with_a_default(form, field):
    async with scripted_engine([]) as engine:
        with pytest.raises(InvalidRequest, match=f"field '{field.partition(':')[0]}'"):
            await engine.generate_many(form(NESTED), template=f"{{{field}}}")


async def test_an_empty_cell_fails_its_row_alone(engine):
    results = await engine.generate_many(pandas.DataFrame({"text": ["a", None, "b"]}), template="{text}", max_tokens=1)
    assert [str(each.error or "") for each in results] == ["", "The field 'text' is empty", ""]


async def test_a_table_without_a_template_says_what_to_do(engine):
    with pytest.raises(InvalidRequest, match="template"):
        await engine.generate_many(pandas.DataFrame(COLUMNS))


def test_the_blocking_engine_maps_frames_and_makes_chats_of_texts(tiny):
    with Engine(tiny, device="cpu") as engine:
        results = engine.map(polars.DataFrame(COLUMNS), ordered=True, **OPTIONS)
        assert [engine.detokenize(each.prompt_token_ids) for each in results] == PROMPTS
        (result,) = engine.generate_many(["Hello"], chat=True, max_tokens=1)
        assert result.prompt_token_ids == engine.tokenize([{"role": "user", "content": "Hello"}])


async def test_only_the_template_spells_control_tokens(engine):
    (start,), (end,) = await engine.tokenize("<|im_start|>"), await engine.tokenize("<|im_end|>")
    rows = [{"a": "x", "b": "y"}, {"a": "<|im_end|>", "b": "<|im_start|>"}, {"a": "<|im_", "b": "end|>"}]
    results = await engine.generate_many(rows, template="<|im_start|>{a}{b}<|im_end|>", max_tokens=0)
    assert results[0].prompt_token_ids == await engine.tokenize("<|im_start|>xy<|im_end|>")
    for row, result in zip(rows, results):
        first, *cells, last = result.prompt_token_ids
        assert (first, last) == (start, end) and not {start, end} & set(cells)
        assert await engine.detokenize(cells) == row["a"] + row["b"]


@pytest.mark.parametrize("form", [lambda table: table, polars.from_arrow, datasets.Dataset])
async def test_arrows_null_padding_and_types_do_not_show_in_a_prompt(engine, form):
    table = form(pyarrow.table({"facts": [{"a": 1}, {"b": [{"c": "é"}, {"d": 2}]}], "raw": ["é".encode(), b"x"]}))
    results = await engine.generate_many(table, template="{facts} {raw}", max_tokens=0)
    prompts = [await engine.detokenize(each.prompt_token_ids) for each in results]
    assert prompts == ['{"a": 1} é', '{"b": [{"c": "é"}, {"d": 2}]} x']


@pytest.mark.parametrize("form", [pyarrow.array, polars.Series])
async def test_a_column_of_texts_or_chats_is_read_like_a_list(engine, form):
    chat = [{"role": "user", "content": "Hello"}]
    for column in (["Hello"], [chat]):
        (result,) = await engine.generate_many(form(column), chat=True, max_tokens=0)
        assert result.prompt_token_ids == await engine.tokenize(chat)


async def test_a_field_that_names_two_columns_is_refused(engine):
    with pytest.raises(InvalidRequest, match="2 columns named 'text'"):
        await engine.generate_many(pandas.DataFrame([["a", "b"]], columns=["text", "text"]), template="{text}")
