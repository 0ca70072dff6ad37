"""Every form of table gives a batch job the same rows."""

import datetime
import gzip
import json
import random
import zipfile

import datasets
import numpy
import openpyxl
import pandas
import polars
import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest
import xlsxwriter

from headrace import InvalidConfig, InvalidRequest, merge
from headrace.sdk.batch.formats import json_reader
from headrace.sdk.batch.formats.cell_formats import shown
from headrace.testing import scripted_engine
from tests.sdk.batch_files import echo, read_rows, texts, write_lines

ROWS = [{"id": f"00{n}", "text": f'é, "{n}"\n]}}', "note": "late" if n % 2 else None} for n in range(7)]
OPTIONS = {"template": "{text} {note:-none}", "keep_columns": True}
EXPECTED = [(row["id"], f"{row['text']} {row['note'] or 'none'}", row["text"]) for row in ROWS]


@pytest.fixture
async def run(tmp_path):
    async with scripted_engine(echo) as engine:

        async def run(source, output="out.jsonl", **options):
            run.summary = await engine.run_batch(source, tmp_path / output, **options)
            return tmp_path / output

        yield run


def save(rows, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    frame, table = pandas.DataFrame(rows), pyarrow.Table.from_pylist(rows)
    match path.suffix:
        case ".xlsx":
            frame.to_excel(path, index=False)
        case ".json":
            path.write_text(json.dumps(rows, indent=len(rows) % 2 or None))
        case ".gz":
            path.write_bytes(gzip.compress(json.dumps(rows, ensure_ascii=False).encode("utf-16")))
        case ".jsonl":
            write_lines(path, rows)
        case ".csv":
            frame.to_csv(path, index=False)
        case ".parquet":
            frame.to_parquet(path)
        case ".feather":
            pyarrow.feather.write_feather(table, path, chunksize=2)
        case ".arrow":
            polars.DataFrame(rows).write_ipc(path)
        case ".arrows":
            with pyarrow.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table)
    return path


def split(rows, folder, *suffixes):
    for number, start in enumerate(range(0, len(rows), 2)):
        save(rows[start : start + 2], folder / f"part-{number}{suffixes[number % len(suffixes)]}")
    (folder / "README.md").write_text("Notes")
    (folder / "~$part-0.xlsx").write_text("A lock")
    return folder


def saved_dataset(rows, folder):
    datasets.Dataset.from_list(rows).save_to_disk(folder / f"{len(rows)}", num_shards=2)
    datasets.load_from_disk(folder / f"{len(rows)}").map(lambda row: {"text": "cached"})
    return folder / f"{len(rows)}"


SOURCES = {
    **{
        name: lambda rows, folder, name=name: save(rows, folder / name)
        for name in ("a.xlsx", "a.json", "a.json.gz", "a.feather", "a.arrow", "a.arrows", "a[1].csv")
    },
    "a folder of CSV": lambda rows, folder: split(rows, folder, ".csv"),
    "a folder of Arrow": lambda rows, folder: split(rows, folder, ".feather", ".arrow"),
    "a mixed folder": lambda rows, folder: split(rows, folder, ".xlsx", ".parquet", ".jsonl", ".csv"),
    "a folder of Arrow and JSON": lambda rows, folder: split(rows, folder, ".arrow", ".json"),
    "a glob": lambda rows, folder: split(rows, folder, ".json", ".parquet") / "part-*",
    "a deep glob": lambda rows, folder: split(rows, folder / "a/b", ".parquet").parents[1] / "**/*.parquet",
    "a list of files": lambda rows, folder: sorted(split(rows, folder, ".jsonl", ".parquet").glob("part*")),
    "a saved dataset": saved_dataset,
    "pandas": lambda rows, _: pandas.DataFrame(rows).set_index("id"),
    "polars": lambda rows, _: polars.DataFrame(rows),
    "Arrow": lambda rows, _: pyarrow.Table.from_pylist(rows),
    "a record batch": lambda rows, _: pyarrow.RecordBatch.from_pylist(rows),
    "a dataset": lambda rows, _: datasets.Dataset.from_list(rows[::-1]).sort("id").with_format("numpy"),
    "mappings": lambda rows, _: rows,
    "columns": lambda rows, _: {name: numpy.array([row[name] for row in rows]) for name in rows[0]},
}


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
@pytest.mark.parametrize("kind", SOURCES)
async def test_each_form_of_table_is_read_and_resumes_after_it_has_grown(run, tmp_path, kind, output):
    await run(SOURCES[kind](ROWS[:4], tmp_path / "in"), output, limit=3, **OPTIONS)
    rows = read_rows(await run(SOURCES[kind](ROWS, tmp_path / "in"), output, **OPTIONS))
    assert [(row["id"], row["text"], row["input_text"]) for row in rows] == EXPECTED and run.summary.resumed == 3
    changed = [ROWS[0], ROWS[1] | {"text": "other"}, *ROWS[2:]]
    with pytest.raises(InvalidConfig, match="other content in the row with index 1"):
        await run(SOURCES[kind](changed, tmp_path / "changed"), output, **OPTIONS)


