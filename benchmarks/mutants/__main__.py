"""Judges a seeded sample of mutants, and reports the share that is killed with and without the search.

Run it from the repository's root, as `python -m benchmarks.mutants corpus` or `python -m benchmarks.mutants triton`.
The same command resumes a run that was cut off. Triton's kernels need a GPU, or TRITON_INTERPRET=1.
"""

import os
import threading
import tomllib
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

import click

import opgauge

from .judging import Verdicts, judge_all
from .mutations import KINDS
from .originals import HERE, corpus_originals, triton_originals
from .sampling import Mutant, all_mutants, sample

SETS = {"corpus": (corpus_originals, 450), "triton": (triton_originals, 150)}


@click.command(help=__doc__)
@click.argument("which", type=click.Choice(list(SETS)))
@click.option("--count", type=click.IntRange(1), help="How many mutants. The default is 450 or, for Triton, 150.")
@click.option("--seed", default=0, help="Chooses the sample.")
@click.option("--leave-out", default=0, help="Draw none of the first this many mutants of seed 0.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), help="The file of verdicts.")
@click.option("--workers", default=os.cpu_count(), type=click.IntRange(1), help="The default is one for each core.")
@click.option("--seconds", default=threading.TIMEOUT_MAX, help="Stop after this long. With 0, only report.")
@click.option("--only", multiple=True, help="Keep the mutants whose line in the report has this text, such as an id.")
@click.option("--retry", is_flag=True, help="Search again for the survivors, and for the originals that failed.")
@click.option("--kills", is_flag=True, help="Also list the mutants that only the search killed, with its finding.")
def main(
    which: str, count: int | None, seed: int, leave_out: int, out: Path | None, workers: int, seconds: float,
    only: Sequence[str], retry: bool, kills: bool,
) -> None:  # fmt: skip
    originals, usual_count = SETS[which]
    every = all_mutants(originals())
    seen = {each.id for each in sample(every, leave_out, 0)}
    mutants = sample((each for each in every if each.id not in seen), count or usual_count, seed)
    mutants = [mutant for mutant in mutants if not only or any(text in str(mutant) for text in only)]
    verdicts = Verdicts(out or Path(f"mutants-{which}.jsonl"))
    equivalent = tomllib.loads((HERE / "equivalent.toml").read_text())
    for mutant in mutants if retry else ():
        own, final = verdicts.final(mutant.original.name), verdicts.final(mutant.id)
        if own and own.status:
            verdicts.forget_search(own.name)
        if final and bool(final.status) == (mutant.id in equivalent):
            verdicts.forget_search(mutant.id)
    if seconds > 0:
        device = "cuda" if which == "triton" and os.environ.get("TRITON_INTERPRET", "0") == "0" else "cpu"
        with opgauge.Judge(device=device, workers=workers) as judge:
            # An equivalent mutant costs a whole search, and is judged only to check its mark.
            judge_all(judge, sorted(mutants, key=lambda each: each.id in equivalent), verdicts, workers, seconds)
    report(mutants, verdicts, equivalent, kills=kills)


def report(mutants: Sequence[Mutant], verdicts: Verdicts, equivalent: dict[str, str], *, kills: bool) -> None:
    own = {name: verdicts.final(name) for name in dict.fromkeys(mutant.original.name for mutant in mutants)}
    passing = {name for name, verdict in own.items() if verdict and not verdict.status}
    judged = {
        each.id: found for each in mutants if each.original.name in passing and (found := verdicts.final(each.id))
    }
    failing = {name for name, verdict in own.items() if verdict and verdict.status}
    countable = [each for each in mutants if each.id not in equivalent and each.original.name not in failing]
    # A kill is known sooner than a survival, so in a run that was cut off only an unbroken start is a fair sample.
    counted = list(takewhile(lambda each: each.id in judged, countable))
    killed = [each for each in mutants if each.id in judged and judged[each.id].status]

    def with_finding(mutant: Mutant) -> str:
        return f"{mutant}\n      {judged[mutant.id].status}: {judged[mutant.id].message}"

    sections = {
        "Killed only by the search": [with_finding(each) for each in killed if kills and judged[each.id].with_search],
        "Survivors": [str(each) for each in countable if each.id in judged and not judged[each.id].status],
        "Marked as equivalent, yet killed": [with_finding(each) for each in killed if each.id in equivalent],
        "Originals that fail, whose mutants are not counted": [
            f"{name}: {verdict.status}: {verdict.message}"
            for name, verdict in own.items()
            if verdict and verdict.status
        ],
    }
    for title, lines in sections.items():
        if lines:
            print(f"{title}:", *lines, sep="\n  ", end="\n\n")

    print(f"{len(judged)} of {len(mutants)} mutants are judged, and {len(judged.keys() & equivalent)} are equivalent.")
    if len(counted) < len(countable):
        dead = sum(bool((found := verdicts.final(each.id)) and found.status) for each in countable)
        print(f"So far {dead} of {len(countable)} others are killed. The table has the first {len(counted)}.")
    print(f"{'Kind':<12}{'Mutants':>8}{'Killed without the search':>28}{'With it':>16}")
    for kind in (*KINDS, "all"):
        if found := [judged[each.id] for each in counted if kind in (each.mutation.kind, "all")]:
            failures = [each for each in found if each.status]
            counts = sum(not each.with_search for each in failures), len(failures)
            plain, searched = (f"{count} ({count / len(found):.1%})" for count in counts)
            print(f"{kind:<12}{len(found):>8}{plain:>28}{searched:>16}")
    statuses = Counter(judged[each.id].status for each in counted if judged[each.id].status)
    print("Killed as:", ", ".join(f"{count} {status}" for status, count in statuses.most_common()) or "none")


if __name__ == "__main__":
    main()
