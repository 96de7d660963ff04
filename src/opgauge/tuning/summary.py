"""Writes what `tune` found, for a terminal."""

from collections.abc import Sequence
from pathlib import Path

from opgauge.report.blocks import Block, Sentences, Table, written
from opgauge.report.text import counted, duration, percent, ratio
from opgauge.store.tuning import Trial, Tuning
from opgauge.tuning.candidates import Entrant
from opgauge.tuning.overlaps import Overlaps
from opgauge.tuning.remainder import Share


def summary_text(
    tuning: Tuning,
    overlaps: Overlaps,
    refused: Sequence[tuple[Entrant, str]],
    shares: Sequence[Share],
    total_s: float,
    folder: Path,
) -> str:
    kept = [each for each in tuning.trials if each.choice in tuning.choices]
    dropped = [(each.choice.op, each.choice.kernel, _reason(each)) for each in tuning.trials if each not in kept]
    dropped += [(each.op, each.kernel.name, reason) for each, reason in refused]
    # A saving was measured on top of the earlier choices alone.
    chosen = [_kept_row(each, overlaps.calls_left(each.choice, tuning.choices[:at])) for at, each in enumerate(kept)]
    blocks: list[Block] = [
        Sentences([_headline(tuning)]),
        Table([("chosen for", "kernel", "cases", "calls", "saves"), *chosen], ("chosen for", "kernel")),
        Table([("not chosen for", "kernel", "why"), *dropped], ("not chosen for", "kernel", "why")),
        Table(_remaining_rows(shares, total_s), ("time left in",)),
        Sentences([f"To use the kernels, call opgauge.enable(run={str(folder)!r})."] if kept else []),
    ]
    return written(blocks, "text")


def _headline(tuning: Tuning) -> str:
    if not tuning.choices:
        return f"No kernel makes the step quicker. It takes {duration(tuning.stock_s)} on {tuning.hardware}."
    kernels = counted(len({(each.op, each.kernel) for each in tuning.choices}), "kernel")
    return (
        f"With {kernels}, the step takes {duration(tuning.tuned_s)} instead of {duration(tuning.stock_s)} "
        f"on {tuning.hardware}: {ratio(tuning.speedup)} as fast."
    )


def _kept_row(trial: Trial, calls: int) -> tuple[str, ...]:
    choice, saving_s = trial.choice, (trial.before_s or 0) - (trial.after_s or 0)
    return choice.op, choice.kernel, f"{len(choice.cases):,}", f"{calls:,}", duration(saving_s)


def _reason(trial: Trial) -> str:
    if trial.outcome == "kept":
        return "its gain did not show again beside stock PyTorch"
    if trial.outcome == "no quicker":
        return (
            trial.detail or f"the step took {duration(trial.after_s)} with it, and {duration(trial.before_s)} without"
        )
    return f"{'the step fails' if trial.outcome == 'fails' else 'it changes the results'}: {trial.detail}"


def _remaining_rows(shares: Sequence[Share], total_s: float) -> list[tuple[str, ...]]:
    """The operator with the most time above its floor comes first, since a kernel for it could save the most."""
    rows: list[tuple[str, ...]] = [("time left in", "calls", "time", "share", "floor", "above it")]
    for op, calls, time_s, floor_s in sorted(shares, key=lambda each: (each.floor_s or each.time_s) - each.time_s):
        above_s = None if floor_s is None else max(time_s - floor_s, 0)
        rows.append(
            (op, f"{calls:,}", duration(time_s), percent(time_s / total_s), duration(floor_s), duration(above_s))
        )
    if total_s:
        rest_s = max(total_s - sum(each.time_s for each in shares), 0)
        rows.append(("the rest", "", duration(rest_s), percent(rest_s / total_s), "", ""))
    return rows
