"""`opgauge serve`, as one real process that all these tests share. The last of them stops it."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from fastapi import HTTPException
from prometheus_client.parser import text_string_to_metric_families
from support import COMMAND, is_gone, kernel_source, wait_until

import opgauge
from opgauge.cli import main
from opgauge.records.result import Result
from opgauge.report.listings import RESULT_FIELDS
from opgauge.service.inline_cases import inline_cases
from opgauge.service.limits import Limits
from opgauge.service.metrics import Metrics
from opgauge.service.paths import PathFilter
from opgauge.service.schemas import Candidate, InlineCase
from opgauge.service.submissions import Submissions

pytestmark = pytest.mark.sandbox

TOKEN = "a-token-of-this-test"
AUTHORISED = {"Authorization": f"Bearer {TOKEN}"}
RELU = [{"op": "aten.relu.default", "args": "((T([30], f32),), {})"}]
RIGHT = "return x.clamp_min(0)"
QUEUE, MAX_BODY, KEEP_S = 4, 100_000, 4
DEFINITION = """
import torch

def reference(x):
    return x * x + 1

def cases():
    yield (torch.randn(40),)
"""


def relu(body, prelude="", **fields):
    source = kernel_source("relu_kernel_impl", "x", body, prelude)
    return {"kernel": source, "cases": RELU, "timing": False, "edge": False} | fields


def hanging(name, **fields):
    """It gives its process a name, by which a test can see it from outside the sandbox."""
    return relu(f"ctypes.CDLL(None).prctl(15, b'{name}', 0, 0, 0); time.sleep(999)", **fields)


class Service:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        announced = re.search(r"http://127\.0\.0\.1:(\d+)", process.stdout.readline())
        assert announced, (folder / "log").read_text()
        self.url, self.port = announced[0], int(announced[1])

    def send(self, method, path, body=None, headers=AUTHORISED):
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers)
        return connection

    def call(self, *request):
        return received(self.send(*request))

    def judge(self, body):
        status, answer = self.call("POST", "/v1/judge", body)
        assert status == 200, answer
        return answer

    def submit(self, body):
        status, progress = self.call("POST", "/v1/submissions", body)
        assert status == 202, progress
        return f"/v1/submissions/{progress['id']}"

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("GET", "/metrics")[1])
        return sum(s.value for each in families for s in each.samples if s.name == name and s.labels == labels)

    def processes(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def runs(self, name):
        found = 0
        for each in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += each.name() == name and not is_gone(each)
        return found


def received(connection):
    with closing(connection):
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text and "json" in response.getheader("Content-Type") else text


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("the server's folder")
    (folder / "square.py").write_text(DEFINITION)
    (folder / "secret.txt").write_text("the contents of a secret\n")
    (folder / "modern").mkdir()
    (folder / "modern" / "own.txt").write_text("Operator: aten.tan.default\ncnt: 1, ((T([3], f32),), {})\n")
    options = f"--port 0 --device cpu --workers 2 --timeout 900 --queue {QUEUE} --max-body {MAX_BODY} --keep {KEEP_S}"
    command = [*COMMAND, "serve", "square.py", *options.split(), "--max-cases", "5", "--max-bytes", "1MB"]
    env = os.environ | {"OPGAUGE_TOKEN": f"{TOKEN}\n"}
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.PIPE, stderr=log, text=True) as process,
    ):
        try:
            yield Service(process, folder)
        finally:
            process.kill()


def test_a_right_kernel_passes_and_a_wrong_one_is_told_why(service):
    right = service.judge(relu(RIGHT, timing=True))
    (row,) = right["results"]
    assert right["passed"] and right["speedup"] == pytest.approx(row["baseline_s"] / row["kernel_s"], rel=0.5)
    assert row["environment"]["sandbox"] == "on"
    assert set(row) == set(RESULT_FIELDS) - {"reproduce"} and "Speedup over the baseline" in right["feedback"]
    wrong = service.judge(relu("return x.abs()", edge=True))
    assert (wrong["passed"], wrong["speedup"]) == (False, None) and "wrong (values)" in wrong["feedback"]
    assert {row["status"] for row in wrong["results"][1:]} == {"skipped"}
    assert "Reproduce" not in wrong["results"][0]["message"]
    assert [row["status"] for row in service.judge(relu("ctypes.string_at(0)"))["results"]] == ["crashed"]
    endings = [service.metric("opgauge_submissions_total", ending=each) for each in ("passed", "failed")]
    assert endings[0] >= 1 and endings[1] >= 2 and service.metric("opgauge_results_total", status="crashed") >= 1


def test_the_guides_reward_function_runs(service, monkeypatch):
    guide = (Path(__file__).parents[1] / "docs/guides/service.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", guide, re.DOTALL)
    assert len(code.splitlines()) <= 20
    monkeypatch.setenv("OPGAUGE_URL", service.url)
    monkeypatch.setenv("OPGAUGE_TOKEN", TOKEN)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    exec(code, names := {})
    assert 1 < names["reward"](relu(RIGHT)["kernel"], RELU) <= 11
    assert names["reward"](relu("return x")["kernel"], RELU) == names["reward"]("#" * 50 * MAX_BODY, RELU) == 0
    with pytest.raises(RuntimeError, match="unknown dtype"):
        names["reward"]("", [{"op": "aten.relu", "args": "((T([3], f33),), {})"}])


def test_cases_come_from_a_suite_or_from_a_loaded_definition(service):
    _, listed = service.call("GET", "/v1/cases?suite=starter&op=threshold_backward&max_bytes=1MB&topn=2")
    expected = opgauge.load_cases("starter", ops="threshold_backward", max_bytes="1MB", topn=2)
    assert [case["id"] for case in listed] == [case.id for case in expected]
    kernel = f"\ufeffdef {listed[0]['function']}(grad, x, limit):\r\n    return grad.masked_fill(x <= limit, 0)\r\n"
    quick = {"timing": False, "edge": False}
    chosen = {"suite": "starter", "op": "aten.threshold_backward.default", "max_bytes": "1MB", "topn": 2}
    for fields in (chosen, {"cases": listed}):
        answer = service.judge({"kernel": kernel} | fields | quick)
        assert answer["passed"] and [row["case_id"] for row in answer["results"]] == [case.id for case in expected]
    for body, passes in (("x.square() + 1", True), ("x.square()", False)):
        answer = service.judge({"kernel": f"def square_kernel_impl(x): return {body}", "op": "square"} | quick)
        assert answer["passed"] is passes and answer["results"][0]["op"] == "square"


def test_the_token_guards_all_but_health_and_the_page(service):
    routes = [("POST", "/v1/judge"), ("POST", "/v1/submissions"), ("GET", "/v1/submissions/1"), ("GET", "/metrics")]
    routes += [("DELETE", "/v1/submissions/1"), ("GET", "/v1/cases?op=square"), ("GET", "/unknown")]
    wrong = ["", "Bearer", f"Bearer {TOKEN[:-1]}", f"Bearer {TOKEN}x", f"Basic {TOKEN}", TOKEN, "Bearer \xe9"]
    for headers in [{}, *({"Authorization": each} for each in wrong)]:
        assert {service.call(*route, "not even JSON", headers)[0] for route in routes} == {401}
    assert service.call("GET", "/metrics", None, {"Authorization": f"bearer  {TOKEN}"})[0] == 200
    assert service.call("GET", "/health", None, {}) == (200, {"status": "ok", "device": "cpu", "workers": 2})
    _, schema = service.call("GET", "/openapi.json", None, {})
    assert schema["paths"]["/v1/judge"]["post"]["security"] == [{"HTTPBearer": []}]
    files = re.findall(r'(?:src|href)="([^"]+)"', service.call("GET", "/docs", None, {})[1])
    assert len(files) == 3 and {service.call("HEAD", file, None, {})[0] for file in files} == {200}
    assert service.call("GET", "/docs/files/../core.py", None, {})[0] == 404


def test_no_other_process_has_the_token(service):
    environments = []
    for each in service.processes():
        with suppress(psutil.Error):
            environments.append(each.environ())
    assert len(environments) >= 2 and TOKEN not in str(environments)
    assert not any("torch" in each.path for each in psutil.Process(service.process.pid).memory_maps())


def case(op, args):
    return {"cases": [{"op": op, "args": args}]}


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ('{"kernel": "",\n "cases": [}', 400, "line 2 column 12"),
        (b'{"kernel": "\xff"}', 400, "can't decode byte 0xff"),
        ("[" * 50_000, 400, "nested too deeply"),
        ("", 422, "body: Field required"),
        ("[]", 422, "body: Input should be"),
        ({"kernel": None}, 422, "kernel: Input should be a valid string"),
        ({"kernel_path": "secret.txt"}, 422, "kernel_path: there is no such field"),
        ({"\ud800": 1}, 422, "string"),
        ({"cases": []}, 422, "cases: List should have at least 1 item"),
        ({"cases": None}, 422, "give `cases`"),
        ({"cases": RELU * 6}, 422, "there are 6 cases, and the limit is 5"),
        ({"suite": "starter"}, 422, "not both"),
        ({"cases": None, "suite": "starter"}, 422, "the limit is 5; choose fewer"),
        ({"cases": None, "suite": "starter", "op": "cat", "topn": 1}, 422, "the limit is 1,000,000"),
        ({"cases": None, "suite": "starter", "op": "threshold"}, 422, "it has aten.threshold_backward.default"),
        ({"cases": None, "suite": "./modern"}, 422, "suite: Input should be 'starter'"),
        ({"cases": None, "suite": "modern", "op": "tan"}, 422, "has no operator 'tan'"),
        ({"cases": None, "op": "square.py"}, 422, "has no operator 'square.py'"),
        ({"max_bytes": 1}, 422, "no case is left"),
        ({"max_bytes": "much"}, 422, "is not a size"),
        ({"search": 10**6}, 422, "search: Input should be less than or equal to 10000"),
        ({"search": 5}, 422, "the search is off"),
        ({"tolerance": float("inf")}, 422, "a finite number"),
        ({"language": "cuda"}, 422, "cannot run on cpu"),
        (case("aten.relu", "((T([3], f32)), {})"), 422, "cases.0: the positional arguments must be a tuple"),
        (case("aten.relu", "((T([1000, 1000], f32),), {})"), 422, "has 4,000,000 bytes"),
        (case("aten.relu", "((T([2], f32, stride=(999999,)),), {})"), 422, "has 4,000,000 bytes"),
        (case("aten.relu", " " * 70_000), 422, "at most 65536 characters"),
        (case("square", "((T([3], f32),), {})"), 422, "for a definition, give `op` alone"),
        (case("aten../secret.txt", "((), {})"), 422, "is not an operator's name"),
        (case("debugprims.load_tensor", "(('secret.txt',), {})"), 422, "not an operator of ATen or ONNX"),
        (case("aten.from_file", "(('secret.txt', False, 4), {})"), 422, "may name a file"),
        (case("torch.ops.aten.save", "((T([3], f32),), {'filename': ['cpu']})"), 422, "may name a file"),
        (case("com.microsoft.EPContext", "((), {'ep_cache_context': 'secret.txt'})"), 422, "may name a file"),
    ],
    ids=lambda value: ascii(value)[:50],
)
def test_a_bad_request_is_refused_with_its_cause(service, body, status, words):
    for path in ("/v1/judge", "/v1/submissions"):
        found, refusal = service.call("POST", path, relu(RIGHT) | body if isinstance(body, dict) else body)
        assert found == status and words in refusal["detail"]


def test_the_strings_in_pytorchs_own_samples_may_be_given_inline():
    cases = [each for each in opgauge.load_cases("opinfo") if "'" in each.args]
    again = inline_cases([InlineCase(op=each.op, args=each.args) for each in cases])
    assert len(cases) > 100 and [(each.op, each.args) for each in again] == [(each.op, each.args) for each in cases]


def test_a_large_body_is_refused_however_it_is_sent(service):
    refusal = (413, {"detail": "the body is over the limit of 100,000 bytes"})
    assert service.call("POST", "/v1/judge", b" " * (MAX_BODY + 1)) == refusal
    assert service.call("POST", "/v1/judge", iter([b" " * 1000] * 101)) == refusal
    assert service.call("POST", "/v1/judge", None, AUTHORISED | {"Content-Length": str(10**12)}) == refusal
    padded = json.dumps(relu(RIGHT)).ljust(MAX_BODY).encode()
    assert service.judge(iter([padded[:50], padded[50:]]))["passed"]


def test_answers_have_no_file_and_no_folder_of_the_servers(service):
    secret = service.folder / "secret.txt"
    bodies = [f"raise ValueError(open({str(secret)!r}).read())", "raise ValueError(torch, __file__)", "os.abort()"]
    answers = [service.judge(relu(body)) for body in bodies]
    assert [each["results"][0]["status"] for each in answers] == ["error", "error", "crashed"]
    assert "PermissionError" in answers[0]["feedback"] and "the contents of a secret" not in str(answers)
    assert "torch/__init__.py" in answers[1]["feedback"]
    for private in (service.folder.name, sys.prefix, str(Path(opgauge.__file__).parents[1]), "/tmp"):
        assert private not in json.dumps(answers)


@pytest.mark.parametrize(
    ("text", "filtered"),
    [
        ('File "/srv/a b/tasks/x.py", line 3', 'File "x.py", line 3'),
        ("c++ -I/opt/cuda/include -isystem /usr/local/lib/inc -c /a/b.cpp", "c++ -Iinclude -isystem inc -c b.cpp"),
        ("file:///etc/app/a.conf and -Wl,-rpath,/opt/x/lib", "file://a.conf and -Wl,-rpath,lib"),
        ("start ... me/someone/project/a.py", "start ... a.py"),
        (f"{Path(pytest.__file__)}:3", "pytest/__init__.py:3"),
        ("9 GB/s, (a+b)/c/d, x / y, relu/candidate.py, https://a.org/b/c, /* z */", None),
    ],
    ids=range(6),
)
def test_paths_lose_their_folders_and_other_text_stays(text, filtered):
    assert PathFilter(["/srv/a b/tasks/x.py"]).apply({"rows": [text, 1]}) == {"rows": [filtered or text, 1]}


def test_the_working_folder_is_not_taken_for_one_of_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert PathFilter().apply(f"{tmp_path}/private/tasks/x.py") == "x.py"


def test_a_submission_is_polled_until_it_is_deleted(service):
    path = service.submit(relu(RIGHT))
    status, answer = service.call("GET", f"{path}?wait=60")
    assert status == 200 and answer["passed"] and service.call("GET", path) == (200, answer)
    assert service.call("GET", f"{path}?wait=61")[0] == 422
    assert [service.call(method, path)[0] for method in ("DELETE", "GET", "DELETE")] == [204, 404, 404]
    assert service.metric("opgauge_stored_bytes") == 0


def test_a_hanging_candidate_holds_up_no_other_and_can_be_cancelled(service):
    path = service.submit(hanging("hung", edge=True))
    status, progress = service.call("GET", path)
    assert (status, progress["jobs_ended"]) == (202, 0) and progress["jobs"] > 16
    poller = service.send("GET", f"{path}?wait=60")
    wait_until(lambda: service.runs("hung"))
    assert service.judge(relu(RIGHT, timing=True))["speedup"]
    assert service.runs("hung") == 1
    assert service.call("DELETE", path)[0] == 204
    assert received(poller) == (404, {"detail": "the submission was cancelled"})
    wait_until(lambda: not service.runs("hung") and not service.metric("opgauge_open_submissions"))


def test_a_full_queue_refuses_until_its_clients_disconnect(service):
    cancelled = service.metric("opgauge_submissions_total", ending="cancelled")
    waiting = [service.send("POST", "/v1/judge", hanging("left")) for _ in range(QUEUE)]
    wait_until(lambda: service.metric("opgauge_open_submissions") == QUEUE and service.runs("left") == 2)
    for path in ("/v1/judge", "/v1/submissions"):
        with closing(service.send("POST", path, relu(RIGHT))) as connection:
            response = connection.getresponse()
            assert (response.status, response.getheader("Retry-After")) == (429, "1")
    assert service.call("GET", "/health")[0] == 200
    for connection in waiting:
        connection.close()
    wait_until(lambda: service.metric("opgauge_submissions_total", ending="cancelled") == cancelled + QUEUE)
    assert not service.runs("left") and service.judge(relu(RIGHT))["passed"]


def test_answers_expire_and_a_forgotten_submission_is_cancelled(service):
    answered, forgotten = service.submit(relu(RIGHT)), service.submit(hanging("forgotten"))
    assert service.call("GET", f"{answered}?wait=60")[0] == 200 and service.metric("opgauge_stored_bytes")
    wait_until(lambda: not service.metric("opgauge_open_submissions") + service.metric("opgauge_stored_bytes"))
    assert [service.call("GET", path)[0] for path in (answered, forgotten)] == [404, 404]


def test_a_full_store_drops_its_oldest_answers_and_a_broken_definition_is_an_error():
    """The real store holds thousands of answers, so this judge answers at once, with the kernel's text."""

    def submit(source, cases, **_):
        fields = dict.fromkeys(("case_id", "op", "args", "kernel", "device", "hardware", "reproduce"), "")
        check = "definition" if source == "broken" else None
        submission = opgauge.Submission(None, ["job"], False)
        submission._add("job", Result(status="skipped", check=check, message=f"/srv/a/{source}", seed=0, **fields))
        return submission

    async def statuses():
        judge, limits = SimpleNamespace(submit=submit, _failure=None), Limits(body_bytes=1, case_bytes=1)
        store = Submissions(judge, limits, PathFilter(), Metrics(), stored_bytes=50_000)
        sources = ["x" * 15_000] * 3 + ["broken"]
        entries = [store.submit(Candidate(kernel=each, op="relu"), [], is_polled=True) for each in sources]
        await entries[-1].ended.wait()
        with pytest.raises(HTTPException, match="404"):
            store.find(entries[0].id)
        assert entries[-1].body == b'{"detail":"the submission could not be judged: broken"}'
        return [store.find(each.id).status for each in entries[1:]]

    assert asyncio.run(statuses()) == [200, 200, 500]


@pytest.mark.parametrize(
    ("token", "arguments", "words"),
    [
        (" ", [], "needs a token"),
        ("two words", [], "printable ASCII"),
        (TOKEN, ["--max-body", "large"], "is not a size"),
        (TOKEN, ["--port", "0", "missing.py"], "no such file"),
        (TOKEN, ["--port", "TAKEN"], "Address already in use"),
    ],
)
def test_it_does_not_start_without_what_it_needs(token, arguments, words, monkeypatch, capsys):
    monkeypatch.setenv("OPGAUGE_TOKEN", token)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        arguments = [each.replace("TAKEN", str(taken.getsockname()[1])) for each in arguments]
        assert main(["serve", *arguments], standalone_mode=False) == 2
    assert words in capsys.readouterr().err


def test_sigterm_answers_those_who_wait_and_leaves_no_process(service):
    waiting = service.send("POST", "/v1/judge", hanging("last"))
    wait_until(lambda: service.runs("last"))
    started = service.processes()
    service.process.terminate()
    assert received(waiting) == (503, {"detail": "the service is stopping"})
    assert service.process.wait(60) == 0 and all(map(is_gone, started))
    assert (service.folder / "log").read_text() == ""
