"""What kernels print: it reaches the log, and takes bounded space however much of it there is."""

import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import relu_trace, write_kernel

import opgauge
from opgauge.workers import output
from opgauge.workers.output import CUT_NOTICE, KEPT_BYTES, MAX_LOG_BYTES, SpoolDrain, last_output, open_spool

# Each prints 16 MiB.
FLOODS = [
    "print('p' * 2**24)",
    "ctypes.CDLL(None).write(2, b'c' * 2**24, 2**24)",
    "subprocess.run([sys.executable, '-c', 'print(\"s\" * 2**24)'])",
]


def test_a_flood_is_cut_down_during_the_call_and_a_crash_is_still_quoted(tmp_path):
    log = tmp_path / "run" / "worker-0.log"
    # The kernel goes on only when the space has come back, so the call would otherwise time out.
    wait = f"while os.fstat(1).st_blocks * 512 > {2 * MAX_LOG_BYTES}: time.sleep(0.01)"
    check = f"assert 0 < os.path.getsize({str(log)!r}) <= {MAX_LOG_BYTES}"
    lines = ["print('first words')", *(line for flood in FLOODS for line in (flood, wait, check))]
    write_kernel(tmp_path / "k", "\n".join([*lines, FLOODS[0], "print('last words')", "os.abort()"]))
    cases = opgauge.load_cases(relu_trace(tmp_path, 1))
    (result,) = opgauge.run(cases, kernels=tmp_path / "k", device="cpu", edge=False, timeout=60, out=log.parent)
    assert result.status == "crashed"
    assert "ppp\nlast words\nFatal Python error: Aborted" in result.message
    start, end = log.read_bytes().split(CUT_NOTICE)
    assert b"first words\nppp" in start and b"ppp\nlast words\nFatal Python error" in end
    assert log.stat().st_size <= MAX_LOG_BYTES


@pytest.mark.parametrize("can_punch_holes", [True, False])
@settings(max_examples=25)
@given(st.lists(st.sampled_from([0, 7, KEPT_BYTES - 1, KEPT_BYTES + 1, MAX_LOG_BYTES, 3 * MAX_LOG_BYTES]), max_size=6))
def test_the_log_holds_everything_or_else_the_start_and_the_end(tmp_path_factory, can_punch_holes, sizes):
    log, printed = tmp_path_factory.getbasetemp() / "drained.log", b"an earlier run\n"
    log.write_bytes(printed)
    with open_spool() as spool, pytest.MonkeyPatch.context() as patch:
        if not can_punch_holes:
            patch.setattr(output, "_punch_hole", lambda *_: False)
        drain = SpoolDrain(spool.fileno(), log)
        for number, size in enumerate(sizes):
            spool.write(text := os.urandom(size) + f"line {number}".encode())
            printed += text
            drain.copy()
            drain.free()
            assert os.fstat(spool.fileno()).st_blocks * 512 < 2 * MAX_LOG_BYTES
            assert last_output(spool.fileno(), 0).endswith(f"line {number}")
    kept = log.read_bytes()
    if len(printed) <= MAX_LOG_BYTES:
        assert kept == printed
    else:
        start, end = kept.split(CUT_NOTICE)
        assert printed.startswith(start) and printed.endswith(end)
        assert min(len(start), len(end)) >= KEPT_BYTES and len(kept) <= MAX_LOG_BYTES


def test_a_child_that_empties_stderr_does_not_empty_the_log(tmp_path):
    with open_spool() as spool:
        drain = SpoolDrain(spool.fileno(), tmp_path / "log")
        spool.write(b"a long line\n")
        drain.copy()
        spool.truncate(0)
        spool.write(b"short\n")
        drain.copy()
        assert last_output(spool.fileno(), since=12) == "short"
    assert (tmp_path / "log").read_text() == "a long line\nshort\n"
