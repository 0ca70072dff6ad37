import json

import pytest

from benchmarks import report


def test_kept_results_are_published_or_the_file_that_is_out_of_date_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "DOCS", tmp_path)
    (page := tmp_path / "performance.md").write_text("<!-- tables -->\nold\n<!-- end of tables -->")
    case = {"model": "m", "bits": 16, "workload": "chat", "turn": 0, "share": 0.5}
    rows = [case | {"engine": "headrace", "value": 30}, case | {"engine": "llama.cpp", "value": 10}]
    (tmp_path / "chat.json").write_text(json.dumps(rows))
    with pytest.raises(SystemExit, match=r"chat\.json lacks shorten"):
        report.kept_results(tmp_path)
    (tmp_path / "chat.json").write_text(json.dumps([row | {"shorten": 1} for row in rows]))
    report.publish(report.kept_results(tmp_path))
    assert "| Chat mix | 16 | 30.0 | 10.0 | 3.00" in page.read_text()
