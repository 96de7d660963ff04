"""The language model's client, with the real SDKs and a scripted server."""

import os

import pytest
from scripted_server import KEY, serving

from opgauge.generate.llm import LLMClient
from opgauge.records.errors import OpgaugeError

QUESTION = ("system", [{"role": "user", "content": "task"}], 300)


@pytest.fixture(scope="module")
def server():
    script = []
    with serving(script) as (env, requests):
        yield script, env, requests


@pytest.fixture
def scripted(server, monkeypatch):
    """Gives the script to fill, and the requests."""
    script, env, requests = server
    script.clear()
    requests.clear()
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    return script, requests


def anthropic(reason, *blocks):
    return "anthropic", {"content": list(blocks), "stop_reason": reason}


def openai(reason, **message):
    return "openai", {"choices": [{"message": message, "finish_reason": reason}]}


@pytest.mark.parametrize(
    ("answer", "text", "stop"),
    [
        (anthropic("refusal"), "", "refusal"),
        (anthropic("model_context_window_exceeded", {"type": "text", "text": "a"}), "a", "context"),
        (anthropic("max_tokens", {"type": "thinking", "thinking": "hm"}), "", "thinking"),
        (openai("stop", content=None, refusal="No."), "No.", "refusal"),
        (openai("content_filter"), "", "filter"),
        (openai("length", content="<think>hm"), "<think>hm", "thinking"),
        (openai("length", content="<think>hm</think>a"), "<think>hm</think>a", "length"),
        (openai("stop", content=[{"type": "thinking", "thinking": []}, {"type": "text", "text": "a"}]), "a", None),
    ],
)
def test_a_reply_says_why_it_ended(scripted, answer, text, stop):
    provider, body = answer
    scripted[0].append((200, body))
    reply = LLMClient(provider, "model", None).ask(*QUESTION)
    assert (reply.text, reply.stop) == (text, stop)


@pytest.mark.parametrize("content", [7, {"a": 1}, [{"text": "a"}], [{"type": "text", "text": 1}]])
def test_content_of_another_form_is_a_plain_error(scripted, content):
    scripted[0].append((200, openai("stop", content=content)[1]))
    with pytest.raises(OpgaugeError, match="not in the form of openai's API"):
        LLMClient("openai", "model", None).ask(*QUESTION)


def test_a_server_that_refuses_max_tokens_gets_the_newer_name_from_then_on(scripted):
    script, requests = scripted
    refusal = (400, {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}})
    script += [refusal, "a", "b", refusal]
    client = LLMClient("openai", "model", None)
    assert [client.ask(*QUESTION).text for _ in range(2)] == ["a", "b"]
    with pytest.raises(OpgaugeError, match="did not answer"):
        client.ask(*QUESTION)
    limits = [(each.get("max_tokens"), each.get("max_completion_tokens")) for each in requests]
    assert limits == [(300, None), *[(None, 300)] * 3]


def test_an_auth_token_is_used_and_kept_secret_and_connecting_has_its_own_timeout(scripted, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", KEY)
    scripted[0].append(f"It is {KEY}")
    client = LLMClient("anthropic", "model", None)
    assert (client.ask(*QUESTION).text, KEY in os.environ.values()) == ("It is [key]", False)
    assert (client._client.timeout.connect, client._client.timeout.read) == (10, 1800)
