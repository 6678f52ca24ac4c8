"""Downloading by Hugging Face id, through the program, from a hub on loopback."""

import contextlib
import fcntl
import os
import pty
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
from mock_hub import MODEL_ID, MockHub, content_hash
from serving import BINARY, K3_MINI, PATIENCE, wait_until

MODEL = {
    path.name: path.read_bytes()
    for path in K3_MINI.iterdir()
    if path.name not in ("README.md", "expected.json", "perplexity.txt")
}
UNUSED = {
    "README.md": b"# A model",
    "special_tokens_map.json": b"{}",
    "pytorch_model.bin": b"pickle",
    "onnx/model.safetensors": b"export",
}
SHARD = "model-00002-of-000011.safetensors"
HALF = len(MODEL[SHARD]) // 2


class User:
    """Someone with an empty home folder, who opens a chat and leaves it at once."""

    def __init__(self, hub, home):
        self.hub = hub
        self.cache = home / ".cache/huggingface/hub"
        self.repository = self.cache / "models--owner--model"
        self.environment = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}

    def start(self, model=MODEL_ID, *flags, stderr=subprocess.PIPE, **variables):
        return subprocess.Popen(
            [BINARY, "chat", model, "--device", "cpu", "--log-level", "info", *flags],
            env=self.environment | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=stderr,
            text=True,
        )

    def succeeds(self, *arguments, **variables):
        return finish(self.start(*arguments, **variables), expected_success=True)

    def fails(self, *arguments, **variables):
        return finish(self.start(*arguments, **variables), expected_success=False)

    def snapshot(self, ref="main"):
        folder = self.repository / "snapshots" / self.hub.refs[ref]
        return {path.name: path.read_bytes() for path in folder.iterdir()}

    def partial(self, name):
        return self.repository / "blobs" / f"{content_hash(name, MODEL[name])}.incomplete"


def finish(process, expected_success):
    try:
        log = process.communicate(timeout=PATIENCE)[1]
    finally:
        process.kill()
    assert process.returncode == 0 if expected_success else process.returncode > 0, log
    return log


@pytest.fixture
def hub():
    with contextlib.closing(MockHub(MODEL | UNUSED)) as hub:
        yield hub


@pytest.fixture
def user(hub, tmp_path):
    return User(hub, tmp_path)


def test_downloads_only_what_it_needs_and_only_once(hub, user):
    assert "\r" not in user.succeeds()
    user.succeeds()
    assert user.snapshot() == MODEL
    assert sorted(download.name for download in hub.downloads) == sorted(MODEL)


def test_dummy_weights_need_no_shards(hub, user):
    user.succeeds(MODEL_ID, "--load-format", "dummy")
    assert set(user.snapshot()) == {name for name in MODEL if "safetensors" not in name}


def test_huggingface_hub_reads_our_cache(user):
    user.succeeds()
    for name, content in MODEL.items():
        path = huggingface_hub.hf_hub_download(MODEL_ID, name, cache_dir=user.cache, local_files_only=True)
        assert Path(path).read_bytes() == content
    scan = huggingface_hub.scan_cache_dir(user.cache)
    assert scan.warnings == []
    assert [(repo.repo_id, repo.nb_files) for repo in scan.repos] == [(MODEL_ID, len(MODEL))]


