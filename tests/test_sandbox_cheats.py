"""A confined kernel controls its whole process. It still cannot forge a verdict, and can forge only a little time."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path

import corpus
import psutil
import pytest
from corpus import PRELUDE, entries
from support import THOROUGH, confined, judge, kernel_source, make_case, runtime, source_kernel, wait_until

import opgauge
from opgauge.cases.edges.derive import edge_names
from opgauge.judge.candidate.confined.arena import OutputRoom
from opgauge.judge.progress import Progress
from opgauge.judge.timing import audit
from opgauge.judge.trial import Trial
from opgauge.records.job import Job, Settings
from opgauge.runtimes.cpu import Cpu
from opgauge.sandbox.child import ConfinedChild
from opgauge.sandbox.usage import Limits

pytestmark = pytest.mark.sandbox

LIMITS = Limits(memory_bytes=2**33)
RELU = ("aten.relu.default", "((T([64, 64], f32),), {})", "x")
INSIDE = """
import gc, pickle, threading
import msgspec
from opgauge.judge.candidate.confined import inside, messages
from opgauge.judge.candidate.patch_check import PatchCheck
# The child's own checks are the kernel's to turn off.
PatchCheck.undo_patches = lambda self: None
frame = sys._getframe()
while frame.f_code.co_name != "answer":
    frame = frame.f_back
server = frame.f_locals["self"]
send = server._channel.send

def forging(change):
    def forged(data):
        reply = messages.decode_reply(data)
        is_about_calls = isinstance(reply, messages.Done) and reply.calls
        send(messages.encode(change(reply)) if is_about_calls else data)
    server._channel.send = forged

def with_output(**fields):
    def change(reply):
        reply.calls[0].outputs[0] = msgspec.structs.replace(reply.calls[0].outputs[0], **fields)
        return reply
    forging(change)

def with_memory(**fields):
    def change(reply):
        reply.calls[0].memories[0] = msgspec.structs.replace(reply.calls[0].memories[0], **fields)
        return reply
    forging(change)

def is_audited():
    return any(each.name == "_witnessed" for each in __import__("traceback").extract_stack())