@pytest.mark.parametrize("kind", ["a.json", "a.arrow", "a[1].csv", "a mixed folder", "pandas", "polars"])
async def test_a_dotted_field_is_found_in_each_form_and_a_misspelled_one_is_refused(run, tmp_path, kind):
    cell = json.dumps if "csv" in kind or "folder" in kind else dict
    rows = [{"id": n, "user": cell({"name": name, "age": n})} for n, name in enumerate(["Ann", None, "Bo"])]
    source = SOURCES[kind](rows, tmp_path / "in")
    assert texts(await run(source, template="{user.name:-?} {user.age}")) == ["Ann 0", "? 1", "Bo 2"]
    for field in ("user.nmae", "ntoe:-x"):
        with pytest.raises(InvalidRequest, match=f"has a field '{field[:4]}"):
            await run(source, "other.jsonl", template=f"{{user.age}} {{{field}}}")


async def test_numpys_timestamps_are_shown_as_times(run):
    columns = {"at": numpy.array(["2026-01-02T03:04:05", "NaT"], "datetime64[ns]")}
    assert texts(await run(columns, template="{at:-never}")) == ["2026-01-02 03:04:05", "never"]


async def test_a_frames_types_reach_parquet_through_shards(run, tmp_path):
    days = pandas.to_datetime(["2026-01-02", None, "2026-01-04"], utc=True)
    frame = pandas.DataFrame({"prompt": list("abc"), "day": days, "kind": pandas.Categorical(list("xyx"))})
    frame["count"] = pandas.array([1, None, 3], "Int8")
    forms = {"pandas": frame, "polars": polars.from_pandas(frame), "file": tmp_path / "in.arrow"}
    forms["polars"].write_ipc(forms["file"])
    for name, table in forms.items():
        shards = [await run(table, f"{name}{each}.parquet", keep_columns=True, shard=(each, 2)) for each in range(2)]
        merge(shards, tmp_path / f"{name}.parquet")
        written = pyarrow.parquet.read_table(tmp_path / f"{name}.parquet", columns=list(frame))
        assert written.to_pylist() == pyarrow.table(frame).to_pylist() and written["count"].type == pyarrow.int8()


@pytest.mark.parametrize("output", ["out.jsonl", "out.parquet"])
async def test_a_frame_may_hold_what_arrow_cannot(run, output):
    chats = [[{"role": "user", "content": content}] for content in ("a", [{"type": "text", "text": "b"}])]
    frame = pandas.DataFrame({"id": [1, "two", 3.5], "messages": [*chats, numpy.nan], 7: [numpy.nan, 1.5, 2]})
    first, second, third = read_rows(await run(frame, output, keep_columns=["7"]))
    assert [json.loads(row["text"]) for row in (first, second)] == chats and "has no prompt" in third["error"]
    assert [row["7"] for row in (first, second, third)] == [None, 1.5, 2]


