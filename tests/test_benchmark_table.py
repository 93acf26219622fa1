"""The speed table's results file, text and chart, from made-up figures."""

import importlib
from pathlib import Path
from xml.etree import ElementTree

BENCHMARKS = Path(__file__).resolve().parent.parent / "benchmarks"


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
