"""Compares the oracle with ONNX Runtime on generated calls, across operators, attributes, dtypes and opsets.

usage: python benchmarks/onnx_agreement.py [CALLS_FOR_EACH_OPERATOR [SEED [OPERATOR...]]]

It prints the shortest calls whose disagreement `tests/onnx_calls/settled.py` does not explain, and exits with 1 if
there are any. `tests/onnx_calls` explains the verdicts.
"""

import sys
from collections import Counter
from pathlib import Path

import onnxruntime

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from onnx_calls import OPERATORS, compare, generated_calls
from onnx_calls.settled import settlement

EXAMPLES = 3
UNEXPLAINED = "NOT EXPLAINED"


def main(count: str = "100", seed: str = "0", *names: str) -> bool:
    onnxruntime.set_default_logger_severity(4)
    operators = [op for op in OPERATORS if not names or op.rpartition(".")[2] in names]
    verdicts, causes = Counter(), Counter()
    for op in operators:
        unexplained = []
        for arguments in generated_calls(op, int(count), seed):
            verdict, details = compare(op, arguments)
            verdicts[verdict] += 1
            if verdict in ("agrees", "refused"):
                continue
            cause = settlement(op, arguments, verdict)
            causes[verdict, cause or UNEXPLAINED] += 1
            unexplained += [] if cause else [f"{op} {verdict}: {arguments}\n    {' '.join(details.split())[:200]}"]
        for text in sorted(unexplained, key=len)[:EXAMPLES]:
            print(text, flush=True)
    for (verdict, cause), calls in sorted(causes.items()):
        print(f"{calls:5} {verdict}: {cause}")
    print(f"{verdicts.total():,} calls of {len(operators)} operators:", dict(verdicts.most_common()))
    return any(cause == UNEXPLAINED for _, cause in causes)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