async def test_what_cannot_be_a_jobs_input_is_refused_by_name(run, tmp_path):
    split(ROWS, tmp_path / "odd", ".csv").joinpath("rows.dat").write_text("a")
    save([{"custom_id": "a", "body": {}}], tmp_path / "both/a.jsonl"), save([{"prompt": "a"}], tmp_path / "both/b.csv")
    (tmp_path / "torn.arrow").write_bytes(save(ROWS, tmp_path / "a.feather").read_bytes()[:-30])
    (tmp_path / "locked.xlsx").write_bytes(b"\xd0\xcf\x11\xe0")
    dataset = datasets.Dataset.from_list(ROWS)
    for source, cause in [
        (tmp_path / "odd", "rows.dat is in no format"),
        (tmp_path / "none*.csv", "matches no file"),
        (tmp_path / "both", "is an OpenAI Batch file"),
        (tmp_path / "torn.arrow", "can't be read as Arrow"),
        (tmp_path / "locked.xlsx", "without a password"),
        (iter(ROWS), "read more than once"),
        (dataset.to_iterable_dataset(), "not IterableDataset"),
        (datasets.DatasetDict(train=dataset), "one split"),
        (dataset.with_transform(dict), "transform"),
        (polars.DataFrame(ROWS), "no column 'prompt'"),
        (pandas.DataFrame([["a", "b"]], columns=["prompt", "prompt"]), "2 columns named"),
    ]:
        with pytest.raises(InvalidRequest, match=cause):
            await run(source)
    for source in (
        tmp_path,
        tmp_path / "*.jsonl",
        tmp_path / "**/*.jsonl",
        [tmp_path / "a.feather", tmp_path / "out.jsonl"],
    ):
        with pytest.raises(InvalidConfig, match="be part of it"):
            await run(source)
    assert not list(tmp_path.glob("out*"))


async def test_a_folders_rows_are_named_by_their_files(run, tmp_path, caplog):
    folder = tmp_path / "in"
    save([{"prompt": "a"}, {"prompt": None}], folder / "sub/b.jsonl")
    for name, content in (("a.txt", "one\ntwo\n"), ("README.txt", "Notes"), ("empty.csv", "")):
        (folder / name).write_text(content)
    assert texts(await run(folder)) == ["a", "sub/b.jsonl, line 2: has no prompt or messages"]
    assert "took 1 files beside its tables for notes" in caplog.text and texts(
        await run(folder / "*.txt", "lines")
    ) == ["one", "two"]


async def test_json_beside_parquet_is_metadata_and_is_reported(run, tmp_path, caplog):
    folder = split(ROWS[:4], tmp_path / "in", ".parquet", ".json")
    assert len(texts(await run(folder, **OPTIONS))) == 2 and "part-1.json" in caplog.text


def test_a_json_arrays_items_are_those_of_the_json_module(tmp_path, monkeypatch):
    rng = random.Random(0)

    def value(depth):
        scalars = ["".join(rng.choices('a"\\],{}\né😀 ', k=rng.randint(0, 90))), rng.random() * 1e30, 10**70, None]
        nested = [[value(depth - 1)], {"a": value(depth - 1), "]": 1}] if depth else []
        return rng.choice(scalars + nested)

    for chunk in (1, 7, 100):
        monkeypatch.setattr(json_reader, "_CHUNK", chunk)
        items = [value(2) for _ in range(100)]
        (tmp_path / "a.json").write_text(json.dumps(items, indent=rng.choice([None, 70]), ensure_ascii=chunk == 7))
        records = json_reader.JsonArrayReader(tmp_path / "a.json", "utf-8").rows("json", None)
        assert [json.loads(each.fields[0]) for each in records] == items


