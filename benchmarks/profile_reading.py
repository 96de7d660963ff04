"""CPU time and peak memory of `opgauge cases` on a large profile.

It profiles training steps of a small Llama at 32 lengths, and repeats their events until the file is large enough.

usage: python benchmarks/profile_reading.py chrome|execution [GIGABYTES]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path


def record(folder: Path) -> None:
    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=100, **sizes))
    observer = torch.profiler.ExecutionTraceObserver().register_callback(str(folder / "execution"))
    with torch.profiler.profile(record_shapes=True, execution_trace_observer=observer) as profiler:
        for length in range(8, 40):
            tokens = torch.ones(2, length, dtype=torch.int64)
            model(tokens, labels=tokens).loss.backward()
    profiler.export_chrome_trace(str(folder / "chrome"))


def enlarge(folder: Path, kind: str, size: float) -> None:
    """Each repeat gets later times or ids. The JSON is compact, so it has more events to a byte than PyTorch's."""
    key, moved = ("traceEvents", ("ts",)) if kind == "chrome" else ("nodes", ("id", "ctrl_deps"))
    events = json.loads((folder / kind).read_text())[key]
    templates = [
        (json.dumps({name: each for name, each in event.items() if name not in moved})[1:], event) for event in events
    ]
    with (folder / "large.json").open("w") as file:
        file.write(f'{{"{key}": [{json.dumps(events[0])}')
        shift = 0
        while file.tell() < size:
            shift += 10**9
            for rest, event in templates:
                file.write(",\n{" + "".join(f'"{name}": {event[name] + shift}, ' for name in moved) + rest)
        file.write("]}")
    print(f"{(folder / 'large.json').stat().st_size / 1e9:.2f} GB, {shift // 10**9 * len(events):,} events", flush=True)


def main(kind: str, gigabytes: str = "1") -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # A child's peak memory starts from its parent's, so this process stays small.
        if (maker := os.fork()) == 0:
            record(folder)
            enlarge(folder, kind, float(gigabytes) * 1e9)
            os._exit(0)
        os.waitpid(maker, 0)
        command = [sys.executable, "-m", "opgauge", "cases", folder / "large.json", "--out", folder / "cases.jsonl"]
        _, status, usage = os.wait4(subprocess.Popen(command).pid, 0)
        if status:
            sys.exit("the profile could not be read")
        print(f"{usage.ru_utime + usage.ru_stime:.1f} s of CPU time, {usage.ru_maxrss / 1024:.0f} MiB")


if __name__ == "__main__":
    main(*sys.argv[1:])
