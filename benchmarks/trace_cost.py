"""The CPU time that `opgauge.trace` adds to each call that it records, in a Llama so small that the host is the cost.

usage: python benchmarks/tracing.py
"""

import statistics
import time
from collections.abc import Callable

import torch
import transformers

import opgauge


def seconds(step: Callable[[], object]) -> float:
    start = time.process_time()
    for _ in range(3):
        step()
    return time.process_time() - start


def main() -> None:
    torch.set_num_threads(1)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    tokens = torch.ones(2, 16, dtype=torch.int64)

    def generate() -> object:
        return model.generate(tokens, attention_mask=tokens, min_new_tokens=3, max_new_tokens=3, pad_token_id=0)

    steps = {
        "training": lambda: model(tokens, labels=tokens).loss.backward(),
        "generate": generate,
        "generate in inference mode": torch.inference_mode()(generate),
    }
    for name, step in steps.items():
        added = []
        for _ in range(7):
            plain = seconds(step)
            with opgauge.trace() as recording:
                traced = seconds(step)
            added.append((traced - plain) / sum(case.count for case in recording.cases))
        print(f"{name}: median {statistics.median(added) * 1e6:.0f} us a call")


if __name__ == "__main__":
    main()
