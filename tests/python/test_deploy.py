"""The examples in deploy/. The Slurm script runs under a Slurm of our own, where it is installed."""

import contextlib
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
from pathlib import Path

import httpx
import pytest
from serving import BINARY, FP32, K3_MINI, PATIENCE, ROOT, Server, run_causeway, wait_until

DEPLOY = ROOT / "deploy"
PROMPT = "def read_json(path):\n"
SMALL = (*FP32, "--max-model-len", 2048, "--max-num-seqs", 2)


def needs(*programs):
    missing = [program for program in programs if not shutil.which(program)]
    return pytest.mark.skipif(bool(missing), reason=f"{', '.join(missing)}: not installed")


def run(*command, **options):
    result = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=PATIENCE, **options
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def settings_of(name):
    return dict(re.findall(r"^(\w+)=(.*)$", (DEPLOY / name).read_text(), re.MULTILINE))


@needs("systemd-analyze")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / "causeway.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/causeway/bin/causeway", str(BINARY)))
    assert unit.name not in run("systemd-analyze", "verify", "--man=no", unit)


def test_the_unit_gives_the_program_flags_that_it_takes():
    values = {name: shlex.split(value)[0] for name, value in settings_of("causeway.env").items()}
    line = re.sub(
        r"\$\{?(\w+)\}?", lambda match: values[match[1]], settings_of("causeway.service")["ExecStart"]
    )
    _, *arguments = line.split()
    assert arguments[:2] == ["serve", "moonshotai/Kimi-K3"]
    # A mistake is reported only once every other word has been read.
    refusal = run_causeway(*arguments, "--no-such-flag").stderr
    assert "unknown argument: --no-such-flag (" in refusal


def test_the_examples_wait_for_longer_than_a_drain():
    drain = float(re.search(r"--shutdown-timeout.*?\[([\d.]+)\]", run_causeway("serve", "--help").stdout)[1])
    assert float(settings_of("causeway.service")["TimeoutStopSec"]) > drain
    assert float(re.search(r"--signal=TERM@(\d+)", (DEPLOY / "causeway.sbatch").read_text())[1]) > drain


@pytest.fixture
def own_network():
    """Puts this thread and what it starts in a network that has only loopback."""
    with Path("/proc/thread-self/ns/net").open() as outer:
        try:
            os.unshare(os.CLONE_NEWNET)
        except PermissionError:
            pytest.skip("making a network namespace needs root")
        try:
            run("ip", "link", "set", "lo", "up")
            # With no other address than 127.0.0.1, the resolver finds nothing for Slurm.
            run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
            yield
        finally:
            os.setns(outer, os.CLONE_NEWNET)


@pytest.fixture
def slurm(own_network, tmp_path, monkeypatch):
    """Two nodes on this machine, each with two files that pass for GPUs."""
    for number in range(2):
        (tmp_path / f"gpu{number}").touch()
    (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/gpu[0-1]\n")
    node = "NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=2 RealMemory=1000 Gres=gpu:2"
    (tmp_path / "slurm.conf").write_text(f"""
        ClusterName=test
        SlurmctldHost={socket.gethostname().split(".")[0]}(127.0.0.1)
        AuthType=auth/none
        CredType=cred/none
        ProctrackType=proctrack/linuxproc
        SelectType=select/cons_tres
        GresTypes=gpu
        KillWait={PATIENCE}
        SlurmdParameters=config_overrides
        StateSaveLocation={tmp_path}/state
        SlurmdSpoolDir={tmp_path}/spool-%n
        TmpFS={tmp_path}/spool-%n
        SlurmctldPidFile={tmp_path}/slurmctld.pid
        SlurmdPidFile={tmp_path}/%n.pid
        SlurmctldLogFile={tmp_path}/slurmctld.log
        SlurmdLogFile={tmp_path}/%n.log
        NodeName=node1 Port=7001 {node}
        NodeName=node2 Port=7002 {node}
        PartitionName=all Nodes=ALL Default=YES
    """)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.chdir(tmp_path)
    with contextlib.ExitStack() as stack:
        for command in (["slurmctld"], ["slurmd", "-N", "node1"], ["slurmd", "-N", "node2"]):
            daemon = stack.enter_context(subprocess.Popen([*command, "-D"], stderr=subprocess.DEVNULL))
            stack.callback(daemon.terminate)
        wait_until(lambda: run("sinfo", "--noheader", "--format", "%D %t") == "2 idle\n", "Slurm is up")
        yield
        run("scancel", "--me")
        wait_until(lambda: not run("squeue", "--noheader"), "no job is left")


@needs("slurmctld", "slurmd", "sbatch", "ip")
@pytest.mark.parametrize(("nodes", "stop"), [(1, ()), (2, ("--signal=TERM",))])
def test_the_slurm_script_serves_and_drains(slurm, tmp_path, nodes, stop):
    with Server(K3_MINI, *SMALL) as alone:
        expected = alone.complete(PROMPT, max_tokens=12)["text"]
    log = tmp_path / "job.log"
    log.touch()
    environment = {"CAUSEWAY_BIN": str(BINARY), "CAUSEWAY_API_KEY": "key"}
    environment |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    sizes = ("--nodes", nodes, "--ntasks-per-node", 2, "--gpus-per-node", 2)
    script = (DEPLOY / "causeway.sbatch", K3_MINI, *SMALL, "--shutdown-timeout", PATIENCE)
    job = run("sbatch", "--parsable", "--output", log, *sizes, *script, env=os.environ | environment).strip()

    def is_queued():
        return bool(run("squeue", "--noheader"))

    wait_until(lambda: "serving" in log.read_text() or not is_queued(), "the job serves")
    assert f"rank {2 * nodes - 1} is process" in log.read_text(), log.read_text()
    with httpx.Client(base_url="http://127.0.0.1:8000/v1", timeout=PATIENCE, trust_env=False) as http:
        body = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0}
        assert http.post("/completions", json=body).status_code == 401
        http.headers["Authorization"] = "Bearer key"
        assert http.post("/completions", json=body).json()["choices"][0]["text"] == expected

        body |= {
            "max_tokens": 200,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with http.stream("POST", "/completions", json=body) as response:
            events = (line.removeprefix("data: ") for line in response.iter_lines() if line)
            next(events)
            run("scancel", *stop, job)
            *_, totals, last = events
    assert last == "[DONE]", log.read_text()
    assert json.loads(totals)["usage"]["completion_tokens"] == 200
    wait_until(lambda: not is_queued(), "the job has ended")
    if stop:  # a cancelled job has the status of its shell, which the signal ends
        assert "ExitCode=0:0" in run("scontrol", "show", "job", job), log.read_text()
