"""What holds for every command."""

import subprocess

import pytest
from flags import flags_of
from serving import BINARY, PATIENCE, ROOT

RELEASED = dict(
    line.split(": ") for line in (ROOT / "tests/data/released-flags.txt").read_text().splitlines()
)


@pytest.mark.parametrize("command", RELEASED)
def test_a_released_flag_is_never_removed(command: str) -> None:
    assert set(RELEASED[command].split()) - flags_of(command) == set()


def test_a_result_that_cannot_be_written_is_a_failure() -> None:
    with open("/dev/full", "w") as full_disk:
        command = [BINARY, "plan", "--fit", "--json"]
        result = subprocess.run(
            command, stdout=full_disk, stderr=subprocess.PIPE, text=True, timeout=PATIENCE
        )
    assert result.returncode == 1
    assert "cannot write the result" in result.stderr
