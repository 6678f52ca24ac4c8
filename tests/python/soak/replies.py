"""The greedy replies of a busy server, and their comparison with an idle one."""

import json
import math
import threading
from dataclasses import dataclass, field

from soak.client import COMPLETIONS, Client, Reply
from soak.traffic import Ask, fits_schema

# The golden tolerances of log-probabilities.
FLOAT32_TOLERANCE = 5e-4
BFLOAT16_TOLERANCE = 0.35


@dataclass
class Text:
    """One reply to one request, however often it was given."""

    ask: Ask
    prompt: list[int]
    tokens: list[int]
    is_whole: bool
    lowest: list[float]  # log-probabilities, by token
    highest: list[float]
    count: int = 0


@dataclass
class Comparison:
    replies: int = 0
    tokens: int = 0
    largest_error: float = 0  # of a log-probability
    wrong_replies: list[str] = field(default_factory=list)


def without_prompt(ask: Ask, reply: Reply, index: int = 0) -> tuple[list[int], list[int], list[float]]:
    """What came first, what was scored after it, and the scores. An echo is scored from its second token."""
    choice = reply.choices[index]
    if not ask.body.get("echo"):
        return reply.prompt, choice.tokens, choice.logprobs
    return reply.prompt[:1], reply.prompt[1:] + choice.tokens, choice.logprobs[1:]


def ask_once(idle: Client, ask: Ask) -> tuple[list[int], list[float]]:
    return without_prompt(ask, idle.ask(ask.path, ask.body | {"n": 1}))[1:]


class Replies:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._texts: dict[tuple[str, tuple[int, ...], bool], Text] = {}

    def add(self, ask: Ask, reply: Reply) -> None:
        for index, choice in reply.choices.items():
            if ask.is_constrained and choice.finish in ("stop", "tool_calls"):
                assert fits_schema(choice.text), (ask, choice)
            if ask.is_greedy:
                self._keep(ask, reply, index)

    def _keep(self, ask: Ask, reply: Reply, index: int) -> None:
        prompt, tokens, logprobs = without_prompt(ask, reply, index)
        assert len(logprobs) == len(tokens), (ask, reply)
        assert all(map(math.isfinite, logprobs)), (ask, reply)
        is_whole = reply.choices[index].finish is not None
        with self._lock:
            key = (json.dumps(ask.body), tuple(tokens), is_whole)
            text = self._texts.setdefault(key, Text(ask, prompt, tokens, is_whole, logprobs, logprobs))
            text.lowest = list(map(min, text.lowest, logprobs))
            text.highest = list(map(max, text.highest, logprobs))
            text.count += 1

    def compare_exactly(self, idle: Client) -> Comparison:
        """Each reply is the idle server's, or the start of it if its client left."""
        comparison = Comparison()
        answers: dict[str, tuple[list[int], list[float]]] = {}
        for (request, _, _), text in self._texts.items():
            if request not in answers:
                answers[request] = ask_once(idle, text.ask)
            tokens, logprobs = answers[request]
            if text.tokens == (tokens if text.is_whole else tokens[: len(text.tokens)]):
                _compare_scores(text, logprobs, FLOAT32_TOLERANCE, comparison)
            else:
                comparison.wrong_replies.append(f"{text.ask.body}: {text.tokens} in place of {tokens}")
        return comparison

    def compare_by_scores(self, idle: Client) -> Comparison:
        """Fed each reply's tokens, the idle server scores them alike, and would differ only at a near-tie."""
        comparison = Comparison()
        for text in self._texts.values():
            if not text.tokens:
                continue
            if text.ask.kind == "picture":
                _compare_until_they_part(text, idle, comparison)
                continue
            body = {"prompt": text.prompt + text.tokens, "max_tokens": 0, "echo": True, "logprobs": 1}
            status, reply = idle.post(COMPLETIONS, body)
            assert status == 200, reply
            scores = reply["choices"][0]["logprobs"]
            logprobs = scores["token_logprobs"][len(text.prompt) :]
            _compare_scores(text, logprobs, BFLOAT16_TOLERANCE, comparison)
            if text.ask.takes_the_likeliest and not text.ask.body.get("echo"):
                best = [max(top.values()) for top in scores["top_logprobs"][len(text.prompt) :]]
                # Both tokens' scores may be off by the tolerance.
                gaps = [first - own for first, own in zip(best, logprobs, strict=True)]
                _check(text, "trails the likeliest by", gaps, 2 * BFLOAT16_TOLERANCE, comparison)
        return comparison


def _compare_until_they_part(text: Text, idle: Client, comparison: Comparison) -> None:
    """For a prompt that token ids cannot repeat. Where greedy texts part, their best scores still agree."""
    tokens, logprobs = ask_once(idle, text.ask)
    parts = (place for place, pair in enumerate(zip(tokens, text.tokens, strict=False)) if pair[0] != pair[1])
    _compare_scores(text, logprobs[: next(parts, len(tokens)) + 1], BFLOAT16_TOLERANCE, comparison)


def _compare_scores(text: Text, expected: list[float], tolerance: float, comparison: Comparison) -> None:
    errors = [
        max(high - want, want - low)
        for low, high, want in zip(text.lowest, text.highest, expected, strict=False)
    ]
    _check(text, "has a score that is off by", errors, tolerance, comparison)
    comparison.replies += text.count
    comparison.tokens += text.count * len(errors)
    comparison.largest_error = max([comparison.largest_error, *errors])


def _check(text: Text, what: str, sizes: list[float], limit: float, comparison: Comparison) -> None:
    for place, size in enumerate(sizes):
        if not size <= limit:
            start = text.prompt + text.tokens[:place]
            comparison.wrong_replies.append(
                f"{text.ask.kind}: {text.tokens[place]} {what} {size:.4f} after {start}"
            )
