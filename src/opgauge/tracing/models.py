"""This module traces a transformers or timm model on fake tensors, which have shapes but need no memory or weights."""

import importlib
import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from opgauge.records.errors import OpgaugeError
from opgauge.tracing.recording import Recording

log = logging.getLogger(__name__)

_CANNOT_DECODE = "only a model that generates text can decode"
# A step runs the model, and returns what to differentiate.
Step = Callable[[], torch.Tensor]


@dataclass(frozen=True, kw_only=True)
class Workload:
    """The step of a model that is to be traced.

    `mode` is train, infer or decode. `length` counts tokens, which in decode are those that are already cached.
    """

    mode: str
    batch: int
    length: int
    dtype: str


def record_model(library: str, name: str, workload: Workload, label: str) -> Recording:
    run_model(library, name, workload, recording := _recording(label))
    return recording


def run_model(library: str, name: str, workload: Workload, watching: AbstractContextManager[object]) -> None:
    """Builds the model, and runs one step of it inside `watching`."""
    try:
        module = importlib.import_module(library)
    except (ImportError, RuntimeError) as error:
        raise OpgaugeError(f"tracing a {library} model needs {library}, which does not import: {error}") from None
    build = _transformers if library == "transformers" else _timm
    try:
        _run_faked(build(module, name, workload, getattr(torch, workload.dtype)), workload, watching)
    except OpgaugeError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip()[:600]}"
        raise OpgaugeError(
            f"{name}: cannot trace it on fake tensors ({cause}); a script can trace it on real ones"
        ) from error


def record_faked(prepare: Callable[[str], Step], workload: Workload, label: str) -> Recording:
    """Records the step that `prepare` returns. It is given the device, and whatever tensor it makes there is fake."""
    _run_faked(prepare, workload, recording := _recording(label))
    return recording


def _recording(label: str) -> Recording:
    if not torch.cuda.is_available():
        log.warning(
            "no CUDA device, so these are a CPU's operators: attention is the CPU's fused kernel or its parts, "
            "batch norm is not cuDNN's, dropout is not fused, and some strides differ"
        )
    return Recording(label)


def _run_faked(prepare: Callable[[str], Step], workload: Workload, watching: AbstractContextManager[object]) -> None:
    with FakeTensorMode(allow_non_fake_inputs=True), torch.set_grad_enabled(workload.mode == "train"):
        step = prepare("cuda" if torch.cuda.is_available() else "cpu")
        with watching:
            loss = step()
            if workload.mode == "train":
                loss.backward()


def with_fake_weights(model: torch.nn.Module, device: str, workload: Workload) -> torch.nn.Module:
    """Gives fake weights to a model that was built on the meta device. Tied weights stay tied."""
    made: dict[int, torch.Tensor] = {}
    originals = [*model.parameters(), *model.buffers()]
    for tensor in originals:
        fake = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        made[id(tensor)] = (
            torch.nn.Parameter(fake, tensor.requires_grad) if isinstance(tensor, torch.nn.Parameter) else fake
        )
    for part in model.modules():
        tables: tuple[dict[str, Any], ...] = (part._parameters, part._buffers)
        for table in tables:
            table.update({name: made[id(tensor)] for name, tensor in table.items() if tensor is not None})
    return model.train(workload.mode == "train")


def _timm(timm: Any, name: str, workload: Workload, dtype: torch.dtype) -> Callable[[str], Step]:
    if workload.mode == "decode":
        raise OpgaugeError(_CANNOT_DECODE)
    with torch.device("meta"):
        # The Hub's `timm/NAME` is a model that timm knows as NAME. Other repositories need a prefix.
        known = name.removeprefix("timm/")
        source = f"hf-hub:{name}" if "/" in known and ":" not in known else known
        model = timm.create_model(source, pretrained=False).to(dtype)

    def prepare(device: str) -> Step:
        faked = with_fake_weights(model, device, workload)
        images = torch.empty(workload.batch, *model.pretrained_cfg["input_size"], dtype=dtype, device=device)
        labels = torch.empty(workload.batch, dtype=torch.int64, device=device)
        return lambda: (
            torch.nn.functional.cross_entropy(faked(images), labels) if workload.mode == "train" else faked(images)
        )

    return prepare


def _transformers(transformers: Any, name: str, workload: Workload, dtype: torch.dtype) -> Callable[[str], Step]:
    is_type = name in transformers.CONFIG_MAPPING and not Path(name).exists()
    config = (
        transformers.AutoConfig.for_model(name)
        if is_type
        else transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    )
    # Encoders such as BERT have a causal variant too, which is not what their name means.
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not (
        config.is_encoder_decoder or type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    kind = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    if workload.mode == "decode" and not is_causal:
        if type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
            kind = transformers.AutoModelForSpeechSeq2Seq
        elif type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
            kind = transformers.AutoModelForSeq2SeqLM
        else:
            raise OpgaugeError(_CANNOT_DECODE)
    with torch.device("meta"):
        model = kind.from_config(config, dtype=dtype, trust_remote_code=False)

    def prepare(device: str) -> Step:
        faked = with_fake_weights(model, device, workload)

        def tokens(length: int) -> torch.Tensor:
            return torch.empty(workload.batch, length, dtype=torch.int64, device=device)

        main = model.main_input_name
        inputs = {
            main: tokens(workload.length)
            if main == "input_ids"
            else torch.empty(workload.batch, *_signal_shape(config, main), dtype=dtype, device=device)
        }
        if config.is_encoder_decoder:
            # In decode, the new token needs a position too.
            room = getattr(config, "max_target_positions", workload.length + 1) - (workload.mode == "decode")
            inputs["decoder_input_ids"] = tokens(min(workload.length, room))
        if config.is_encoder_decoder and workload.mode == "decode":
            earlier, latest = faked(**inputs, use_cache=True), tokens(1)
            state = {
                "encoder_outputs": (earlier.encoder_last_hidden_state,),
                "past_key_values": earlier.past_key_values,
            }
            return lambda: faked(decoder_input_ids=latest, use_cache=True, **state).logits
        if not is_causal:
            return lambda: (
                faked(**inputs)[0].float().square().mean() if workload.mode == "train" else faked(**inputs)[0]
            )
        if workload.mode == "train":
            return lambda: faked(**inputs, labels=inputs[main], use_cache=False).loss
        if workload.mode == "infer":
            return lambda: faked(**inputs, use_cache=True).logits
        cache, latest = faked(**inputs, use_cache=True).past_key_values, tokens(1)
        return lambda: faked(input_ids=latest, past_key_values=cache, use_cache=True).logits

    return lambda device: _as_on_real_tensors(prepare(device))


def _as_on_real_tensors(step: Step) -> Step:
    """Settles two things that transformers reads from values, which fake tensors lack.

    Positions are not of packed sequences, which would need a mask; and LayerDrop's draw keeps every layer.
    """
    draw = torch.rand

    def keeping_layers(*size: Any, **options: Any) -> torch.Tensor:
        return torch.tensor(1.0) if size == ([],) else draw(*size, **options)

    unpacked = mock.patch("transformers.masking_utils.find_packed_sequence_indices", lambda _: None)
    return unpacked(mock.patch("torch.rand", keeping_layers)(step))


def _signal_shape(config: Any, main_input: str) -> tuple[int, ...]:
    if main_input == "pixel_values":
        size = getattr(config, "image_size", 224)
        return config.num_channels, *((size, size) if isinstance(size, int) else size)
    if main_input == "input_features":
        return config.num_mel_bins, 2 * config.max_source_positions
    raise OpgaugeError(f"its input is `{main_input}`, which only a script can make up")
