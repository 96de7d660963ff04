"""This is the loop that writes one operator's kernel.

It asks the language model, judges the reply and feeds the results back, until the budget is spent. It then confirms
the best attempt on cases and values that the model never saw.
"""

import random
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec import structs

from opgauge.generate import prompts
from opgauge.generate.attempts import Attempt, Attempts, Evaluation, open_attempts
from opgauge.generate.llm import Budget, LLMClient, Messages, estimate_tokens
from opgauge.kernels.layout import IMPLEMENTATION, SOURCE_SUFFIXES, folder_names
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.records.files import replacing
from opgauge.scaffold.languages import LANGUAGES
from opgauge.scaffold.signature import signature_of
from opgauge.scaffold.skeleton import entry_name
from opgauge.stats import mean_of_known
from opgauge.warm import Judge

MAX_SHOWN = 8
MAX_HELD_OUT = 32
# No kernel fits in a shorter reply.
SHORTEST_REPLY = 256
# Timing cannot tell a kernel this near the floor from one that is on it.
AT_THE_FLOOR = 1.05


@dataclass(frozen=True)
class OperatorSummary:
    """What the loop for one operator spent, and the kernel that it ended with, if any."""

    op: str
    attempts: int
    tokens: int
    # The number of cases that the language model never saw, on which the winner was confirmed.
    held_out: int
    winner: Attempt | None
    file: Path | None


@dataclass(frozen=True, kw_only=True)
class KernelWriter:
    """A writer has a language model put kernels in the kernel directory `out`. It reports progress to `tell`."""

    llm: LLMClient
    judge: Judge
    language: str
    budget: Budget
    out: Path
    search: int | None = None
    tell: Callable[[str], None]

    def write(self, op: str, cases: list[Case]) -> OperatorSummary:
        with open_attempts(self.out / folder_names(op)[-1] / "attempts") as attempts:
            return _AttemptLoop(self, op, cases, attempts).run()