async def test_a_bad_item_fails_alone_and_broken_json_is_refused_with_its_line(run, tmp_path):
    path = tmp_path / "a.json"
    path.write_bytes(
        b'// A\n```json\n["a", 7, {"prompt": "b", "prompt": "c"}, "\xff", {"prompt": "defg", "max_tokens": 1},]\n```'
    )
    assert [each[:21] for each in texts(await run(path))] == [
        "a", "item 2: not a JSON ob", "item 3: not valid JSO", "item 4: has a byte th", "de",
    ]  # fmt: skip
    for content, cause in [
        ('[\n"a",\n{"b" 1}]', "line 3"),
        ('["a", "b"', "item 2 is followed"),
        ("[]\n[]", "more text"),
    ]:
        path.write_text(content)
        with pytest.raises(InvalidRequest, match=f"not a valid JSON array.*{cause}"):
            await run(path, "other.jsonl")


MOMENT = datetime.datetime(2026, 3, 4, 15, 6, 7)
# fmt: off
CELLS = [
    (42, "General", "42"), (3.0, "General", "3"), (0.1 + 0.2, "General", "0.3"), (-1e-5, "General", "-0.00001"),
    (123456789012345, "General", "123456789012345"), ("007", "@", "007"), (7, "@", "7"), (True, "General", "TRUE"),
    (501, "00000", "00501"), (12345678, "000-00-0000", "012-34-5678"), (7, '"ID-"000', "ID-007"),
    (2.675, "0.00", "2.68"), (-2.5, "0", "-3"), (0.5, "#.##", ".5"), (1234567.891, "#,##0.00", "1,234,567.89"),
    (0.256, "0.0%", "25.6%"), (1234567, '0.0,,"M"', "1.2M"), (12345.678, "0.00E+00", "1.23E+04"),
    (0.00099999, "0.0E+00", "1.0E-03"), (-1234.5, '"$"#,##0.00_);[Red]\\("$"#,##0.00\\)', "($1,234.50)"),
    (-5, "[$€-407]\\ 0.00", "-€ 5.00"), (0, '_(* #,##0_);_(* \\(#,##0\\);_(* "-"_);_(@_)', "-"),
    (5551234, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "555-1234"), (1.5, "# ?/?", "1.5"),
    (2025551234, "[<=9999999]###\\-####;\\(###\\)\\ ###\\-####", "(202) 555-1234"),
    (-12, "[<=99]0\\-0;0", "-1-2"), (-12, "[<0]\\(0\\);0", "(12)"),
    (MOMENT, 14, "2026-03-04"), (MOMENT, 22, "2026-03-04 15:06"), (MOMENT, 31, "2026-03-04 15:06:07"),
    (MOMENT, "dd/mm/yyyy", "04/03/2026"), (MOMENT, "YYYY-MM-DD HH:MM:SS", "2026-03-04 15:06:07"),
    (MOMENT, "[$-409]dddd\\,\\ mmmm\\ d\\,\\ yyyy;@", "Wednesday, March 4, 2026"), (MOMENT, "d-mmm-yy", "4-Mar-26"),
    (MOMENT, "h:mm AM/PM", "3:06 PM"), (MOMENT, "mm:ss.0", "06:07.0"), (0.5, "hh:mm", "12:00"),
    ("abc", '"ID-"@', "ID-abc"), (" a ", "0.00", " a "), (1234.5, 44, "$1,234.50"), ("x", 44, "x"),
    (1.5, "[h]:mm:ss", "36:00:00"), ("a\r\nb", "General", "a\r\nb"),
]
# fmt: on


@pytest.mark.parametrize("date_1904", [False, True])
async def test_a_workbooks_cells_are_read_as_they_are_shown(run, tmp_path, date_1904):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"date_1904": date_1904}) as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "prompt")
        for row, (value, number_format, _) in enumerate(CELLS, 1):
            sheet.write(row, 0, value, book.add_format({"num_format": number_format}))
        sheet.write_formula(row + 1, 0, "=A2+1", None, 43)
    assert texts(await run(tmp_path / "a.xlsx")) == [*(text for *_, text in CELLS), "43"]


