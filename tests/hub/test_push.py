"""`push`, through the real huggingface_hub and a mock of the Hub on loopback."""

import logging
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import pytest
import yaml
from huggingface_hub import constants

import mlaquant
from mlaquant.checkpoint.headers import read_header
from mlaquant.hub import contents, failures
from tests.helpers.mock_hub import READ_TOKEN, SIGNATURE, TOKEN, PullRequest, Refusal, mock_hub, require_loopback
from tests.helpers.toys import editing_json, files_of

REPO = "org/toy-nvfp4"
OLD_MODEL = {
    "config.json": b"{}",
    "model-00001-of-00009.safetensors": b"old",
    "old/model.safetensors": b"older",
    "pytorch_model.bin": b"pickle",
    "chat_template.jinja": b"old",
}
LARGE_OLD_MODEL = OLD_MODEL | {f"model-{i:05}-of-00150.safetensors": b"%d" % i for i in range(150)}
OTHERS = {"NOTES.md": b"notes", ".gitignore": b"*.safetensors\n"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with mock_hub(monkeypatch, tmp_path / "home") as hub:
        # Waits are recorded in place of being waited: ours, and those of huggingface_hub's own retries.
        hub.waits = []
        monkeypatch.setattr("mlaquant.utils.retry.time", SimpleNamespace(sleep=hub.waits.append))
        monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(**vars(time) | {"sleep": int}))
        yield hub


