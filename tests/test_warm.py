"""The warm judge, with real workers."""

import threading

import psutil
import pytest
from support import is_gone, kernel_source, make_case, wait_until

import opgauge

CASES = [make_case("aten.relu.default", f"((T([{size}], f32),), {{}})") for size in (1, 2, 30)]
RIGHT = "return x.clamp_min(0)"
QUICK = {"timing": False, "edge": False}


def relu(body, prelude=""):
    return kernel_source("relu_kernel_impl", "x", body, prelude)


def statuses(submission):
    return [result.status for result in submission.results()]


@pytest.fixture(scope="module")
def judge():
    with opgauge.Judge(device="cpu", workers=2, timeout=5) as judge:
        yield judge


def test_a_right_candidate_gets_times_and_edge_cases(judge):
    submission = judge.submit(relu(RIGHT), CASES)
    results = submission.results()
    assert submission.passed()
    assert [result.case_id for result in results[:3]] == [case.id for case in CASES]
    assert all(result.timing.speedup for result in results[:3]) and all(result.edge for result in results[3:])
    assert sorted(map(id, submission)) == sorted(map(id, results))
    assert "Speedup over the baseline" in submission.feedback() and "the floor" in submission.feedback()


def test_results_arrive_while_it_is_still_being_judged(judge, tmp_path):
    body = f"while len(x) == 30 and not os.path.exists({str(tmp_path / 'go')!r}): time.sleep(0.01)\n{RIGHT}"
    arriving = iter(judge.submit(relu(body), CASES, **QUICK))
    assert next(arriving).case_id == CASES[0].id
    assert judge.submit(relu(RIGHT), CASES, **QUICK).passed()
    (tmp_path / "go").touch()
    assert [result.status for result in arriving] == ["passed"] * 2


def test_one_candidate_cannot_affect_the_next(judge, tmp_path):
    prelude = f"""
        assert not hasattr(torch, "seen") and "SEEN" not in os.environ
        assert os.listdir(os.path.dirname(__file__)) == ["candidate.py"]
        torch.seen, os.environ["SEEN"] = True, "1"
        open(__file__ + ".left", "w").close()
        with open({str(tmp_path / "pids")!r}, "a") as pids:
            print(subprocess.Popen(["sleep", "999"], start_new_session=True).pid, file=pids)
    """
    submissions = [judge.submit(relu(RIGHT, prelude), CASES, **QUICK) for _ in range(6)]
    assert [statuses(each) for each in submissions] == [["passed"] * 3] * 6
    pids = list(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 6
    wait_until(lambda: not any(map(psutil.pid_exists, pids)), 10)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (relu("return x.abs()"), "wrong (values) on aten.relu.default((T(["),
        (relu("ctypes.string_at(0)"), "SIGSEGV"),
        (relu("raise ValueError('start' + 'x' * 99999 + 'end')"), "xxend (line 5"),
        (relu("return x.relu()"), "the operator that it replaces"),
        (relu("raise NotImplementedError('no')"), "declined"),
        ("def (", 'File "relu/candidate.py", line 1'),
        ("", "no function named relu_kernel_impl"),
    ],
)
def test_feedback_names_the_cause_and_stays_short(judge, source, words):
    submission = judge.submit(source, CASES, **QUICK)
    assert not submission.passed()
    assert words in submission.feedback()
    assert len(submission.feedback()) <= 2000 and len(submission.feedback(200)) <= 200


def test_fail_fast_spares_the_other_cases(judge):
    assert statuses(judge.submit(relu("os.abort()"), CASES, fail_fast=True, **QUICK)) == ["crashed", *["skipped"] * 2]


def test_cancelling_ends_running_and_queued_candidates_and_no_other(judge, tmp_path):
    hang = "if len(x) == 30: open(f'{}/{{os.getpid()}}', 'w'); time.sleep(999)\n" + RIGHT
    running = [judge.submit(relu(hang.format(tmp_path)), CASES, timing=timing, edge=False) for timing in (False, True)]
    wait_until(lambda: len(list(tmp_path.iterdir())) == 2)
    queued, spared = (judge.submit(relu(RIGHT), CASES, **QUICK) for _ in range(2))
    for each in (queued, *running):
        each.cancel()
    assert [result.message for result in queued.results()] == ["cancelled"] * 3
    assert statuses(running[0]) == ["passed", "passed", "skipped"] and not running[0].passed()
    assert running[1].results()[-1].message == "cancelled"
    assert not any(psutil.pid_exists(int(file.name)) for file in tmp_path.iterdir())
    assert spared.passed()
    spared.cancel()
    assert spared.passed()


def test_threads_get_their_own_results(judge):
    found = {}

    def submit(number):
        found[number] = judge.submit(relu(f"raise KeyError({number})"), CASES, **QUICK).feedback()

    threads = [threading.Thread(target=submit, args=(number,)) for number in range(6)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert [f"KeyError: {number} " in found[number] for number in range(6)] == [True] * 6


def test_closing_ends_a_hung_candidate_and_every_process(tmp_path):
    before = psutil.Process().children()
    with opgauge.Judge(device="cpu") as judge:
        with pytest.raises(opgauge.OpgaugeError, match="nothing to judge"):
            judge.submit(relu(RIGHT), [])
        hung = judge.submit(relu(f"open({str(tmp_path / 'in')!r}, 'w'); time.sleep(999)"), CASES)
        wait_until((tmp_path / "in").exists)
        (launcher,) = set(psutil.Process().children()) - set(before)
        started = [launcher, *launcher.children()]
    assert len(started) == 2 and all(map(is_gone, started))
    for late in (hung.results, lambda: judge.submit(relu(RIGHT), CASES)):
        with pytest.raises(opgauge.OpgaugeError, match="closed"):
            late()


@pytest.mark.gpu
def test_a_triton_candidate_follows_one_that_broke_its_context():
    prelude = """
        import triton, triton.language as tl
        @triton.jit
        def relu(source, target, count, offset):
            at = tl.arange(0, 32)
            tl.store(target + offset + at, tl.maximum(tl.load(source + at, at < count), 0), at < count)
    """
    body = "out = torch.empty_like(x)\nrelu[(1,)](x, out, len(x), {})\nreturn out"
    with opgauge.Judge(device="cuda", workers=1) as judge:
        broken = judge.submit(relu(body.format(2**44), prelude), CASES[:1], edge=False)
        right = judge.submit(relu(body.format(0), prelude), CASES, edge=False)
        assert (statuses(broken), statuses(right)) == (["crashed"], ["passed"] * 3)
