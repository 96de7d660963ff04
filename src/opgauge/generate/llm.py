"""This module asks a large language model (LLM) for a reply, through its provider's own SDK."""

import importlib
import os
from dataclasses import dataclass
from typing import Any

from opgauge.records.errors import OpgaugeError, missing_extra

PROVIDERS = ("anthropic", "openai")
# The SDKs wait longer each time, or as long as the server's Retry-After says.
RETRIES = 8
REPLY_WAIT_S = 1800
# This overestimates the tokens in code, so that a budget is not overrun.
CHARACTERS_PER_TOKEN = 3
# A shorter key is not redacted, since a local server's placeholder may be a common word.
SHORTEST_KEY = 8

Messages = list[dict[str, str]]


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
    is_cut_off: bool
    tokens: int


def estimate_tokens(*texts: str) -> int:
    return sum(map(len, texts)) // CHARACTERS_PER_TOKEN + 1


class LLMClient:
    """A client for one language model. It removes its key from the environment, so that no worker inherits it."""

    def __init__(self, provider: str, name: str, base_url: str | None) -> None:
        self.name, self._provider = name, provider
        try:
            self._sdk = importlib.import_module(provider)
        except ImportError:
            raise OpgaugeError(missing_extra(f"--provider {provider}", provider)) from None
        variable = f"{provider.upper()}_API_KEY"
        base_url = base_url or os.environ.get(f"{provider.upper()}_BASE_URL")
        self._key, self._is_own_service = os.environ.get(variable, "").strip(), not base_url
        if not self._key and self._is_own_service:
            raise OpgaugeError(f"set {variable}, or give the --base-url of a server that needs no key")
        client = self._sdk.Anthropic if provider == "anthropic" else self._sdk.OpenAI
        self._client = client(api_key=self._key or "none", base_url=base_url, max_retries=RETRIES, timeout=REPLY_WAIT_S)
        for other, value in list(os.environ.items()):
            if other == variable or self.redacted(value) != value:
                del os.environ[other]

    def redacted(self, text: str) -> str:
        """The text without the key. A server may echo it, and a kernel with the user's rights may find it."""
        return text.replace(self._key, "[key]") if len(self._key) >= SHORTEST_KEY else text

    def ask(self, system: str, messages: Messages, max_tokens: int) -> Reply:
        try:
            ask = self._ask_anthropic if self._provider == "anthropic" else self._ask_openai
            text, is_cut_off, tokens = ask(system, messages, max_tokens)
        except self._sdk.APIError as error:
            cause = f"{type(error).__name__}: {self.redacted(str(error))[:600]}"
            raise OpgaugeError(f"{self.name} did not answer ({cause}). The same command resumes") from None
        except (AttributeError, IndexError, TypeError, ValueError):
            raise OpgaugeError(f"the server's answer is not in the form of {self._provider}'s API") from None
        tokens = tokens or estimate_tokens(system, text, *(message["content"] for message in messages))
        return Reply(self.redacted(text).encode(errors="replace").decode(), is_cut_off, tokens)

    def _ask_anthropic(self, system: str, messages: Messages, max_tokens: int) -> tuple[str, bool, int]:
        answer = self._client.messages.create(model=self.name, system=system, messages=messages, max_tokens=max_tokens)
        text = "".join(block.text for block in answer.content if block.type == "text")
        return text, answer.stop_reason == "max_tokens", _total(answer.usage, "input_tokens", "output_tokens")

    def _ask_openai(self, system: str, messages: Messages, max_tokens: int) -> tuple[str, bool, int]:
        # OpenAI's reasoning models refuse the older name, and many other servers ignore the newer.
        limit = {"max_completion_tokens" if self._is_own_service else "max_tokens": max_tokens}
        answer = self._client.chat.completions.create(
            model=self.name, messages=[{"role": "system", "content": system}, *messages], **limit
        )
        choice, tokens = answer.choices[0], _total(answer.usage, "prompt_tokens", "completion_tokens")
        return choice.message.content or "", choice.finish_reason == "length", tokens


def _total(usage: Any, *fields: str) -> int:
    return sum(getattr(usage, field, 0) or 0 for field in fields)
