"""Attempts that the release's `generate` stored open whole, and are not paid for again."""

import json
from pathlib import Path

import pytest
from scripted_server import relu_reply

from release.surface import generate, generated_files, recorded

OLD_FILES = recorded("attempts")
WINNER = "generated_kernels/relu/relu_implementation_a4.py"


@pytest.fixture(autouse=True)
def old_attempts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path, text in OLD_FILES.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text, encoding="utf-8")


def attempts_in(files):
    return [json.loads(text) for path, text in files.items() if path.endswith(".json")]


def test_a_search_goes_on_from_them_and_asks_only_for_the_next():
    done, requests = generate(6, [relu_reply("return x * 2")])
    assert (done.exit_code, len(requests)) == (0, 1), done
    conversation = [message["content"] for message in requests[0]["messages"]]
    best, last = "x.clamp_min(0) + 0 + 0", "x.clamp_min(0) - 1"
    assert all(any(code in message for message in conversation) for code in (best, last))

    files = generated_files()
    new = attempts_in(files)
    assert [attempt["verdict"]["passed"] for attempt in new] == [False, False, False, True, False, False]
    for new_attempt, old_attempt in zip(new, attempts_in(OLD_FILES), strict=False):
        # The fifth had no verdict yet, and a migration may raise the format.
        kept = {name: value for name, value in old_attempt.items() if value is not None and name != "format"}
        assert {name: new_attempt[name] for name in kept} == kept
    assert files[WINNER] == OLD_FILES[WINNER] and WINNER in done.stdout


def test_with_the_budget_spent_and_no_winner_it_asks_nothing_and_exits_with_1():
    for path in [Path(WINNER), *Path("generated_kernels/relu/attempts").glob("004.*")]:
        path.unlink()
    done, requests = generate(4, [])
    assert (done.exit_code, requests) == (1, []), done
