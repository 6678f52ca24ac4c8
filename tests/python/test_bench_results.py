"""`causeway bench compare` and `bench quality`, and the files that released versions wrote."""

import json
from collections.abc import Callable
from pathlib import Path

import pytest
from mock_openai import Json, Mock
from serving import K3_MINI, ROOT, Server, run_causeway

RESULT_V1 = ROOT / "tests/data/load/result-v1.json"
SCORES_V1 = ROOT / "tests/data/load/scores-v1.json"


def bench(*arguments: object) -> Json:
    result = run_causeway("bench", *arguments, "--json")
    assert result.returncode == 0, result.stderr
    report: Json = json.loads(result.stdout)
    return report


def refusal(*arguments: object) -> str:
    result = run_causeway("bench", *arguments)
    assert result.returncode == 1, result.stderr
    return result.stderr


def assert_holds(new: object, old: object) -> None:
    """Every field of `old` is in `new`, with the same value."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old.keys() - {"requests", "findings"}:
            assert_holds(new[key], old[key])
    elif isinstance(old, list) and isinstance(new, list):
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == pytest.approx(old)


def test_a_version_1_result_gives_the_figures_that_it_was_written_with() -> None:
    assert_holds(bench("compare", RESULT_V1)["results"][0], json.loads(RESULT_V1.read_text()))


def test_compare_sets_results_at_equal_speed(tmp_path: Path) -> None:
    slower = json.loads(RESULT_V1.read_text()) | {"label": "<slower>"}
    slower["workload"]["description"] = "another"
    for level in slower["levels"]:
        for request in level["requests"]:
            request |= {name: 2 * request[name] for name in ("due_s", "first_token_s", "end_s")}
    (tmp_path / "slower.json").write_text(json.dumps(slower))
    flags = ("--at", "1,100000", "--price", "4,1", "--html", tmp_path / "report.html")
    report = bench("compare", RESULT_V1, tmp_path / "slower.json", *flags)
    first, second, *unreached = report["at_equal_speed"]
    assert second["output_tok_s"] == pytest.approx(first["output_tok_s"] / 2)
    assert second["ratio_to_first"] == pytest.approx(2)
    assert first["lower_bound"]
    assert [entry["output_tok_s"] for entry in unreached] == [None, None]
    assert "The workload differs" in report["differences"][0]
    assert "<slower>" not in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text.replace('"format_version": 1', '"format_version": 2'), "format version 2"),
        (lambda text: text.replace('"end_s"', '"end"'), "end_s is missing"),
        (lambda text: text[:500], "parse error at line"),
        (lambda text: "[]", "causeway-bench-serve"),
    ],
)
def test_a_bad_result_is_refused_by_name(tmp_path: Path, damage: Callable[[str], str], cause: str) -> None:
    (tmp_path / "bad.json").write_text(damage(RESULT_V1.read_text()))
    assert cause in refusal("compare", tmp_path / "bad.json")


def test_perplexity_is_the_references(mini: Server, tmp_path: Path) -> None:
    texts = ("--texts", K3_MINI / "perplexity.txt", "--max-text-bytes", 100_000)
    (source,) = bench("quality", mini.url, *texts, "--output", tmp_path / "scores.json")["sources"]
    assert source["tokens"] == 1999
    assert source["perplexity"] == pytest.approx(4.171, abs=0.001)
    assert bench("quality", tmp_path / "scores.json")["sources"] == [source]
    assert "other texts" in refusal("quality", tmp_path / "scores.json", SCORES_V1)


def test_line_ends_do_not_change_a_score(mini: Server, tmp_path: Path) -> None:
    def score(line_end: str) -> Json:
        (tmp_path / "text.txt").write_text(line_end.join(["import os", "", "x = 1", ""]), newline="")
        return bench("quality", mini.url, "--texts", tmp_path / "text.txt")

    assert score("\r\n") == score("\r") == score("\n")


def test_a_url_after_the_texts_is_named(mini: Server) -> None:
    result = run_causeway("bench", "quality", "--texts", K3_MINI / "perplexity.txt", mini.url, mini.url)
    assert result.returncode == 2
    assert "URLs before it" in result.stderr


def test_quality_tells_precisions_apart(mini: Server, start_server: Callable[..., Server]) -> None:
    same = bench("quality", SCORES_V1, mini.url, "--max-perplexity-change", 1e-4)["comparison"]
    assert same["absolute_logprob_difference"]["max"] < 1e-3
    assert same["top_token_agreement"] == 1

    rounded = start_server(K3_MINI, "--device", "cpu", "--max-model-len", 1024)
    apart = bench("quality", mini.url, rounded.url)["comparison"]
    assert apart["unaligned_texts"] == 0
    assert 1e-4 < apart["absolute_logprob_difference"]["mean"] < 0.2
    assert "over --max-perplexity" in refusal("quality", SCORES_V1, rounded.url, "--max-perplexity-change", 0)


def test_a_server_that_cannot_score_is_named() -> None:
    with Mock() as mock:
        assert "does not score prompts" in refusal("quality", mock.url)
