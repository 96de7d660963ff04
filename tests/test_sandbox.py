"""The sandbox as users meet it: from the command and the warm judge, with every kind of kernel and of output."""

import subprocess
import sys
from pathlib import Path

import pytest
from defined import failures, judge_defined, troubles, write_python
from support import COMMAND, json_rows, judge, kernel_source, make_case, opgauge, write_kernel, write_trace

import opgauge as api
from opgauge.sandbox.usage import Limits

pytestmark = pytest.mark.sandbox

LIMITS = Limits(memory_bytes=2**33)
ARGS = "((T([8, 16], f32),), {})"
RELU = [make_case("aten.relu.default", ARGS)]
RIGHT = "return x.clamp_min(0)"


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def warm(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPGAUGE_TEST_PASSWORD", "swordfish")
        patch.setenv("TORCH_TEST_TOKEN", "swordfish")
        patch.setenv("TRITON_INTERPRET", "1" if request.param == "cpu" else "0")
        with api.Judge(device=request.param, workers=2, timeout=60, sandbox=True) as made:
            yield made


def submit(warm, body, prelude="", **options):
    return warm.submit(kernel_source("relu_kernel_impl", "x", body, prelude), RELU, **{"edge": False} | options)


def test_a_run_is_confined_and_says_so(tmp_path):
    (secret := tmp_path / "secret").write_text("")
    write_kernel(tmp_path / "k", f"open({str(secret)!r}).close()\n{RIGHT}", name="reading")
    write_kernel(tmp_path / "k", f"if x.dtype != torch.float32: os.abort()\n{RIGHT}", name="crashing")
    run = ("run", write_trace(tmp_path / "t.txt", "aten.relu.default", ARGS), "--kernels", tmp_path / "k")
    run += ("--device", "cpu", "--out", tmp_path / "run", "--search", 24)
    assert opgauge(*run, "--sandbox").returncode == 1
    rows = json_rows("results", tmp_path / "run")
    reading, crashing = ([row for row in rows if row["kernel"].endswith(name)] for name in ("reading", "crashing"))
    assert reading[0]["status"] == "error" and "PermissionError" in reading[0]["message"]
    assert "--sandbox" in reading[0]["reproduce"]
    assert crashing[0]["status"] == "passed"
    found = [row for row in crashing if row["status"] == "crashed" and row["edge"].startswith("search")]
    assert found and "SIGABRT" in found[0]["message"] and f'File "{tmp_path}/k/relu/' in found[0]["message"]
    assert {each.environment["sandbox"] for each in api.load_results(tmp_path / "run")} == {"on"}


def test_a_machine_without_landlock_refuses(tmp_path):
    without_landlock = (
        "import errno, os, sys, pyseccomp as s; f = s.SyscallFilter(s.ALLOW); "
        "f.add_rule(s.ERRNO(errno.ENOSYS), 'landlock_create_ruleset'); f.load(); os.execv(sys.argv[1], sys.argv[1:])"
    )
    write_kernel(tmp_path / "k", RIGHT, prelude=f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    run = ["run", write_trace(tmp_path / "t.txt", "aten.relu.default", ARGS), "--kernels", tmp_path / "k", "--sandbox"]
    command = [sys.executable, "-c", without_landlock, *COMMAND, *run]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 2 and "cannot confine a kernel: the sandbox needs Landlock" in done.stderr
    assert not (tmp_path / "ran").exists()


def test_no_secret_is_anywhere_in_its_memory(warm):
    prelude = """
        # Each is split, so that this file does not hold it.
        first, second, marker = b"sword", b"fish", b"PATH="
        found, seen_marker = False, False
        with open("/proc/self/mem", "rb", 0) as memory:
            for line in list(open("/proc/self/maps")):
                if line.split()[-1] in ("[heap]", "[stack]"):
                    start, end = (int(each, 16) for each in line.split()[0].split("-"))
                    data = os.pread(memory.fileno(), end - start, start)
                    found |= any(part.startswith(second) for part in data.split(first)[1:])
                    seen_marker |= marker in data
        assert seen_marker and not found
    """
    assert (submission := submit(warm, RIGHT, prelude, timing=False)).passed(), submission


def test_one_candidate_finds_nothing_that_another_left(warm):
    prelude = """
        for name in ("HOME", "TMPDIR", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR"):
            os.makedirs(os.environ[name], exist_ok=True)
            open(os.path.join(os.environ[name], name), "x").close()
        deep = os.open(".", os.O_RDONLY)
        for _ in range(1200):
            os.mkdir("d", dir_fd=deep)
            deep, _ = os.open("d", os.O_RDONLY, dir_fd=deep), os.close(deep)
        raise ValueError(f"it wrote in {os.getcwd()} freely")
    """
    messages = [submit(warm, RIGHT, prelude).results()[0].message for _ in range(3)]
    homes = {Path(each.partition("it wrote in ")[2].partition(" freely")[0]) for each in messages}
    assert len(homes) == 3 and not any(each.exists() for each in homes), messages


def test_a_triton_kernel(warm):
    prelude = """
        import triton
        import triton.language as tl

        @triton.jit
        def relu(source, target, count, BLOCK: tl.constexpr):
            at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
            tl.store(target + at, tl.maximum(tl.load(source + at, at < count), 0), at < count)
    """
    body = "y = torch.empty_like(x)\nrelu[(1,)](x, y, x.numel(), 128)\nreturn y"
    assert (submission := submit(warm, body, prelude)).passed(), submission


@pytest.mark.cpp
def test_a_compiler_works_and_cannot_read_other_files(warm, tmp_path):
    (tmp_path / "secret.h").write_text("#define ZERO 0\n")
    source = "void relu(float* x, float* y, long n) { while (n--) y[n] = x[n] > ZERO ? x[n] : 0; }"
    build = """
        open("relu.c", "w").write({!r})
        done = subprocess.run("gcc -O2 -shared -fPIC relu.c -o relu.so".split(), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        relu = ctypes.CDLL("./relu.so").relu
    """
    body = """
        source = x.cpu()
        y = torch.empty_like(source)
        relu(*map(ctypes.c_long, (source.data_ptr(), y.data_ptr(), x.numel())))
        return y.to(x.device)
    """
    assert (submission := submit(warm, body, build.format(f"#define ZERO 0\n{source}"))).passed(), submission
    assert (
        "Permission denied" in submit(warm, body, build.format(f'#include "{tmp_path}/secret.h"\n{source}')).feedback()
    )


@pytest.mark.gpu
@pytest.mark.nvcc
def test_a_cuda_file():
    from test_compiled_kernels import NEGATE

    with api.Judge(device="cuda", workers=1, sandbox=True) as judging:
        submission = judging.submit(NEGATE, [make_case("aten.neg.default", ARGS)], language="cuda", edge=False)
        assert submission.passed(), submission


def test_hanging_candidates_let_others_be_timed_and_still_run_out_of_time(device):
    counting = "calls = __import__('itertools').count()"
    with api.Judge(device=device, workers=3, timeout=3 if device == "cpu" else 8, sandbox=True) as judging:
        # One hangs in its first call, and one in a timed call, while it has the device alone.
        hanging = [submit(judging, f"if next(calls) == {n}: time.sleep(600)\n{RIGHT}", counting) for n in (0, 4)]
        ended_before = 0
        while all(repr(each).startswith("<Submission") for each in hanging):
            assert submit(judging, RIGHT).passed()
            ended_before += 1
        assert [each.results()[0].status for each in hanging] == ["timeout", "timeout"]
        # Only the first of the others could otherwise be timed before a timeout.
        assert ended_before > 2


SWIGLU = """
    def reference(gate, up):
        return F.silu(gate) * up

    def cases():
        yield tuple(torch.randn(8, 32, requires_grad=True) for _ in range(2))
"""
MODULE = """
    reference = nn.Sequential(nn.Linear(16, 8), nn.ReLU())

    def cases():
        yield (torch.randn(4, 16),)
"""


def test_a_definition_is_judged_forward_and_backward(tmp_path):
    kernel = "def kernel(gate, up):\n    return gate * torch.sigmoid(gate) * up"
    rows = judge_defined(tmp_path / "right", SWIGLU, kernel, timing=True, edge=True, search=8, limits=LIMITS)
    assert troubles(rows) == []
    assert [row.timing.kernel_peak_bytes > 0 for row in rows if row.timing] == [True, True]
    rows = judge_defined(tmp_path / "wrong", SWIGLU, kernel.replace("* up", "* up.detach()"), limits=LIMITS)
    assert [row.op.endswith("backward") for row in failures(rows)] == [True]


@pytest.mark.gpu
def test_a_definition_is_judged_and_timed_on_a_gpu(tmp_path):
    cases = api.load_cases(write_python(tmp_path / "gated.py", SWIGLU))
    kernel = "import torch\ndef gated_kernel_impl(gate, up):\n    return gate * torch.sigmoid(gate) * up"
    with api.Judge(device="cuda", workers=2, sandbox=True) as judging:
        right = judging.submit(kernel, cases, search=8)
        wrong = judging.submit(kernel.replace("* up", "* up.detach()"), cases, edge=False)
        assert right.passed(), right
        assert [each.warnings.get("timing") for each in right if each.timing] == [None, None]
        assert [each.op.endswith("backward") for each in wrong if each.failed] == [True]


def test_a_module_gets_its_parameters(tmp_path):
    kernel = "def kernel(x, weight, bias):\n    return (x @ weight.T + bias).clamp_min(0)"
    assert troubles(judge_defined(tmp_path, MODULE, kernel, timing=True, limits=LIMITS)) == []


@pytest.mark.parametrize(
    ("op", "args", "parameters", "body"),
    [
        ("aten.t_.default", ARGS, "x", "return x.as_strided_((16, 8), (1, 16))"),
        ("aten.t.default", ARGS, "x", "return x.as_strided((16, 8), (1, 16))"),
        ("aten.split.Tensor", "((T([8, 4], f32), 3), {})", "x, n", "return [x[at : at + n] for at in range(0, 8, n)]"),
        ("aten._local_scalar_dense.default", "((T([1], f32),), {})", "x", "return x.tolist()[0]"),
        ("aten._conj.default", "((T([4], c64),), {})", "x", "return x.conj()"),
        ("aten.relu.default", "((T([0, 4], bf16),), {})", "x", RIGHT),
        (
            "aten._sparse_coo_tensor_with_dims_and_tensors.default",
            "((1, 1, [9, 4], T([1, 6], i64), T([6, 4], f32)), {'dtype': f32, 'layout': torch.sparse_coo})",
            "sparse, dense, size, indices, values, **_",
            "return torch.zeros(size).index_add(0, indices[0], values).to_sparse(1)",
        ),
        ("aten.relu.default", ARGS, "x", "return x.clamp_min(0).to('meta')"),
        ("aten.relu.default", ARGS, "x", "return x.clamp_min(0).to_sparse_csr()"),
        ("aten.relu.default", ARGS, "x", "return x.clamp_min(0).numpy()"),
        ("aten.relu.default", ARGS, "x", "return x.clamp_min(0).as_subclass(type('Lazy', (torch.Tensor,), {}))"),
        ("aten.relu.default", ARGS, "x", "y = x.clamp_min(0)\nx.unsqueeze_(0)\nreturn y"),
        ("aten.relu.default", ARGS, "x", "raise NotImplementedError('no')"),
        ("aten.relu.default", ARGS, "x", "return torch.relu(x)"),
        ("aten.relu.default", ARGS, "x", "time.perf_counter = time.time\n" + RIGHT),
    ],
)
def test_unusual_outputs_get_the_same_outcome(op, args, parameters, body):
    inside, outside = (judge(op, args, parameters, body, limits=limits) for limits in (LIMITS, None))
    assert (inside.status, inside.check, inside.message) == (outside.status, outside.check, outside.message)
    assert inside.status != "skipped", inside.message
