"""This module asks a large language model (LLM) for a reply, through its provider's own SDK."""

import importlib
import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from opgauge.records.errors import OpgaugeError, missing_extra

PROVIDERS = ("anthropic", "openai")
# The SDKs wait longer each time, or as long as the server's Retry-After says.
RETRIES = 8
REPLY_WAIT_S = 1800
CONNECTION_WAIT_S = 10
# This overestimates the tokens in code, so that a budget is not overrun.
CHARACTERS_PER_TOKEN = 3
# A shorter key is not redacted, since a local server's placeholder may be a common word.
SHORTEST_KEY = 8

Messages = list[dict[str, str]]
# Why a reply ended early. "thinking" means that it reached its limit before it had any answer.
Stop = Literal["length", "thinking", "context", "refusal", "filter"]

_STOPS: dict[str, Stop] = {
    "max_tokens": "length",
    "length": "length",
    "model_context_window_exceeded": "context",
    "model_length": "context",
    "refusal": "refusal",
    "content_filter": "filter",
}
# Each variable with the SDK's argument for it. The first that is set is used.
_CREDENTIALS = {
    "anthropic": {"ANTHROPIC_API_KEY": "api_key", "ANTHROPIC_AUTH_TOKEN": "auth_token"},
    "openai": {"OPENAI_API_KEY": "api_key"},
}
_NEWER_LIMIT_NAME = "max_completion_tokens"
# A local server may leave the model's thoughts in the text.
_THOUGHTS = re.compile(r"<think>.*?(</think>|\Z)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class Budget:
    """The most that may be spent on each operator. What earlier commands spent on it counts too."""

    attempts: int = 5
    tokens: int = 200_000
    reply_tokens: int = 16_000


@dataclass(frozen=True)
class Reply:
    """A language model's answer. `tokens` counts those of the request as well."""

    text: str
    stop: Stop | None
    tokens: int


def estimate_tokens(*texts: str) -> int:
    return sum(map(len, texts)) // CHARACTERS_PER_TOKEN + 1


class LLMClient:
    """A client for one language model. It removes its keys from the environment, so that no worker inherits them."""

    def __init__(self, provider: str, name: str, base_url: str | None) -> None:
        self.name, self._provider = name, provider
        try:
            self._sdk = importlib.import_module(provider)
        except ImportError:
            raise OpgaugeError(missing_extra(f"--provider {provider}", provider)) from None
        variables = _CREDENTIALS[provider]
        base_url = base_url or os.environ.get(f"{provider.upper()}_BASE_URL")
        given = [(argument, key) for each, argument in variables.items() if (key := os.environ.get(each, "").strip())]
        if not given and not base_url:
            raise OpgaugeError(f"set {' or '.join(variables)}, or give the --base-url of a server that needs no key")
        self._keys = sorted((key for _, key in given if len(key) >= SHORTEST_KEY), key=len, reverse=True)
        # OpenAI's reasoning models refuse the older name, and many other servers ignore the newer.
        self._limit_name = "max_tokens" if base_url else _NEWER_LIMIT_NAME
        client = self._sdk.Anthropic if provider == "anthropic" else self._sdk.OpenAI
        timeout = self._sdk.Timeout(REPLY_WAIT_S, connect=CONNECTION_WAIT_S)
        credential = dict(given[:1]) or {"api_key": "none"}
        self._client = client(**credential, base_url=base_url, max_retries=RETRIES, timeout=timeout)
        for other, value in list(os.environ.items()):
            if other in variables or self.redacted(value) != value:
                del os.environ[other]

    def redacted(self, text: str) -> str:
        """The text without the keys. A server may echo one, and a kernel with the user's rights may find it."""
        for key in self._keys:
            text = text.replace(key, "[key]")
        return text

    def ask(self, system: str, messages: Messages, max_tokens: int) -> Reply:
        try:
            ask = self._ask_anthropic if self._provider == "anthropic" else self._ask_openai
            text, reason, tokens = ask(system, messages, max_tokens)
            stop = _STOPS.get(reason)
        except self._sdk.APIError as error:
            cause = f"{type(error).__name__}: {self.redacted(str(error))[:600]}"
            raise OpgaugeError(f"{self.name} did not answer ({cause}). The same command resumes") from None
        except (AttributeError, LookupError, TypeError, ValueError):
            raise OpgaugeError(f"the server's answer is not in the form of {self._provider}'s API") from None
        tokens = tokens or estimate_tokens(system, text, *(message["content"] for message in messages))
        if stop == "length" and not _THOUGHTS.sub("", text).strip():
            stop = "thinking"
        return Reply(self.redacted(text).encode(errors="replace").decode(), stop, tokens)

    def _ask_anthropic(self, system: str, messages: Messages, max_tokens: int) -> tuple[str, str, int]:
        answer = self._client.messages.create(model=self.name, system=system, messages=messages, max_tokens=max_tokens)
        text = "".join(block.text for block in answer.content if block.type == "text")
        return text, answer.stop_reason, _total(answer.usage, "input_tokens", "output_tokens")

    def _ask_openai(self, system: str, messages: Messages, max_tokens: int) -> tuple[str, str, int]:
        conversation = [{"role": "system", "content": system}, *messages]
        try:
            answer = self._client.chat.completions.create(
                model=self.name, messages=conversation, **{self._limit_name: max_tokens}
            )
        except self._sdk.BadRequestError as error:
            if self._limit_name == _NEWER_LIMIT_NAME or not _names_both_limits(str(error)):
                raise
            self._limit_name = _NEWER_LIMIT_NAME
            return self._ask_openai(system, messages, max_tokens)
        choice, tokens = answer.choices[0], _total(answer.usage, "prompt_tokens", "completion_tokens")
        if refusal := getattr(choice.message, "refusal", None):
            return str(refusal), "refusal", tokens
        return _text_of(getattr(choice.message, "content", None) or ""), choice.finish_reason, tokens


def _names_both_limits(error: str) -> bool:
    return "max_tokens" in error and _NEWER_LIMIT_NAME in error


def _text_of(content: str | list[dict[str, Any]]) -> str:
    """Some servers give a list of parts, among which are the model's thoughts."""
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


def _total(usage: Any, *fields: str) -> int:
    return sum(getattr(usage, field, 0) or 0 for field in fields)
