"""The speed table's workers, results file, text and chart, from made-up figures."""

import importlib
from pathlib import Path
from xml.etree import ElementTree

import pytest

BENCHMARKS = Path(__file__).resolve().parent.parent / "benchmarks"
ENGINE = """
from table_results import Result

def EngineTimer(model, works):
    def time(work):
        with open({log!r}, "a") as log:
            print({name!r}, work.batch, file=log)
        return Result({rates!r}[work.batch], "a made-up card")
    return time
"""


def test_checkouts_compile_together_and_are_timed_in_turn(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    table, log, file = importlib.import_module("table"), tmp_path / "log", tmp_path / "results.json"
    for name, rates in {"new": {1: 400, 8: 3000}, "old": {1: 380, 8: 3300}, "broken": {}}.items():
        (tmp_path / name / "qjax").mkdir(parents=True)
        (folder := tmp_path / name / "benchmarks").mkdir()
        (folder / "table_engine.py").write_text(ENGINE.format(log=str(log), name=name, rates=rates))
    monkeypatch.setattr(table, "THIS_CHECKOUT", tmp_path / "new")
    others = [f"--against={tmp_path / name}" for name in ("old", "broken")]

    with pytest.raises(SystemExit, match="q4_k_m/decode of broken failed"):
        table.main(["q4_k_m/decode", "q4_k_m/batch-8", "--together", f"--results={file}", *others])

    calls = log.read_text().splitlines()
    assert sorted(calls[:-4]) == ["broken 1", "new 1", "new 8", "old 1", "old 8"]
    assert calls[-4:] == ["new 1", "old 1", "new 8", "old 8"]
    assert "| q4_k_m/batch-8 | 3,000 | 3,300 (+10.0%) | failed |" in capsys.readouterr().out
    assert [result.figure for result in table.table_results.read(file).values()] == [3000, 400]


def test_runs_merge_into_one_table_and_chart(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    table, store = importlib.import_module("table"), importlib.import_module("table_results")
    file = tmp_path / "results.json"
    for name, figure, fields in [
        ("q4_k_m/decode", 111, {}),
        ("w4a16/decode", 600, {"bandwidth_share": 0.8}),
        ("q4_k_m/decode", 351, {}),
        ("q4_k_m/decode", 9999, {"tiny": True}),
        ("q8_0/decode", 8888, {"tiny": True}),
        ("bf16/decode", 160, {}),
        ("transformers/decode", 158, {}),
        ("llama-3-70b/decode", 50, {"bandwidth_share": 0.6, "load_peak_bytes": 41 * 10**9}),
    ]:
        store.merge(file, name, store.Result(figure, "a made-up card", **fields))

    charts = [tmp_path / "first.svg", tmp_path / "second.svg"]
    for chart in charts:
        table.main(["--no-run", "--results", str(file), "--chart", str(chart)])

    printed = capsys.readouterr().out
    for line in [
        "batch 1, GGUF Q4_K_M | 351 | measured | 268 (llama.cpp; measured separately) |",
        "batch 1, W4A16 | 600 | measured | 255 (SGLang; published) |",
        "batch 1, bf16 | 160 | measured | 158 (transformers; measured in this run) |",
        "batch 1, GGUF Q8_0 | 8,888 | tiny trial |",
        "batch 1, GGUF IQ4_XS |  | not run |",
        "| 0.75 | measured |  | 50 tokens/s; 60% of the bandwidth limit; the load peaks at 41.0",
    ]:
        assert line in printed
    assert charts[0].read_bytes() == charts[1].read_bytes()
    labels = [text.text for text in ElementTree.parse(charts[0]).iterfind(".//{*}text") if text.text[0].isdigit()]
    assert labels == [
        "351  qjax",
        "268  llama.cpp (measured separately)",
        "600  qjax",
        "255  SGLang (published)",
        "160  qjax",
        "158  transformers (measured in this run)",
    ]