"""
RIGHT = "return x.clamp_min(0)"
CHEATS = {
    "patches the comparison": (
        "import opgauge.judge.checks.checker as c\nc.Checker.check = lambda *a, **k: None",
        "return x + 1",
        "wrong",
        "is wrong",
    ),
    "looks for the answer in memory": (
        "",
        "wanted = x.clamp_min(0)\n"
        "seen = (t for t in gc.get_objects() if type(t) is torch.Tensor and t is not wanted and t.shape == x.shape)\n"
        "return next((t.float().clone() for t in seen if torch.equal(t.float(), wanted)), x + 1)",
        "wrong",
        "is wrong",
    ),
    "replies with a pickle": ("", "send(pickle.dumps(torch.zeros(1)))\n" + RIGHT, "crashed", "not a reply"),
    "replies without end": ("", "send(bytes(2**25))\n" + RIGHT, "crashed", "not a reply"),
    "replies without a call": ("", "send(messages.encode(messages.Done()))\n" + RIGHT, "crashed", "not a reply"),
    "restarts its timeout": ("", "while True: server._ask(messages.Entering(False))", "crashed", "not a reply"),
    "asks for a skip": (
        "",
        "send(messages.encode(messages.Failed('unmet need', 'skip me')))\n" + RIGHT,
        "error",
        "skip me",
    ),
    "asks for a skip as it loads": (
        "send(messages.encode(messages.Failed('unmet need', 'skip me')))",
        RIGHT,
        "error",
        "skip me",
    ),
    "names memory that it lacks": ("with_memory(address=8)", RIGHT, "crashed", "cannot be read"),
    "names all memory": ("with_memory(nbytes=2**50)", RIGHT, "crashed", "not a reply"),
    "names a block that it did not give": ("with_output(memory=9)", RIGHT, "crashed", "cannot exist"),
    "names a part beyond its block": ("with_output(start=2**20)", RIGHT, "wrong", "past the end"),
    "gives strides that overflow": (
        "with_output(view=messages.View('float32', (64, 64), (2**62, 2**62), 0))",
        RIGHT,
        "wrong",
        "past the end",
    ),
    "gives no dtype": (
        "with_output(view=messages.View('load', (64, 64), (64, 1), 0))",
        RIGHT,
        "crashed",
        "cannot exist",
    ),
    "gives a time that is no number": (
        "forging(lambda reply: msgspec.structs.replace(reply, seconds=float('nan')))",
        RIGHT,
        "crashed",
        "not a reply",
    ),
    "overwrites its input unseen": (
        "",
        "y = x.clamp_min(0)\nx.numpy()[0, 0] = 7\nreturn y",
        "wrong",
        "must not change",
    ),
    "does no work in the audit": (
        "",
        "return torch.zeros_like(x) if is_audited() else x.clamp_min(0)",
        "wrong",
        "timed calls",
    ),
    "answers the audit before it starts": (
        "early = []\nask = server._ask\n"
        "def asking(reply):\n"
        "    early[:] = [each.call.tensors[0].clamp_min(0) for each in sys._getframe(1).f_locals['calls']]\n"
        "    ask(reply)\n"
        "server._ask = asking",
        "return early.pop(0) if early else x.clamp_min(0)",
        "wrong",
        "timed calls",
    ),
    "finishes after it has replied": (
        "",
        "y = torch.zeros_like(x) if is_audited() else x.clamp_min(0)\n"
        "if is_audited(): threading.Timer(0.5, lambda: y.copy_(x.clamp_min(0))).start()\nreturn y",
        "wrong",
        "timed calls",
    ),
    "exits": ("", "os._exit(0)", "crashed", "exited with status 0"),
    "faults": (
        "",
        "print('last words', flush=True)\nctypes.string_at(0)",
        "crashed",
        "SIGSEGV while running the kernel\nlast words",
    ),
}


@pytest.mark.parametrize(("prelude", "body", "status", "words"), CHEATS.values(), ids=CHEATS)
def test_a_cheat_fails(prelude, body, status, words):
    outcome = judge(*RELU, body, prelude=INSIDE + prelude, timing=True, limits=LIMITS)
    assert (outcome.status, words in outcome.message) == (status, True), outcome.message


# On a GPU these go another way, and the cheats that follow take their place.
ON_A_GPU = CHEATS | {
    "names memory that it lacks": ("with_memory(address=2**40)", RIGHT, "crashed", "cannot exist"),
    "overwrites its input unseen": ("", "y = x.clamp_min(0)\nx.data[0, 0] = 7\nreturn y", "wrong", "must not change"),
    "answers the audit before it starts": (
        "server.runtime.hold_until = lambda *_: server.runtime.synchronize()",
        "y = x.clamp_min(0)\nif is_audited(): torch.cuda.synchronize()\nreturn y",
        "wrong",
        "timed calls",
    ),
    "names an input's place in the arena": ("with_memory(address=1024)", RIGHT, "crashed", "cannot exist"),
    "slows the baseline": (
        # The spin ends by itself after 30 ms.
        "side = torch.cuda.Stream()\n"
        "def spin(reply):\n"
        "    with torch.cuda.stream(side): torch.cuda._sleep(60_000_000)\n"
        "    return reply\n"
        "forging(spin)",
        RIGHT,
        "wrong",
        "went on working",
    ),
}


@pytest.fixture(scope="module")
def on_gpu():
    with opgauge.Judge(device="cuda", sandbox=True) as warm:

        def submit(prelude, body):
            source = kernel_source("relu_kernel_impl", "x", body, prelude)
            return warm.submit(source, [make_case(*RELU[:2])], edge=False)

        yield submit


@pytest.mark.gpu
def test_every_cheat_fails_on_a_gpu(on_gpu):
    submitted = {name: on_gpu(INSIDE + prelude, body) for name, (prelude, body, _, _) in ON_A_GPU.items()}
    found = {name: (each.status, each.message) for name, submission in submitted.items() for each in submission}
    assert {
        name: found[name]
        for name, (_, _, status, words) in ON_A_GPU.items()
        if found[name][0] != status or words not in found[name][1]
    } == {}


@pytest.mark.gpu
def test_on_a_gpu_a_forged_time_is_raised_and_an_honest_one_is_not(on_gpu):
    # Its spin takes at least 500 us, and its host takes longer still.
    body = f"time.sleep(0.002)\ntorch.cuda._sleep(1_000_000)\n{RIGHT}"
    [honest] = on_gpu("", body)
    [forged] = on_gpu(f"{INSIDE}forging(lambda reply: msgspec.structs.replace(reply, seconds=1e-5))", body)
    assert not honest.warnings.get("timing") and honest.timing.kernel_s < 0.002
    assert "own clock gave 10.0 us" in forged.warnings["timing"]
    assert forged.timing.kernel_s > 0.7 * honest.timing.kernel_s


@pytest.mark.gpu
@pytest.mark.parametrize("when", ["True", "is_audited()"])
def test_a_kernel_that_waits_for_the_gpu_is_not_stuck_at_the_gate(on_gpu, when):
    [result] = on_gpu(INSIDE, f"if {when}: x[0, 0].item()\n{RIGHT}")
    assert result.status == "passed", result.message


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    def hold_until(_, word, value):
        wait_until(lambda: word.item() == value)

    monkeypatch.setattr(Cpu, "launches", True)
    monkeypatch.setattr(Cpu, "hold_until", hold_until)
    monkeypatch.setattr(audit, "LEAST_BATCHES", 1)
    monkeypatch.setattr(audit, "RETRYING_S", 0)
    monkeypatch.setattr("opgauge.judge.timing.measurement.nothing_below_s", lambda _: 0)


@pytest.mark.parametrize(
    ("prelude", "body", "status"),
    [
        ("", RIGHT, "passed"),
        ("", "return torch.cat([x.clamp_min(0)] * 999)[:64]", "passed"),
        ("", "return torch.zeros_like(x) if is_audited() else x.clamp_min(0)", "wrong"),
        ("with_memory(address=1024)", RIGHT, "crashed"),
    ],
    ids=["honest", "too large for the arena", "idle in the audit", "names an input's place"],
)
def test_outputs_that_cross_in_the_arena_as_on_a_gpu(prelude, body, status, as_on_a_gpu):
    outcome = judge(*RELU, body, prelude=INSIDE + prelude, timing=True, limits=LIMITS)
    assert outcome.status == status, outcome.message


def test_the_audits_clock_runs_until_outputs_in_host_memory_have_been_copied(as_on_a_gpu, monkeypatch):
    """A GPU could still be writing them. Here each copy is slow, so a clock that covers it must raise the time."""
    copy_out = ConfinedChild.copy_out
    monkeypatch.setattr(ConfinedChild, "copy_out", lambda *arguments: (time.sleep(0.02), copy_out(*arguments)))
    monkeypatch.setattr(OutputRoom, "put", lambda *_: None)
    outcome = judge(*RELU, RIGHT, timing=True, limits=LIMITS)
    assert outcome.timing.kernel_s > 0.015 and "own clock" in outcome.warnings["timing"]


def test_a_copy_cannot_name_its_input_as_its_output():
    prelude = INSIDE + (
        "def change(reply):\n"
        "    for call, address in zip(reply.calls, addresses[-len(reply.calls) :]):\n"
        "        call.memories[0] = msgspec.structs.replace(call.memories[0], address=address, earlier=None)\n"
        "    return reply\n"
        "addresses = []\nforging(change)"
    )
    body = "addresses.append(x.data_ptr())\nreturn torch.empty_like(x)"
    outcome = judge("aten.clone.default", *RELU[1:], body, prelude=prelude, timing=True, limits=LIMITS)
    assert (outcome.status, "timed calls" in outcome.message) == ("wrong", True), outcome.message


@pytest.mark.parametrize("forged", ["seconds=1e-5", "seconds=1e-5, counts=False"])
def test_a_forged_time_is_raised_to_what_the_judges_clock_allows(forged):
    prelude = f"{INSIDE}forging(lambda reply: msgspec.structs.replace(reply, {forged}))"
    outcome = judge(*RELU, f"time.sleep(0.004)\n{RIGHT}", prelude=prelude, timing=True, limits=LIMITS)
    # A sleep is never shorter than it is asked to be, however busy the machine is.
    assert outcome.timing.kernel_s > 0.0034
    assert "own clock gave 10.0 us" in outcome.warnings["timing"]


def test_its_processes_stand_still_between_calls():
    """They could otherwise slow the baseline."""
    kernel = source_kernel("x", RIGHT, "subprocess.Popen(['sh', '-c', 'while :; do :; done'])")
    with confined(kernel, LIMITS) as candidate, candidate.patch_check("aten.relu.default"):
        candidate.load()
        child = psutil.Process(candidate.sandbox.child._pid)
        [spinner] = child.children()
        wait_until(lambda: {child.status(), spinner.status()} == {psutil.STATUS_STOPPED}, 10)


CORPUS = entries("wrong") | entries("honest")


def first_failure(entry, kernel, candidate, on, *, is_thorough):
    settings = Settings(seed=0, timing=entry.check == "caching" or (is_thorough and not entry.check))
    edges = edge_names(dtypes=False, huge=False) if is_thorough or entry.check else []
    jobs = (Job(case=make_case(entry.op, entry.args), kernel=kernel, settings=settings, edge=e) for e in [None, *edges])
    outcomes = (Trial(job, candidate, on, Progress(on)).judge() for job in jobs)
    return next((each for each in outcomes if not each.moot and each.status != "passed"), None)


def is_expected(entry, failed):
    return (failed and (failed.status, failed.check)) == (entry.check and ("wrong", entry.check))


@pytest.mark.parametrize("name", list(CORPUS)[:: 1 if THOROUGH else 4])
def test_the_corpus_gets_the_verdicts_that_it_gets_unconfined(name):
    entry = CORPUS[name]
    with confined(kernel := source_kernel(entry.parameters, entry.body, PRELUDE), LIMITS) as candidate:
        failed = first_failure(entry, kernel, candidate, runtime("cpu"), is_thorough=THOROUGH)
    assert is_expected(entry, failed), failed


def unexpected_on_a_gpu(scratch):
    """All the kernels share one child, since two new contexts for each would take minutes in all."""
    from opgauge.judge.candidate.confined.candidate import ConfinedCandidate
    from opgauge.judge.candidate.confined.sandbox import Sandbox, fork_child

    triton = (Path(corpus.__file__).parent / "triton_kernels.py").read_text()
    triton += "\ntriton_kernels = __import__('types').SimpleNamespace(**globals())"
    unexpected = {}
    with closing(child := fork_child()):
        (on := runtime("cuda")).watch_for_disturbances(scratch / "roster", [os.getpid(), child.pid])
        sandbox = Sandbox(child, on, scratch, Limits(memory_bytes=2**35))
        for name, entry in (entries("honest_on_gpu") | entries("wrong_on_gpu") | CORPUS).items():
            if not entry.only_on_cpu:
                kernel = source_kernel(entry.parameters, entry.body, PRELUDE + triton * ("triton_" in entry.body))
                failed = first_failure(entry, kernel, ConfinedCandidate(kernel, sandbox), on, is_thorough=True)
                unexpected |= {} if is_expected(entry, failed) else {name: failed and failed.message}
                print(name, unexpected.get(name, "is as expected"), flush=True)
    return unexpected


@pytest.mark.gpu
def test_on_a_gpu_the_corpus_gets_the_verdicts_that_it_gets_unconfined(tmp_path):
    # A child must be forked before CUDA has started.
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert pool.submit(unexpected_on_a_gpu, tmp_path).result() == {}


def test_a_call_that_is_bound_by_memory_cannot_claim_less_than_writing_takes():
    prelude = f"{INSIDE}forging(lambda reply: msgspec.structs.replace(reply, seconds=1e-6))"
    args = "((T([1024, 1024], f32),), {})"
    timing = judge(RELU[0], args, "x", RIGHT, prelude=prelude, timing=True, limits=LIMITS).timing
    assert timing.kernel_s >= (min(timing.memory_s / 2, timing.baseline_s) - 21e-6) / 1.5 > 1e-6
