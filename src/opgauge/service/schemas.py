"""The bodies of the service's requests and answers. The OpenAPI page is made from them."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from opgauge.records.result import Status
from opgauge.runs.jobs import USUAL_SEARCH
from opgauge.service.limits import MAX_ARGUMENT_CHARACTERS, MAX_SEARCH_CALLS

Suite = Literal["starter", "modern", "opinfo", "onnx", "fused"]
Name = Annotated[str, Field(min_length=1, max_length=200)]

_EXAMPLE: dict[str, Any] = {
    "kernel": "def relu_kernel_impl(x):\n    return x.clamp_min(0)\n",
    "cases": [{"op": "aten.relu.default", "args": "((T([64, 128], f32),), {})"}],
}


class InlineCase(BaseModel):
    """One call of an ATen or ONNX operator. Other keys are ignored, so a row of `opgauge cases` will do."""

    op: Name = Field(description="The operator, such as `aten.add.Tensor`.")
    args: str = Field(max_length=MAX_ARGUMENT_CHARACTERS, description="The argument text, which is never evaluated.")


class Selection(BaseModel):
    """A choice among the cases that the service has."""

    model_config = ConfigDict(extra="forbid")

    suite: Suite | None = Field(None, description="A bundled suite. Without it, the sources loaded at the start.")
    op: Name | None = Field(None, description="One operator or definition, such as `aten.add.Tensor` or `swiglu`.")
    case: list[Name] = Field([], max_length=1024, description="Only the cases whose ids start with one of these.")
    models: list[Name] = Field([], max_length=32, description="Only the cases of models with one of these in the name.")
    max_bytes: int | Name | None = Field(None, description="Only the cases up to this size, such as 4096 or `8MB`.")
    topn: int | None = Field(None, ge=1, description="Only each operator's largest cases.")
    sample: int | None = Field(None, ge=1, description="Only this many cases, drawn by `seed`.")
    seed: int = Field(0, ge=-(2**63), lt=2**63, description="Seeds the sample and the inputs.")


class Candidate(Selection):
    """A kernel and what to judge it on. Give `cases`, or choose among the service's with `suite` and `op`."""

    model_config = ConfigDict(json_schema_extra={"examples": [_EXAMPLE]})

    kernel: str = Field(description="Source text that defines the operator's function, or a class `ModelNew`.")
    language: Literal["python", "cuda", "cpp"] = Field("python", description="A Triton kernel is `python`.")
    cases: list[InlineCase] | None = Field(None, min_length=1, description="The cases themselves.")
    timing: bool = Field(True, description="Whether to time the cases that pass.")
    edge: bool = Field(True, description="Whether to add edge cases and the search.")
    other_dtypes: bool = Field(False, description="Whether to add edge cases in float16, bfloat16 and float32.")
    search: int | None = Field(None, ge=0, le=MAX_SEARCH_CALLS, description=f"Generated calls; {USUAL_SEARCH} if null.")
    tolerance: float = Field(1.0, gt=0, description="Scales the allowance for floating-point error.")
    own_kernels: bool | None = Field(None, description="Whether work in PyTorch's stock operators is `delegated`.")
    fail_fast: bool = Field(True, description="Whether to skip the remaining jobs after a failure.")

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.cases is not None and self.suite is not None:
            raise ValueError("give either `cases` or `suite`, and not both")
        if self.cases is None and self.suite is None and self.op is None:
            raise ValueError("give `cases`, or a `suite`, or the `op` of a source that the service has loaded")
        return self


class ListedCase(BaseModel):
    """A case that the service has."""

    id: str
    op: str
    args: str
    nbytes: int
    function: str = Field(description="The function that a Python kernel must define for it.")


class Row(BaseModel):
    """One job's result. It has every field of `opgauge results --format jsonl` but `reproduce`."""

    model_config = ConfigDict(extra="allow")

    case_id: str
    op: str
    args: str
    edge: str | None = Field(description="The edge case's name, or null for a case that was asked for.")
    status: Status
    message: str
    kernel_s: float | None
    baseline_s: float | None
    speedup: float | None


class Answer(BaseModel):
    """What came of a candidate."""

    passed: bool = Field(description="Whether it passed a case that was asked for, and nowhere failed or delegated.")
    speedup: float | None = Field(description="The geometric mean over those cases, if it passed and was timed.")
    feedback: str = Field(description="What went wrong, or how fast it is, for a prompt.")
    results: list[Row]


class Progress(BaseModel):
    """A submission that has not ended."""

    id: str
    jobs: int = Field(description="How many jobs it has.")
    jobs_ended: int


class Health(BaseModel):
    """A service that takes submissions."""

    status: Literal["ok"] = "ok"
    device: str
    workers: int


class Problem(BaseModel):
    """Why a request was not carried out."""

    detail: str
