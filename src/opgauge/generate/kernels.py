"""This module generates a kernel for each operator in turn, with one language model and one warm judge."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from opgauge.generate.llm import Budget, LLMClient
from opgauge.generate.loop import KernelWriter, NoJudgeableCase, OperatorSummary
from opgauge.records.case import Case
from opgauge.records.errors import OpgaugeError
from opgauge.sandbox.support import REFUSAL
from opgauge.scaffold.languages import LANGUAGES
from opgauge.warm import Judge
from opgauge.workers.options import WorkerOptions

WARNING = "WARNING: generated code is NOT confined, and runs with your rights"


def generate_kernels(
    cases: Mapping[str, list[Case]],
    llm: LLMClient,
    *,
    language: str,
    budget: Budget,
    out: Path,
    worker_options: WorkerOptions,
    ray: str | None,
    search: int | None = None,
    own_kernels: bool = False,
    sandbox: bool | None = None,
    tell: Callable[[str], None],
) -> Iterator[OperatorSummary]:
    needed = LANGUAGES[language].device
    if needed and worker_options.device not in (None, needed):
        raise OpgaugeError(f"{language} runs on {needed}, not on {worker_options.device}")
    if own_kernels and language == "pytorch":
        raise OpgaugeError(
            "--own-kernels refuses a kernel that is made of PyTorch's operators; choose another --language"
        )
    device = worker_options.device or needed
    # One candidate is judged at a time.
    open_judge = partial(
        Judge,
        device=device,
        workers=worker_options.workers or 1,
        timeout=worker_options.timeout,
        warm_cache=worker_options.warm_cache,
        ray=ray,
        own_kernels=own_kernels,
    )
    with _safest_judge(open_judge, sandbox, tell) as judge:
        if language == "triton" and judge.device != "cuda" and os.environ.get("TRITON_INTERPRET", "0") == "0":
            raise OpgaugeError("Triton needs a GPU; on a CPU, choose the language pytorch or cpp")
        writer = KernelWriter(llm=llm, judge=judge, language=language, budget=budget, out=out, search=search, tell=tell)
        for op, own in cases.items():
            try:
                yield writer.write(op, own)
            except NoJudgeableCase as error:
                tell(str(error))


def _safest_judge(open_judge: Callable[..., Judge], sandbox: bool | None, tell: Callable[[str], None]) -> Judge:
    """A sandboxed judge, unless the user has chosen otherwise or has left the choice and there can be none."""
    if sandbox is False:
        reason = "--no-sandbox was given"
    else:
        try:
            return open_judge(sandbox=True)
        except OpgaugeError as error:
            if sandbox or REFUSAL not in (reason := str(error)):
                raise
    tell(f"{WARNING}: {reason}")
    return open_judge()
