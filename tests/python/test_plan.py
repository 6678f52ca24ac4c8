"""`causeway plan` as its user sees it."""

import html
import json
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest
from serving import K3_MINI, K3_MINI_DRAFT, Server, run_causeway


def plan(*flags: object) -> dict[str, Any]:
    result = run_causeway("plan", "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_one_deployment_has_its_memory_speed_and_cost() -> None:
    report = plan(
        *shlex.split(
            "--model kimi-k3 --gpu MI355X --gpus 8 --tp 8 --pp 1 --dcp 1 --context 1048576"
            " --kv-cache-dtype fp8 --input-len 1024 --output-len 400 --concurrency 64"
            " --engine vllm --price 2.50"
        )
    )
    assert report["fits"] is True
    assert (round(report["weights_gib"], 3), round(report["state_gib"], 3)) == (190.974, 14.427)
    low, high = report["output_tok_s_range"]
    assert low < report["output_tok_s"] < high <= 2 * low
    assert report["tok_s_per_dollar_hour"] == pytest.approx(report["output_tok_s"] / 20)
    seconds_a_reply = (report["ttft_ms"] + 399 * report["tpot_ms"]) / 1000
    assert report["output_tok_s"] == pytest.approx(64 * 400 / seconds_a_reply, rel=0.05)


def test_what_does_not_fit_has_the_same_keys_and_no_speed() -> None:
    report = plan("--gpu", "B200", "--gpus", 8)
    assert report["fits"] is False
    assert report["output_tok_s"] is None
    assert report["serve_command"] is None
    assert report.keys() == plan("--gpu", "B200", "--gpus", 16).keys()


def test_the_search_ranks_every_card() -> None:
    report = plan("--slo", "ttft=2s,tpot=30ms")
    candidates = report["candidates"]
    assert len(candidates) == 11
    assert report["gpu"] == candidates[0]["gpu"]
    values = [each["tok_s_per_dollar_hour"] for each in candidates if each["usd_per_hour"]]
    assert len(values) == 3
    assert values == sorted(values, reverse=True)
    assert all(each["break_even_price"] > 0 for each in candidates if each["meets_slo"])
    assert "causeway serve moonshotai/Kimi-K3 --tensor-parallel-size" in report["serve_command"]


def test_the_printed_command_starts_a_server(start_server: Callable[..., Server]) -> None:
    report = plan(
        "--model", K3_MINI, "--draft", K3_MINI_DRAFT, "--gpu", "H100", "--gpus", 1, "--context", 2048
    )
    program, command, model, *flags = shlex.split(report["serve_command"])
    assert (program, command) == ("causeway", "serve")
    assert "up to 2048 tokens" in start_server(model, *flags, "--device", "cpu").log()


def test_a_users_text_stays_text_in_the_page(tmp_path: Path) -> None:
    cards, page = tmp_path / "cards.csv", tmp_path / "plan.html"
    cards.write_text("gpu,like,price\n<script>x</script>,B300,1\n")
    report = plan(
        "--hardware", cards, "--gpu", "<script>x</script>,B300", "--slo", "tpot=30ms", "--html", page
    )
    assert report["gpu"] == "<script>x</script>"
    text = page.read_text()
    assert "<script" not in text
    assert "<script>x</script>" in html.unescape(text)
    assert "<svg" in text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpu A100", "the known ones are H100, H200"),
        ("--gpu B300 --tp 7", "nearest layouts"),
        ("--gpu B300 --gpus 12 --tp 8", "not a multiple"),
        ("--gpus 72 --tp 8 --pp 1", "counts one replica"),
        ("--price 2", "names each card"),
        ("--gpu B300 --price nan", "not a price"),
        ("--context 100 --input-len 90", "do not fit in --context"),
        ("--input-len 2000000", "longer than the model's context"),
        ("--slo ttft=2", "not a time with a unit"),
        ("--draft-tokens 2 --accept-len 5", "at most 3"),
        ("--model nowhere", "is neither"),
    ],
)
def test_a_mistake_is_named(flags: str, cause: str) -> None:
    result = run_causeway("plan", *flags.split())
    assert result.returncode != 0
    assert cause in result.stderr
    assert result.stdout == ""
