"""A confined kernel controls its whole process. It still cannot forge a verdict, and can forge only a little time."""

import psutil
import pytest
from corpus import PRELUDE, entries
from support import THOROUGH, confined, judge, make_case, runtime, source_kernel, wait_until

from opgauge.cases.edges.derive import edge_names
from opgauge.judge.progress import Progress
from opgauge.judge.trial import Trial
from opgauge.records.job import Job, Settings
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


@pytest.mark.parametrize("entry", CORPUS.values(), ids=CORPUS)
def test_the_corpus_gets_the_verdicts_that_it_gets_unconfined(entry):
    kernel, case, cpu = (
        source_kernel(entry.parameters, entry.body, PRELUDE),
        make_case(entry.op, entry.args),
        runtime("cpu"),
    )
    settings = Settings(seed=0, timing=entry.check == "caching" or (THOROUGH and not entry.check))
    edges = edge_names(dtypes=False, huge=False) if THOROUGH or entry.check else []
    with confined(kernel, LIMITS) as candidate:
        jobs = (Job(case=case, kernel=kernel, settings=settings, edge=edge) for edge in [None, *edges])
        outcomes = (Trial(job, candidate, cpu, Progress(cpu)).judge() for job in jobs)
        failed = next((each for each in outcomes if not each.moot and each.status != "passed"), None)
    assert (failed and (failed.status, failed.check)) == (entry.check and ("wrong", entry.check)), failed


def test_a_call_that_is_bound_by_memory_cannot_claim_less_than_writing_takes():
    prelude = f"{INSIDE}forging(lambda reply: msgspec.structs.replace(reply, seconds=1e-6))"
    args = "((T([1024, 1024], f32),), {})"
    timing = judge(RELU[0], args, "x", RIGHT, prelude=prelude, timing=True, limits=LIMITS).timing
    assert timing.kernel_s >= (min(timing.memory_s / 2, timing.baseline_s) - 21e-6) / 1.5 > 1e-6