def test_we_read_huggingface_hubs_cache(hub, user, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    for name in MODEL:
        huggingface_hub.hf_hub_download(MODEL_ID, name, cache_dir=user.cache, endpoint=hub.url, token=False)
    hub.downloads.clear()
    user.succeeds(HF_HUB_OFFLINE="1")
    user.succeeds()
    assert hub.downloads == []


@pytest.mark.parametrize(
    ("faults", "offsets"),
    [
        (["busy"], [0, 0]),
        (["cut"], [0, HALF]),
        (["stall"], [0, HALF]),
        (["cut", "no-range"], [0, HALF]),
        (["corrupt"], [0, 0]),
    ],
    ids=lambda value: "-".join(map(str, value)),
)
def test_recovers_from_a_bad_transfer(hub, user, faults, offsets):
    hub.faults[SHARD].extend(faults)
    user.succeeds(HF_HUB_DOWNLOAD_TIMEOUT="2" if "stall" in faults else "60")
    assert hub.offsets(SHARD) == offsets
    assert user.snapshot() == MODEL


def test_resumes_after_being_killed(hub, user):
    hub.faults[SHARD].append("stall")
    with user.start() as process:
        try:
            assert hub.stalled.wait(PATIENCE)
            wait_until(lambda: user.partial(SHARD).stat().st_size == HALF, "half of the shard is saved")
        finally:
            process.kill()
    assert SHARD not in user.snapshot()
    assert "it is not in the cache" in user.fails(HF_HUB_OFFLINE="1")
    user.succeeds()
    assert hub.offsets(SHARD) == [0, HALF]
    assert user.snapshot() == MODEL


@pytest.mark.parametrize("length", [HALF, len(MODEL[SHARD]), 4 * HALF])
def test_replaces_a_damaged_partial_file(user, length):
    user.partial(SHARD).parent.mkdir(parents=True)
    user.partial(SHARD).write_bytes(bytes(length))
    user.succeeds()
    assert user.snapshot() == MODEL


def test_replaces_a_truncated_file_in_the_cache(user):
    user.succeeds()
    os.truncate(user.partial(SHARD).with_suffix(""), HALF)
    user.succeeds()
    assert user.snapshot() == MODEL


@pytest.mark.parametrize("name", [SHARD, "tiktoken.model"])
def test_never_keeps_a_file_that_fails_its_checksum(hub, user, name):
    hub.faults[name].extend(["corrupt", "corrupt"])
    assert f"{name} does not match its checksum" in user.fails()
    assert not (user.repository / "snapshots" / hub.refs["main"] / name).exists()
    assert user.partial(name).stat().st_size == 0


def test_waits_for_a_lock_and_then_uses_the_holders_download(hub, user):
    blob = user.partial(SHARD).with_suffix("")
    lock_path = user.cache / ".locks" / user.repository.name / f"{blob.name}.lock"
    lock_path.parent.mkdir(parents=True)
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        process = user.start()
        assert any("waiting for another download" in line for line in process.stderr)
        blob.write_bytes(MODEL[SHARD])
    finish(process, expected_success=True)
    assert hub.offsets(SHARD) == []


def test_processes_that_start_together_share_one_download(hub, user):
    for process in [user.start() for _ in range(3)]:
        finish(process, expected_success=True)
    assert sorted(download.name for download in hub.downloads) == sorted(MODEL)


def test_follows_a_branch_and_keeps_to_a_revision(hub, user):
    first = hub.refs["main"]
    user.succeeds()
    changed = MODEL | {"config.json": MODEL["config.json"] + b"\n"}
    second = hub.push(changed, ref="refs/pr/1")
    hub.downloads.clear()
    user.succeeds(f"{MODEL_ID}@refs/pr/1")
    assert user.snapshot("refs/pr/1") == changed
    assert [download.name for download in hub.downloads] == ["config.json"]
    assert (user.repository / "refs/main").read_text() == first

    hub.refs["main"] = second
    user.succeeds()
    assert (user.repository / "refs/main").read_text() == second
    user.succeeds(f"{MODEL_ID}@{first}", HF_HUB_OFFLINE="1")
    assert "no such revision" in user.fails(f"{MODEL_ID}@absent")


def test_a_failed_update_leaves_the_old_revision_in_use(hub, user):
    first = hub.refs["main"]
    user.succeeds()
    hub.push(MODEL | {SHARD: MODEL[SHARD] + b" "})
    hub.faults[SHARD].extend(["corrupt", "corrupt"])
    assert f"using the cached copy of {MODEL_ID}, revision {first}" in user.succeeds()
    user.succeeds(HF_HUB_OFFLINE="1")


def test_uses_the_cache_when_the_hub_is_down(hub, user):
    user.succeeds()
    hub.outage = True
    assert "using the cached copy" in user.succeeds()
    hub.close()
    assert "using the cached copy" in user.succeeds()
    assert f"cannot fetch {hub.url}" in user.fails("owner/other")


def test_offline_makes_no_request(hub, user):
    assert "HF_HUB_OFFLINE is set and it is not in the cache" in user.fails(HF_HUB_OFFLINE="true")
    assert hub.requests == 0


@pytest.mark.parametrize("source", ["variable", "file"])
def test_the_token_goes_to_the_hub_and_not_to_its_storage(hub, user, source):
    hub.token = "hf_secret"
    assert "if it is private, set HF_TOKEN" in user.fails()
    if source == "file":
        user.cache.parent.mkdir(parents=True)
        (user.cache.parent / "token").write_text("hf_secret\r\n")
    log = user.succeeds(HF_TOKEN="hf_secret" if source == "variable" else "")
    assert "hf_secret" not in log
    authorizations = {download.name: download.authorization for download in hub.downloads}
    assert authorizations["config.json"] == "Bearer hf_secret"
    assert authorizations[SHARD] is None


def test_explains_a_gated_model(hub, user):
    hub.gated = True
    assert "gated: accept its terms" in user.fails()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model-Q4_K_M.gguf": b"GGUF"}, "only GGUF weights"),
        ({name: MODEL[name] for name in MODEL if name != SHARD}, f"has no {SHARD}"),
        (MODEL | {"../escape": b""}, "outside the repository"),
    ],
    ids=["gguf", "missing-shard", "bad-path"],
)
def test_refuses_an_unusable_repository_before_fetching_weights(hub, user, files, message):
    hub.push(files)
    assert message in user.fails()
    assert not any(download.name.endswith(".safetensors") for download in hub.downloads)


def test_checks_disk_space_before_fetching_weights(hub, user):
    hub.listed_sizes[SHARD] = 2**60
    assert "the download needs 1048576.00 TiB" in user.fails()
    assert hub.offsets(SHARD) == []


@pytest.mark.parametrize(
    ("variables", "folder"),
    [
        (["XDG_CACHE_HOME"], "XDG_CACHE_HOME/huggingface/hub"),
        (["XDG_CACHE_HOME", "HF_HOME"], "HF_HOME/hub"),
        (["HF_HOME", "HF_HUB_CACHE"], "HF_HUB_CACHE"),
    ],
)
def test_variables_choose_the_cache(user, tmp_path, variables, folder):
    user.succeeds(**{name: f"~/{name}" for name in variables})
    assert (tmp_path / folder / user.repository.name / "refs/main").is_file()
    assert not user.cache.exists()


def test_works_without_symbolic_links(user):
    user.succeeds(HF_HUB_DISABLE_SYMLINKS="1")
    assert user.snapshot() == MODEL
    assert not any(path.is_symlink() for path in user.repository.rglob("*"))


@pytest.mark.parametrize("disabled", ["0", "1"])
def test_draws_a_bar_on_a_terminal(user, disabled):
    terminal, program_side = pty.openpty()
    process = user.start(stderr=program_side, HF_HUB_DISABLE_PROGRESS_BARS=disabled)
    os.close(program_side)
    screen = b""
    # Reading fails once the program has closed its side.
    with open(terminal, "rb", buffering=0) as output, contextlib.suppress(OSError):
        while chunk := output.read(4096):
            screen += chunk
    finish(process, expected_success=True)
    assert (b"#] 100%" in screen) == (disabled == "0")
