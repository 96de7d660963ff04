"""This module holds the prompts for the language model, and finds the code in its replies."""

import re

from opgauge.generate.llm import Stop
from opgauge.records.case import Case
from opgauge.scaffold.languages import LANGUAGES
from opgauge.scaffold.signature import KernelSignature
from opgauge.scaffold.skeleton import case_lines, skeleton

SYSTEM = """\
You write fast, correct operator kernels. A judge compares each with a float64 oracle, then times it.
- Handle any shape, strides (sliced, transposed, broadcast), empty tensors, NaN and infinity. Accumulate in float32.
- Return the stock operator's shapes and dtypes. Change no input unless the operator does.
- Do not call the operator itself, keep results between calls, or leave work on another stream or thread.
- The kernel you give last is also judged on cases that you have not seen, so do not specialise to those shown.
Answer with one whole file in one fenced code block."""

OWN_KERNELS = (
    "Do the work in your own kernel. PyTorch may allocate, view, fill with zeros, cast or make an input contiguous, "
    "but a kernel whose arithmetic or data movement runs in PyTorch's operators is refused."
)
NO_CODE = "Your reply had no fenced code block that defines `{function}`. Give the whole file in one."
STOPPED: dict[Stop, str] = {
    "length": "Your reply ran out of tokens before its code ended. Explain less, and give the whole file.",
    "thinking": "Your thinking used all of the reply's tokens. Think more briefly, and give the whole file.",
    "context": "Your reply overflowed the context window. Give the whole file, and keep it short.",
    "refusal": "Your reply was a refusal. The task is only to write a numerical kernel.",
    "filter": "The provider's content filter stopped your reply. Give only the file.",
}
IMPROVE = "It is right. Now make it faster, and give the whole file."
REPAIR = "Correct it, and give the whole file."

_BLOCK = re.compile(r"^(?P<indent> *)(?P<fence>`{3,}|~{3,})[^\n`]*\n(?P<code>.*?)^ *(?P=fence)[ \t]*$", re.M | re.S)


def task_text(op: str, signature: KernelSignature, shown: list[Case], language: str, device: str) -> str:
    lines, entry = "\n".join(case_lines(shown)), "function" if signature.constructor is None else "class"
    return (
        f"Write {op} in {LANGUAGES[language].title}, for the device `{device}`.\n\n{signature.schema}\n\n"
        f"These calls matter most. Each is (positional, keyword), and T(shape, dtype) is a tensor:\n{lines}\n\n"
        f"Keep this skeleton's last {entry}, with its name:\n```\n{skeleton(op, signature, language)}```"
    )


def code_in(reply: str, function: str) -> str | None:
    """The last whole block that defines the function. One that only calls it, as an example does, will not do."""
    defines = re.compile(
        rf"(^ *def |^class |^(?=\w)[^\n=(#]*[ &*>]){re.escape(function)} *\(|^{re.escape(function)} *=", re.M
    )
    blocks = [
        re.sub(f"(?m)^{match['indent']}", "", match["code"]) for match in _BLOCK.finditer(reply.replace("\r\n", "\n"))
    ]
    return next((block for block in reversed(blocks) if defines.search(block)), None)
