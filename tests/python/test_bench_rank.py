"""`causeway bench rank` behind the HTTP server, with skewed routing, and its chart."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from serving import K3_TINY, run_causeway

SAVED = Path(__file__).parents[2] / "data" / "bench-rank.json"
TINY_RANK = ("--device", "cpu", "--model", K3_TINY, "--tp", 2, "--layers", 4)


def rank(*arguments):
    result = run_causeway("bench", "rank", *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def texts_in(chart):
    return [text.text for text in ElementTree.parse(chart).iter("{http://www.w3.org/2000/svg}text")]


def test_every_stream_decodes_in_the_steps_that_are_timed_over_http():
    flags = ("--http", "completions,chat", "--streams", 8, "--input-len", 8, "--steps", 20, "--json")
    report = json.loads(rank(*TINY_RANK, *flags))
    assert (report["layers"], report["tp"], report["cases"]) == (4, 2, [])
    assert [served["route"] for served in report["http"]] == ["completions", "chat"]
    for served in report["http"]:
        assert served["steps"] >= 20
        assert 4 < served["tokens_per_step"] <= 8
        assert served["busy_ms"] > 0
        assert served["idle_ms"] > 0
        assert served["idle_share"] == pytest.approx(
            served["idle_ms"] / (served["busy_ms"] + served["idle_ms"])
        )


def test_skewed_routing_has_a_busier_expert_and_a_lower_floor(tmp_path):
    flags = (*TINY_RANK, "--cases", "decode-16", "--steps", 1, "--json")
    uniform = json.loads(rank(*flags))
    skewed = json.loads(rank(*flags, "--skew", 3, "--chart", tmp_path / "chart.svg"))
    assert (uniform["skew"], skewed["skew"]) == (0, 3)
    (before,), (after,) = uniform["cases"], skewed["cases"]
    assert after["distinct_experts"] < 0.9 * before["distinct_experts"]
    assert after["busiest_expert_share"] > 0.9 > before["busiest_expert_share"]
    assert after["floor_ms"] < before["floor_ms"]
    assert texts_in(tmp_path / "chart.svg")[0].endswith("skew 3")


def test_a_saved_result_is_drawn_with_no_device(tmp_path):
    assert rank("--from", SAVED, "--chart", tmp_path / "chart.svg", "--device", "cuda") == ""
    names = {case["name"] for case in json.loads(SAVED.read_text())["cases"]}
    assert names < set(texts_in(tmp_path / "chart.svg"))


def test_a_chart_never_replaces_its_result(tmp_path):
    result = tmp_path / "result.json"
    result.write_text(SAVED.read_text())
    assert "would overwrite" in run_causeway("bench", "rank", "--from", result, "--chart", result).stderr
    assert result.read_text() == SAVED.read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--from", SAVED), "--chart"),
        (("--streams", 4), "--http"),
        (("--http", "embeddings"), "embeddings"),
        (("--http", "chat", "--ops"), "excludes"),
    ],
)
def test_flags_that_do_not_go_together_are_refused(flags, words):
    result = run_causeway("bench", "rank", *flags)
    assert result.returncode == 2
    assert words in result.stderr