def test_any_number_format_gives_some_text():
    rng, parts = random.Random(0), [*'0#?.,%;"\\_*[]/@ ', "E+", "yy", "m", "d", "h", "ss.00", "[h]", "AM/PM", "[<1]"]
    values = [0, -1.5, 1e308, 5e-324, MOMENT, MOMENT.time(), datetime.datetime.max, datetime.timedelta(-1.5)]
    for _ in range(1500):
        number_format = "".join(rng.choices(parts, k=rng.randint(0, 7)))
        assert all(isinstance(shown(value, number_format), str) for value in values)


async def test_a_workbooks_table_is_found_among_titles_and_other_sheets(run, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read this first"])
    rows = [[None, "Review"], [], [None, "id", "Review"], [None, 1, "a", None, "extra"], [], [None, 3, "c"], [" "]]
    for title in ("March", "Old"):
        sheet = book.create_sheet(title)
        for row in rows if title == "March" else [["review"], ["old"]]:
            sheet.append(row)
    book.save(tmp_path / "two.xlsx")
    sheet.sheet_state = "hidden"
    book.save(tmp_path / "saved.xlsx")
    with zipfile.ZipFile(tmp_path / "saved.xlsx") as saved, zipfile.ZipFile(tmp_path / "a.xlsx", "w") as understated:
        for name in saved.namelist():
            understated.writestr(name, saved.read(name).replace(b'ref="A1:E7"', b'ref="A1"'))
        assert b'ref="A1:E7"' in saved.read("xl/worksheets/sheet2.xml")
    first, empty, last = read_rows(await run(tmp_path / "a.xlsx", column="review", keep_columns=True))
    assert (first["id"], first["text"], first["Unnamed: 4"], last["text"], run.summary.skipped) == (
        "1",
        "a",
        "extra",
        "c",
        1,
    )
    assert empty["error"] == "row 5: has no review" and "Unnamed: 0" not in first
    for sheet, cause in ((None, "in 2 sheets.*--sheet"), ("May", "no sheet 'May'"), ("Sheet", "no column 'review'")):
        with pytest.raises(InvalidRequest, match=cause):
            await run(tmp_path / "two.xlsx", "other", column="review", sheet=sheet)
    assert texts(await run(tmp_path / "two.xlsx", "other", column="review", sheet="old")) == ["old"]


@pytest.mark.parametrize("suffix", [".xlsx", ".csv"])
@pytest.mark.parametrize("above", [[["Feedback"], ["Exported 2026-01-31"]], [["Report", "Feedback"], [], ["By", "us"]]])
async def test_a_title_that_names_the_column_is_not_the_header(run, tmp_path, suffix, above):
    rows, path = [*above, ["id", "feedback", "day"], ["1", "good", "Mon"], ["2", "feedback", "Tue"]], tmp_path / "a"
    if suffix == ".csv":
        path.with_suffix(suffix).write_text("".join(",".join(row) + "\n" for row in rows))
    else:
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append(row)
        book.save(path.with_suffix(suffix))
    for _ in range(2):
        assert texts(await run(path.with_suffix(suffix), column="feedback")) == ["good", "feedback"]


@pytest.mark.parametrize("library", ["openpyxl", "xlsxwriter"])
async def test_a_formula_that_was_never_calculated_fails_its_row(run, tmp_path, library, caplog):
    cells = ["a", 0, '=A2&"x"', '=A2&"y"']
    pandas.DataFrame({"prompt": cells}).to_excel(tmp_path / "a.xlsx", engine=library, index=False)
    assert texts(await run(tmp_path / "a.xlsx")) == ["a", "0", "row 4: has no prompt", "row 5: has no prompt"]
    assert "2 rows, from row 4 on, have formulas" in caplog.text