class _AttemptLoop:
    """The loop for one operator. It starts from the attempts that earlier commands have left."""

    def __init__(self, writer: KernelWriter, op: str, cases: list[Case], attempts: Attempts) -> None:
        self._writer, self._op, self._attempts = writer, op, attempts
        self._suffix = LANGUAGES[writer.language].suffix
        self._shown, self._held_out = _split(cases, attempts)
        if others := {each.language for each in attempts} - {writer.language}:
            raise OpgaugeError(f"{attempts.folder} has attempts in {others.pop()}; choose another --out")
        signature = signature_of(op, self._shown)
        self._function = entry_name(op, signature, writer.language)
        self._task = prompts.task_text(op, signature, self._shown, writer.language, writer.judge.device)
        if writer.judge.own_kernels:
            self._task += f"\n\n{prompts.OWN_KERNELS}"

    def run(self) -> OperatorSummary:
        while True:
            for attempt in self._attempts:
                if attempt.verdict is None or attempt.own_kernels != self._writer.judge.own_kernels:
                    self._judge(attempt)
            if not self._ask():
                break
        winner = next(filter(None, map(self._confirmed, self._ranked())), None)
        file = None if winner is None else self._install(winner)
        return OperatorSummary(self._op, len(self._attempts), self._spent(), len(self._held_out), winner, file)

    def _spent(self) -> int:
        return sum(attempt.tokens for attempt in self._attempts)

    def _ranked(self) -> list[Attempt]:
        """The attempts that passed, the fastest first. One that failed its confirmation is out."""

        def slowness(evaluation: Evaluation) -> float:
            return 1 / evaluation.speedup if evaluation.speedup else evaluation.over_floor or 1

        passed = [
            (slowness(each.verdict), each.number, each)
            for each in self._attempts
            if each.verdict and each.verdict.passed and (each.confirmation is None or each.confirmation.passed)
        ]
        return [each for *_, each in sorted(passed)]

    def _ask(self) -> bool:
        """Gets one more attempt. Returns False instead once the budget is spent, or nothing is left to gain."""
        budget, best = self._writer.budget, self._ranked()[:1]
        if len(self._attempts) >= budget.attempts:
            return False
        if best and best[0].verdict and (best[0].verdict.over_floor or 1) <= AT_THE_FLOOR and self._confirmed(best[0]):
            return False
        messages = self._conversation()
        asking = estimate_tokens(prompts.SYSTEM, *(message["content"] for message in messages))
        if (room := budget.tokens - self._spent() - asking) < SHORTEST_REPLY:
            self._writer.tell(f"{self._op}: its {budget.tokens:,} tokens leave no room for another attempt")
            return False
        reply = self._writer.llm.ask(prompts.SYSTEM, messages, min(room, budget.reply_tokens))
        # It is saved before it is judged, so that an interruption loses nothing that was paid for.
        self._attempts.save(
            Attempt(
                number=max((each.number for each in self._attempts), default=0) + 1,
                model=self._writer.llm.name,
                language=self._writer.language,
                cases=[case.id for case in self._shown],
                messages=messages,
                reply=reply.text,
                is_cut_off=reply.stop in ("length", "thinking", "context"),
                stop=reply.stop,
                tokens=reply.tokens,
            )
        )
        return True

    def _conversation(self) -> Messages:
        """The next request. To stay short, it has only the task, the best attempt, the last with code, and the last."""
        attempts = list(self._attempts)
        with_code = [each for each in attempts if self._code(each)]
        told = {each.number: each for each in (*self._ranked()[:1], *with_code[-1:], *attempts[-1:])}
        messages = [{"role": "user", "content": self._task}]
        for _, attempt in sorted(told.items()):
            assert attempt.verdict is not None
            code, feedback = self._code(attempt), attempt.verdict.feedback
            if code:
                feedback += f"\n\n{prompts.IMPROVE if attempt.verdict.passed else prompts.REPAIR}"
            said = f"````\n{code}````" if code else "(a reply without a whole kernel)"
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": feedback}]
        return messages

    def _code(self, attempt: Attempt) -> str | None:
        return prompts.code_in(attempt.reply, self._function)

    def _judge(self, attempt: Attempt) -> None:
        if code := self._code(attempt):
            self._attempts.save_code(attempt, code, self._suffix)
            evaluation = self._evaluate(code, self._shown, seed=0)
        else:
            stop = attempt.stop or ("length" if attempt.is_cut_off else None)
            feedback = prompts.STOPPED[stop] if stop else prompts.NO_CODE.format(function=self._function)
            evaluation = Evaluation(passed=False, feedback=feedback)
        own_kernels = self._writer.judge.own_kernels
        self._attempts.save(structs.replace(attempt, verdict=evaluation, confirmation=None, own_kernels=own_kernels))
        self._writer.tell(f"{self._op}, attempt {attempt.number}: {_headline(evaluation)}")
        if attempt.stop == "thinking":
            self._writer.tell(
                "thinking counts towards --reply-tokens and --tokens, so this model may need more of them"
            )

    def _confirmed(self, attempt: Attempt) -> Attempt | None:
        if attempt.confirmation is None:
            seed = 1 + secrets.randbelow(2**31)
            evaluation = self._evaluate(self._code(attempt) or "", [*self._held_out, *self._shown], seed)
            attempt = structs.replace(attempt, confirmation=evaluation, confirmation_seed=seed)
            self._attempts.save(attempt)
            self._writer.tell(
                f"{self._op}, attempt {attempt.number} on unseen cases and values: {_headline(evaluation)}"
            )
        return attempt if attempt.confirmation and attempt.confirmation.passed else None

    def _evaluate(self, code: str, cases: list[Case], seed: int) -> Evaluation:
        language = next(name for name, suffix in SOURCE_SUFFIXES.items() if suffix == self._suffix)
        submission = self._writer.judge.submit(
            code, cases, language=language, seed=seed, fail_fast=True, search=self._writer.search
        )
        results = submission.results()
        if all(result.status == "skipped" for result in results):
            raise NoJudgeableCase(f"{self._op} cannot be judged here: {results[0].message}")
        timings = [result.timing for result in results if result.timing]
        return Evaluation(
            passed=submission.passed(),
            feedback=self._writer.llm.redacted(submission.feedback()),
            speedup=mean_of_known(timing.speedup for timing in timings),
            over_floor=mean_of_known(timing.over_floor for timing in timings),
        )

    def _install(self, winner: Attempt) -> Path:
        """Writes the winner as a kernel file. An earlier winner's file is deleted, unless someone has edited it."""
        folder = self._attempts.folder.parent
        files = {
            each.number: folder / f"{folder.name}{IMPLEMENTATION}_a{each.number}{self._suffix}"
            for each in self._attempts
        }
        for attempt in self._attempts:
            file, code = files[attempt.number], (self._code(attempt) or "").encode()
            if attempt.number == winner.number and not file.exists():
                with replacing(file) as draft:
                    draft.write_bytes(code)
            elif attempt.number != winner.number and file.exists() and file.read_bytes() == code:
                file.unlink()
        return files[winner.number]


class NoJudgeableCase(OpgaugeError):
    """This is raised when this device can judge none of an operator's cases, so more attempts would be wasted."""


def _split(cases: list[Case], attempts: Attempts) -> tuple[list[Case], list[Case]]:
    """Splits the cases into those that the language model is shown and those that are held out.

    It is shown those that it saw before, or else at most half: the ones that move the most bytes in all their calls.
    """
    seen = {case_id for attempt in attempts for case_id in attempt.cases}
    weighed = sorted(cases, key=lambda case: (-case.count * case.nbytes, case.id))
    shown = [case for case in weighed if case.id in seen] or weighed[: min(MAX_SHOWN, max(len(cases) // 2, 1))]
    # A definition's backward pass must be learnt from feedback too, so it is shown with its forward pass.
    positions = {case.position for case in shown if case.definition}
    shown += [case for case in weighed if case.definition and case.position in positions and case not in shown]
    rest = [case for case in weighed if case not in shown]
    return shown, random.Random(0).sample(rest, min(len(rest), MAX_HELD_OUT))


def _headline(evaluation: Evaluation) -> str:
    return " ".join(evaluation.feedback.splitlines()[:2])[:300]
