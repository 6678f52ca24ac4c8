"""An HTTP client that can leave at any point of a request."""

import contextlib
import http.client
import json
import random
import socket
import struct
import time
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any
from urllib.parse import urlsplit

from serving import PATIENCE

type Json = dict[str, Any]

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"


class Leaving(Enum):
    NEVER = auto()
    IN_THE_BODY = auto()
    BEFORE_THE_REPLY = auto()  # so the request is being read, queued, running or preempted
    IN_THE_STREAM = auto()


@dataclass
class Choice:
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    text: str = ""  # in chat, the content or a call's arguments
    finish: str | None = None  # not set if the client has left

    def extend(self, part: Json) -> None:
        """Adds a whole choice, or an event's piece of one."""
        self.tokens += part.get("token_ids") or []
        scores = part.get("logprobs") or {}
        self.logprobs += scores.get("token_logprobs") or [one["logprob"] for one in scores.get("content", [])]
        message = part.get("delta") or part.get("message") or {}
        self.text += part.get("text") or message.get("content") or ""
        self.text += "".join(call["function"]["arguments"] for call in message.get("tool_calls") or [])
        self.finish = part["finish_reason"]


@dataclass
class Reply:
    prompt: list[int] = field(default_factory=list)
    choices: dict[int, Choice] = field(default_factory=dict)

    def extend(self, body: Json) -> None:
        assert "error" not in body, body
        for part in [body, *body["choices"]]:
            self.prompt = part.get("prompt_token_ids") or self.prompt
        for part in body["choices"]:
            self.choices.setdefault(part["index"], Choice()).extend(part)


class Client:
    """Keeps its connection from one request to the next, unless it leaves."""

    def __init__(self, url: str):
        self._connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=PATIENCE)
        self._latency = 0.01  # of its latest whole request, in seconds

    def close(self) -> None:
        self._connection.close()

    def post(self, path: str, body: Json) -> tuple[int, Json]:
        self._connection.request("POST", path, json.dumps(body).encode())
        response = self._connection.getresponse()
        return response.status, json.loads(response.read())

    def ask(self, path: str, body: Json, stream: bool = False, events: int | None = None) -> Reply:
        """With `events`, it reads no more of a stream than that."""
        start = time.monotonic()
        self._connection.request("POST", path, json.dumps(body | {"stream": stream}).encode())
        response = self._connection.getresponse()
        assert response.status == 200, response.read()
        reply = Reply()
        if stream:
            lines = (line[6:] for line in response if line.startswith(b"data: {"))
            for count, line in enumerate(lines, 1):
                reply.extend(json.loads(line))
                if count == events:
                    response.close()
                    return reply
        else:
            reply.extend(json.loads(response.read()))
        response.close()
        self._latency = time.monotonic() - start
        assert len(reply.choices) == body.get("n", 1), reply
        assert all(choice.finish for choice in reply.choices.values()), reply
        return reply

    def leave(self, path: str, body: Json, when: Leaving, chance: random.Random) -> Reply:
        """Returns what it had read by then."""
        reply = Reply()
        if when is Leaving.IN_THE_STREAM:
            reply = self.ask(path, body, stream=True, events=chance.randint(1, 4))
        else:
            data = json.dumps(body | {"stream": chance.random() < 0.5}).encode()
            sent = data[: chance.randrange(len(data))] if when is Leaving.IN_THE_BODY else data
            self._connection.request("POST", path, sent, {"Content-Length": str(len(data))})
            time.sleep(chance.random() ** 2 * self._latency)
        if chance.random() < 0.5 and self._connection.sock:
            with contextlib.suppress(OSError):  # a reset in place of an orderly close
                self._connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close()
        return reply