@pytest.fixture(scope="module")
def made(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("push") / "nvfp4"
    mlaquant.quantize(toy(), folder, method="rtn")
    return folder


@pytest.fixture
def folder(made, tmp_path):
    return shutil.copytree(made, tmp_path / "checkpoint")


@pytest.fixture
def push(hub, run, folder):
    def call(*flags, repo=REPO, code=0):
        assert hub.endpoint == constants.ENDPOINT
        done = run("push", folder, repo, *flags, code=code)
        assert not any(secret in done.err + str(done.json) for secret in (TOKEN, READ_TOKEN, SIGNATURE))
        return done.json["error"] if code else SimpleNamespace(**done.json, err=done.err)

    return call


@pytest.fixture
def validate(toy, folder, text):
    def call(smoke=False, **gates):
        return mlaquant.validate(folder, toy(), text=None if smoke else text, samples=2, seq_len=96, **gates)

    return call


def published(hub, name=REPO, revision="main"):
    return {path: data for path, data in hub.repos[name].files(revision).items() if path != ".gitattributes"}


def commits(hub, name=REPO):
    return len(hub.repos[name].commits) - 1


def test_no_test_can_reach_another_host(hub):
    for host in ("huggingface.co", "192.0.2.1"):
        with pytest.raises(SystemExit):
            require_loopback(host)


def test_a_clean_a_troubled_and_a_killed_push_end_alike_and_validate_reads_them(
    hub, push, folder, validate, toy, text, tmp_path, caplog, monkeypatch
):
    measured = validate(max_kl=10.0)
    expected, shards = files_of(folder), len(list(folder.glob("*.safetensors")))
    result = push(repo="org/clean")
    assert result.created and result.gates == "passed" and result.uploaded == sorted(expected)
    assert result.commit == hub.repos["org/clean"].refs["main"] and len(hub.stored) == shards > 2

    hub.objects.clear()
    monkeypatch.setattr(logging.getLogger("huggingface_hub"), "propagate", True)
    steps = ["GET /api/models/org/troubled$", "repos/create", "/tree/", "preupload", "batch", "validate-yaml"]
    hub.faults = {step: [429, 500, "cut"][i % 3 :][:2] for i, step in enumerate(steps)}
    hub.faults |= {"PUT": [500, "cut", 429, 403, *[503] * 20], "POST /storage": [500], "/commit/": [429, "cut", 500]}
    push(repo="org/troubled")
    assert not any(hub.faults.values()) and "PUT" in caplog.text and SIGNATURE not in caplog.text

    hub.objects.clear()
    hub.stored.clear()
    halfway, killed = threading.Event(), threading.Event()

    def stall():
        halfway.set()
        killed.wait()
        return "cut"

    hub.faults = {"POST /storage": [None, stall]}
    command = [sys.executable, "-m", "mlaquant", "push", folder, "org/killed"]
    with subprocess.Popen(command, env=hub.environment(tmp_path / "home")) as process:
        while process.poll() is None and not (halfway.wait(0.05) and hub.stored):
            pass
        process.kill()
    killed.set()
    assert process.returncode == -signal.SIGKILL
    assert 0 < len(hub.stored) < shards and published(hub, "org/killed") == {}
    push(repo="org/killed")
    assert len(hub.stored) == shards  # none twice

    for name in ("org/clean", "org/troubled", "org/killed"):
        assert published(hub, name) == expected and commits(hub, name) == 1
        assert mlaquant.validate(name, toy(), text=text, samples=2, seq_len=96).kl == measured.kl
    assert files_of(folder) == expected and not any(bytes(tmp_path.parent) in data for data in expected.values())


@pytest.mark.parametrize("seed", range(4))
def test_whatever_fails_the_repository_holds_the_old_model_or_the_new(hub, folder, seed):
    chance, old = random.Random(seed), hub.add(REPO, OLD_MODEL).files()
    steps = ["GET /api/models", "preupload", "batch", "storage", "validate-yaml", "/commit/"]
    hub.faults = {step: chance.choices([None, 429, 500, 502, "cut", "lost"], k=3) for step in steps}
    for _ in range(20):
        try:
            mlaquant.push(folder, REPO, overwrite=True, retries=seed % 2, endpoint=hub.endpoint)
            break
        except mlaquant.ResourceError:
            assert hub.repos[REPO].files() == old or published(hub) == files_of(folder)
    assert published(hub) == files_of(folder) and commits(hub) == 1


def test_a_second_push_does_nothing_and_a_new_card_needs_no_overwrite(hub, push, validate, folder):
    first = push()
    hub.requests.clear()
    again = push()
    assert again.nothing_to_do and again.commit == first.commit and not hub.writes
    validate()
    assert push().uploaded == ["README.md", "mlaquant.json"] and published(hub) == files_of(folder)


def test_another_model_is_replaced_only_when_asked_and_in_one_commit(hub, push, folder):
    hub.add(REPO, OLD_MODEL | OTHERS)
    assert "--overwrite" in push(code=2) and "--overwrite" in push("--force", code=2)
    planned = push("--overwrite", "--dry-run")
    assert not hub.writes and planned.commit is None and "Delete       pytorch_model.bin" in planned.err
    done = push("--overwrite")
    assert done.deleted == planned.deleted == sorted(OLD_MODEL.keys() - {"config.json"})
    assert done.uploaded == planned.uploaded and done.kept == [".gitattributes", ".gitignore", "NOTES.md"]
    assert published(hub) == files_of(folder) | OTHERS and commits(hub) == 1


def test_a_shard_of_the_same_name_and_size_is_still_another_model(hub, push, folder):
    shard = next(folder.glob("*.safetensors"))
    hub.add(REPO, files_of(folder) | {shard.name: shard.read_bytes()[::-1]})
    assert shard.name in push(code=2)
    assert push("--overwrite").uploaded == [shard.name] and published(hub) == files_of(folder)


def test_a_commit_by_someone_else_meanwhile_is_not_mixed_in(hub, push):
    repo = hub.add(REPO)
    hub.faults = {"batch": [lambda: repo.commit(OLD_MODEL) and None]}
    assert "changed meanwhile" in push(code=3) and published(hub) == OLD_MODEL


def test_a_file_that_changes_during_the_push_stops_it(hub, push, folder):
    hub.faults = {"batch": [lambda: (folder / "config.json").write_text("{}") and None]}
    assert "config.json changed during the push" in push(code=2) and published(hub) == {}


def test_a_pull_request_leaves_the_branch_alone_and_is_opened_once(hub, push, folder):
    repo = hub.add(REPO, OLD_MODEL)
    hub.faults = {"/commit/": ["lost"]}
    opened, again = push("--create-pr"), push("--create-pr")
    assert opened.pull_request == again.pull_request == f"{hub.endpoint}/{REPO}/discussions/1" and again.nothing_to_do
    assert published(hub) == OLD_MODEL and published(hub, revision="refs/pr/1") == files_of(folder)
    (folder / "NOTICE.md").write_text("more")
    assert push("--create-pr").pull_request.endswith("/2") and len(repo.pull_requests) == 2


def test_a_new_branch_holds_only_the_new_model(hub, push, folder):
    hub.add(REPO, OLD_MODEL)
    assert "no branch" in push("--create-pr", repo=f"{REPO}@nightly/1", code=2)
    push(repo=f"{REPO}@nightly/1")
    assert published(hub) == OLD_MODEL and published(hub, revision="nightly/1") == files_of(folder)


@pytest.fixture
def large(folder):
    """With the old model's 150 shards, a push has over 250 additions and deletions."""
    for number in range(100):
        (folder / f"NOTICE-{number}.txt").write_text(str(number))
    return files_of(folder)


def seen_on(repo, branch="main"):
    """All that a reader of the branch could ever have found."""
    return [{x: y for x, y in files.items() if x != ".gitattributes"} for ref, files in repo.history if ref == branch]


@pytest.mark.parametrize("same_config", [False, True])
def test_a_large_model_replaces_another_in_small_commits_and_one_merge(hub, push, large, same_config):
    others = {".gitignore": b"*.safetensors *.json"}
    old = LARGE_OLD_MODEL | others | ({"config.json": large["config.json"]} if same_config else {})
    repo = hub.add(REPO, old)
    done = push("--overwrite", "--message", "v2")
    assert seen_on(repo) == [old, large | others] and done.commit == repo.refs["main"] and not done.pull_request
    assert max(hub.commit_sizes) == 99 and sum(hub.commit_sizes) > 250
    assert ["config.json" in files for files in seen_on(repo, "refs/pr/1")] == [False, False, False, True]
    assert [(x.title, x.status) for x in repo.pull_requests] == [("v2.", "merged")]


def test_a_large_first_push_that_stops_shows_nothing_and_resumes(hub, push, large):
    hub.faults = {"/commit/": [None, 500]}
    push("--retries", "0", code=3)
    repo, stored = hub.repos[REPO], list(hub.stored)
    assert seen_on(repo) == [{}] and repo.pull_requests[0].title.startswith("Do not merge")
    repo.pull_requests.append(PullRequest(repo.pull_requests[0].title, "main", repo.refs["main"], "someone"))
    push()
    assert seen_on(repo) == [{}, large] and hub.stored == stored
    assert [x.status for x in repo.pull_requests] == ["closed", "open", "merged"]


@pytest.mark.parametrize("branch", ["main", "new", "old"])
@pytest.mark.parametrize("create_pr", [False, True])
def test_whatever_fails_no_branch_holds_half_of_a_large_model(hub, folder, branch, create_pr):
    chance, repo = random.Random(f"{branch}{create_pr}"), hub.add(REPO, LARGE_OLD_MODEL)
    if branch == "old" or create_pr:
        repo.refs[branch] = repo.refs["main"]
    steps = ["/commit/", "/tree/refs", "/title", "/merge", "/status", "/branch/"]
    hub.faults = {step: chance.sample([None, 500, "cut", "lost"], 4) for step in steps}
    options = {"overwrite": branch != "new", "create_pr": create_pr, "retries": 2, "endpoint": hub.endpoint}
    for _ in range(20):
        with suppress(mlaquant.ResourceError):
            done = mlaquant.push(folder, f"{REPO}@{branch}", **options)
            break
    moves = [ref for ref, _ in repo.history[1:] if not ref.startswith("refs/pr/")]
    assert moves == [branch] * (not create_pr) and max(hub.commit_sizes) < 100
    assert published(hub, revision=done.commit) == files_of(folder)
    if create_pr:
        finished = [x for x in repo.pull_requests if not x.title.startswith("Do not merge")]
        assert finished == repo.pull_requests[-1:] and (finished[0].branch, finished[0].status) == (branch, "open")
        assert done.pull_request.endswith(f"/{len(repo.pull_requests)}")
    else:
        assert seen_on(repo, branch)[-1] == files_of(folder)


def test_a_large_model_is_not_merged_into_a_branch_that_moved(hub, push):
    repo, theirs = hub.add(REPO, LARGE_OLD_MODEL), LARGE_OLD_MODEL | {"extra.safetensors": b"theirs"}
    hub.faults = {"/commit/": [None, lambda: repo.commit(theirs) and None]}
    assert "changed meanwhile" in push("--overwrite", code=3) and published(hub) == theirs
    hub.faults = {"/merge": [lambda: repo.commit(theirs | {"late.safetensors": b"theirs"}) and None]}
    assert "Push again" in push("--overwrite", code=3)


def test_without_pull_requests_a_large_model_goes_in_one_commit(hub, push, folder):
    repo = hub.add(REPO, LARGE_OLD_MODEL)
    repo.takes_pull_requests = False
    assert "Discussions are disabled" in push("--create-pr", code=2)
    assert "one commit" in push("--overwrite").err and seen_on(repo) == [LARGE_OLD_MODEL, files_of(folder)]
    repo, hub.faults = hub.add(REPO, LARGE_OLD_MODEL), {"/merge": [403]}
    push("--overwrite")
    assert seen_on(repo) == [LARGE_OLD_MODEL, files_of(folder)] and repo.pull_requests[0].status == "closed"


def test_private_is_kept_or_refused(hub, push):
    push("--private")
    assert hub.repos[REPO].private
    hub.add("org/public")
    assert "is public" in push("--private", repo="org/public", code=2) and commits(hub, "org/public") == 0


def test_a_hub_id_can_be_pushed_to_another(hub, folder):
    hub.add("org/first", files_of(folder))
    mlaquant.push("org/first", REPO, endpoint=hub.endpoint)
    assert published(hub) == files_of(folder)


def test_working_and_hidden_files_stay_here(hub, push, folder):
    (folder / "plots").mkdir()
    (folder / "plots/kl.svg").write_text("<svg/>")
    (folder / "README.md").write_text("![KL](plots/kl.svg)")
    expected = files_of(folder)
    names = [".mlaquant.lock", "a.safetensors.mlaquant-partial", ".mlaquant-next/config.json", ".env", ".git/HEAD"]
    for name in [*names, "plots/.cache/x", "optimizer.pt", "x.mlaquant-work/state.json"]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("x")
    (folder / "loop").symlink_to(folder)
    assert len(push().files_left_out) == 9 and published(hub) == expected


def test_a_failed_check_sends_nothing_unless_forced(hub, push, folder):
    name = "model.layers.1.mlp.experts.3.down_proj.weight_scale"
    scale = next(x[name] for x in map(read_header, folder.glob("*.safetensors")) if name in x)
    assert "Nothing was sent" in push("--engine", "transformers", code=1)
    with scale.path.open("r+b") as file:
        file.seek(scale.offset)
        file.write(b"\x7f")
    assert "scale-finite" in push(code=1) and "scale-finite" in push("--dry-run", code=1) and not hub.requests
    assert "scale-finite" in push("--force").forced[0] and published(hub) == files_of(folder)


def test_only_gates_that_passed_on_these_files_and_real_text_let_it_through(hub, push, folder, validate):
    assert push("--dry-run").gates == "none" and "No gates" in push("--require-gates", code=1)
    hub.requests.clear()
    assert validate(smoke=True, max_kl=10.0).passed and "smoke test" in push(code=1)
    assert not validate(max_kl=0.0).passed and "gates failed" in push(code=1)
    assert validate(smoke=True, max_kl=10.0).passed and "gates failed" in push(code=1) and not hub.requests
    kl = f"{validate(max_kl=10.0).kl:.4g}"
    assert push("--require-gates").gates == "passed" and kl in published(hub)["README.md"].decode()

    with editing_json(folder / "config.json") as config:
        config["rms_norm_eps"] = 0.1
    assert "have changed" in push(code=1)
    assert push("--force", "--overwrite").gates == "stale" and kl not in published(hub)["README.md"].decode()


def test_failed_gates_follow_the_weights_through_rename_split_and_merge(hub, run, toy, text, tmp_path):
    source, made, renamed, parts, merged = toy("glm4_moe_lite"), *(tmp_path / name for name in "abcd")
    mlaquant.quantize(source, made, method="rtn")
    assert not mlaquant.validate(made, source, text=text, samples=2, seq_len=96, max_kl=0.0).passed
    assert mlaquant.validate(made, source, samples=1, seq_len=32, max_kl=10.0).passed
    mlaquant.rename(made, renamed, to="deepseek_v3")
    mlaquant.split(renamed, parts, ranks=2)
    mlaquant.merge(parts, merged)
    for derived in (renamed, merged):
        assert "Validate again" in run("push", derived, REPO, code=1).json["error"] and not hub.requests
    assert mlaquant.validate(merged, source, text=text, samples=2, seq_len=96, max_kl=10.0).passed
    assert run("push", merged, REPO, "--dry-run").json["gates"] == "passed"
    mlaquant.split(merged, parts, ranks=2, overwrite=True)
    mlaquant.merge(parts, again := tmp_path / "again")
    assert run("push", again, REPO, "--dry-run").json["gates"] == "none"


def test_the_card_is_completed_on_the_way(hub, push, folder):
    (folder / "README.md").unlink()
    push("--base-model", "org/toy", "--tp", "2", "--ep", "2")
    card = published(hub)["README.md"].decode()
    assert yaml.safe_load(card.split("---\n")[1])["base_model"] == "org/toy" and "--tensor-parallel-size 2" in card
    assert str(folder.parent) not in card and not (folder / "README.md").exists()


def test_no_token_a_refused_token_and_a_rate_limit_have_their_own_messages(hub, push, monkeypatch, tmp_path):
    monkeypatch.delenv("HF_TOKEN")
    assert "No token was found" in push(code=2) and push("--dry-run").uploaded and not hub.requests
    for token, words in (("hf_expired", "HTTP 401, for the token in HF_TOKEN"), (READ_TOKEN, "may only read")):
        monkeypatch.setenv("HF_TOKEN", token)
        assert "refused the token" in (message := push(code=2)) and words in message and not hub.writes
    monkeypatch.setenv("HF_TOKEN", "“hf_pasted”")
    assert "Copy it again" in push(code=2)

    monkeypatch.delenv("HF_TOKEN")
    (tmp_path / "home").mkdir(exist_ok=True)
    (tmp_path / "home/token").write_text(TOKEN + "\r\n")

    def limited(seconds):
        def refuse():
            raise Refusal(429, RateLimit=f'"api";r=0;t={seconds}')

        return refuse

    hub.faults = {"/commit/": [limited(40)] * 3}
    assert "rate limit" in (message := push("--retries", "2", code=3)) and "Wait 40 seconds" in message
    hub.faults = {"/commit/": [limited(3600)]}
    assert "Wait 3600 seconds" in push(code=3) and hub.waits == [40, 40]
    hub.faults = {"/commit/": [500] * 5}
    assert "failed while committing (HTTP 500)" in push(code=3) and hub.waits[2:] == [1, 2, 4, 8]
    assert commits(hub) == 0 and push().commit


def test_the_hubs_other_refusals_are_told_apart(hub, push, folder):
    def full():
        raise Refusal(403, "Private repository storage limit reached\x1b[2J")

    hub.faults = {"batch": [full]}
    assert "no room" in (message := push(code=3)) and "\x1b" not in message
    (folder / "README.md").write_text("---\nlicense: unheard-of\n---\n")
    assert '"license" must be' in (message := push(code=2)) and "README.md" in message
    (folder / "README.md").write_bytes("Modèle".encode("latin-1"))
    assert "not UTF-8" in push(code=2) and commits(hub) == 0 and not hub.waits


def test_a_hub_that_never_answers_is_tried_again(hub, push, monkeypatch):
    monkeypatch.setattr(failures, "LONGEST_WAIT", 1)
    over = threading.Event()
    hub.faults = {"/commit/": [lambda: over.wait() and "cut"]}
    assert "Retry 1 of 4" in push().err and commits(hub) == 1
    over.set()


def test_bad_usage_is_refused_before_any_request(hub, push, folder, run, tmp_path, monkeypatch):
    for repo in ("name", "a/b/c", "org/na me", "org/name@", "https://example.org/org/name", "org/a..b"):
        assert "not a Hub id" in push(repo=repo, code=2)
    assert "--base-model" in push("--base-model", "/data/models/toy", code=2)
    assert "--message" in push("--message", " ", code=2)
    mlaquant.split(folder, tmp_path / "parts", ranks=2)
    for part in ("parts", "parts/rank-00"):
        assert "mlaquant merge" in run("push", tmp_path / part, REPO, code=2).json["error"]
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "HF_HUB_OFFLINE" in push(code=2)
    monkeypatch.setattr(contents, "MAX_FILES", 3)
    assert "more than 3 files" in push(code=2) and not hub.requests


def test_check_push_only_reads(hub):
    mlaquant.check_push(REPO, endpoint=hub.endpoint)
    hub.add(REPO)
    hub.faults = {"auth-check": [403]}
    for wrong in ({}, {"token": READ_TOKEN}, {"private": True}):
        with pytest.raises(mlaquant.InputError, match="is public" if "private" in wrong else "refused the token"):
            mlaquant.check_push(REPO, endpoint=hub.endpoint, **wrong)
    assert hub.requests and not hub.writes


def test_an_address_in_place_of_an_id_is_refused_in_our_words(toy):
    with pytest.raises(mlaquant.InputError, match="not a Hub id") as refusal:
        mlaquant.push(toy(), "https://hub.invalid/org/name")
    assert "repo_type" not in str(refusal.value)
