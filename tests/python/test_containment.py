"""How a server ends: on a device's fault, on a hang, and on a signal that reaches all of its processes."""

import json
import os
import signal
import subprocess

import httpx
import pytest
from serving import BINARY, K3_MINI, K3_TINY, ON_TEST_DEVICE, PATIENCE, is_running, process_fields, wait_until

FAULTY = BINARY.with_name("causeway_faulty")
FLAGS = (*ON_TEST_DEVICE, "--max-model-len", "64K", "--max-num-seqs", 1, "--max-num-batched-tokens", 16)
ENDLESS = {"prompt": [1], "max_tokens": 60000, "ignore_eos": True, "stream": True}
LAYOUTS = {"one_rank": (), "tp2": ("--tensor-parallel-size", 2), "pp2": ("--pipeline-parallel-size", 2)}

needs_faulty = pytest.mark.skipif(not FAULTY.exists(), reason=f"{FAULTY.name} is built with the tests")


def events_of(response):
    return (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


def health(server):
    """None once the port is closed."""
    try:
        return httpx.get(server.url + "/health", trust_env=False, timeout=PATIENCE).status_code
    except httpx.TransportError:
        return None


@needs_faulty
@pytest.mark.parametrize(
    ("layout", "rank", "fault", "words"),
    [
        ("one_rank", 0, signal.SIGUSR1, "the device fell off the bus"),
        ("one_rank", 0, signal.SIGUSR2, "rank 0 has been stuck in step"),
        ("tp2", 0, signal.SIGUSR1, "rank 0: the device fell off the bus"),
        ("tp2", 1, signal.SIGUSR1, "rank 1 failed"),
        ("pp2", 1, signal.SIGUSR2, "rank 1 has been stuck in step"),
    ],
    ids=["error", "wedge", "error_on_rank_0", "error_on_rank_1", "wedge_on_rank_1"],
)
def test_a_device_fault_ends_requests_health_and_the_program(start_server, layout, rank, fault, words):
    watchdog = ("--watchdog-timeout", 2) if fault == signal.SIGUSR2 else ()
    server = start_server(K3_TINY, *FLAGS, *LAYOUTS[layout], *watchdog, binary=FAULTY)
    server.expects_failure = True
    pids = server.processes()
    with (
        server.http.stream("POST", "/v1/completions", json=ENDLESS) as running,
        server.http.stream("POST", "/v1/completions", json=ENDLESS) as queued,
    ):
        streams = [events_of(running), events_of(queued)]
        next(streams[0])
        wait_until(lambda: server.metric("vllm:num_requests_waiting") == 1, "the second request waits")
        os.kill(pids[rank], fault)
        assert words in list(streams[0])[-1]["error"]["message"]
        assert health(server) in (503, None)
        assert words in list(streams[1])[-1]["error"]["message"]
    assert server.process.wait(PATIENCE) == 1
    assert words in server.log().splitlines()[-1]
    wait_until(lambda: not any(map(is_running, pids)), "no rank is left")


@needs_faulty
def test_ranks_that_draw_different_tokens_end_the_program(start_server):
    server = start_server(K3_TINY, *FLAGS, *LAYOUTS["tp2"], binary=FAULTY)
    server.expects_failure = True
    os.kill(server.processes()[1], signal.SIGURG)
    server.http.post("/v1/completions", json={"prompt": [1], "max_tokens": 4, "ignore_eos": True})
    assert server.process.wait(PATIENCE) == 1
    assert "rank 1 has drawn other tokens than rank 0" in server.log()


@needs_faulty
@pytest.mark.parametrize(
    ("layout", "where", "words"),
    [
        ("one_rank", "connect", "s connecting its device"),
        ("one_rank", "capture", "s capturing graphs"),
        ("one_rank", "warm-up", "rank 0 has been stuck in step 0 of warm-up"),
        ("tp2", "connect", "s connecting its device"),
        ("pp2", "warm-up", "rank 1 has been stuck in step 0 of warm-up"),
    ],
)
def test_a_hang_at_start_up_is_named_and_ends_the_program(layout, where, words):
    # Unlike `serve`, `chat` spends no time on measuring bandwidth.
    command = [FAULTY, "chat", K3_MINI, *ON_TEST_DEVICE, *LAYOUTS[layout], "--max-model-len", 64]
    for limit in (2, 10, 60):  # on a slow machine, a healthy part of start-up may pass the first
        result = subprocess.run(
            list(map(str, [*command, "--startup-timeout", limit])),
            env=os.environ | {"CAUSEWAY_TEST_HANG": where},
            input="",
            capture_output=True,
            text=True,
            timeout=PATIENCE,
        )
        assert result.returncode == 1, result.stderr
        message = result.stderr.splitlines()[-1]
        assert "--startup-timeout" in message
        if words in message:
            break
    assert words in message


@pytest.mark.parametrize("targets", ["the launcher", "rank 1", "every process"])
def test_ranks_drain_on_sigterm_and_stop_on_a_second(start_server, targets):
    server = start_server(K3_TINY, *FLAGS, *LAYOUTS["tp2"], "--shutdown-timeout", PATIENCE)
    ranks = server.processes()
    mpirun = int(process_fields(ranks[0])[1])
    everyone = [server.process.pid, mpirun, *ranks]
    pids = {"the launcher": everyone[:1], "rank 1": ranks[1:], "every process": everyone}[targets]

    def terminate():
        for pid in pids:
            os.kill(pid, signal.SIGTERM)

    with server.http.stream("POST", "/v1/completions", json=ENDLESS) as response:
        events = events_of(response)
        next(events)
        terminate()
        wait_until(lambda: health(server) == 503, "the server is draining")
        # Long enough for mpirun to have killed the ranks, had it seen the signal.
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(1.5)
        tokens = server.metric("vllm:generation_tokens_total")
        wait_until(lambda: server.metric("vllm:generation_tokens_total") > tokens, "the reply goes on")
        if targets == "the launcher":
            terminate()
            assert server.process.wait(PATIENCE) == 0
    assert server.process.wait(PATIENCE) == 0, server.log()
    wait_until(lambda: not any(map(is_running, everyone)), "no process is left")
