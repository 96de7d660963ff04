"""Records the `modern` suite: current architectures at their published sizes, in bfloat16, on fake tensors.

usage: python scripts/record_modern.py [FILE]. Needs transformers and diffusers, and a GPU, though none of its memory:
without one, PyTorch would choose a CPU's operators.
"""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from opgauge.cases import read_sources
from opgauge.cases.sources import SUITES
from opgauge.cases.suites.fused.modern_steps import MODELS, MODES, Model
from opgauge.cases.writing import write_case_file
from opgauge.tracing.models import Step, Workload, record_faked, record_model, with_fake_weights
from opgauge.tracing.recording import Recording


def language(model: Model) -> dict:
    sizes = {"hidden_size": model.width, "intermediate_size": model.inner, "num_hidden_layers": model.layers}
    heads = {"num_attention_heads": model.heads, "num_key_value_heads": model.kv_heads}
    return {"model_type": model.kind, "vocab_size": model.vocabulary, **sizes, **heads, **model.settings}


def encoder(kind: str, width: int, layers: int, heads: int, **rest: Any) -> dict:
    return {"model_type": kind, "hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads, **rest}


# The suite `fused` has the shapes of these models too, so the two share one table.
LANGUAGE_MODELS = {name: language(model) for name, model in MODELS.items()}
# Each with the name of its mode in the suite.
LANGUAGE_WORKLOADS = {mode: ("infer" if mode == "prefill" else mode, *sizes) for mode, sizes in MODES.items()}

WHISPER = {"d_model": 1280, "num_mel_bins": 128, "vocab_size": 51866} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 32), ("attention_heads", 20), ("ffn_dim", 5120))
}
# Each with its batch and its length in tokens.
OTHER_MODELS = {
    "modernbert-base": ({"model_type": "modernbert"}, 8, 1024),
    "vit-large-16": (encoder("vit", 1024, 24, 16, intermediate_size=4096), 32, 1),
    "dinov2-base": (encoder("dinov2", 768, 12, 12, image_size=518, patch_size=14), 8, 1),
    "siglip-so400m-384": (
        encoder("siglip_vision_model", 1152, 27, 16, intermediate_size=4304, image_size=384, patch_size=14),
        8,
        1,
    ),
    "swin-tiny": ({"model_type": "swin"}, 32, 1),
    "convnext-base": (
        {"model_type": "convnext", "hidden_sizes": [128, 256, 512, 1024], "depths": [3, 3, 27, 3]},
        32,
        1,
    ),
    "convnext-v2-tiny": ({"model_type": "convnextv2"}, 32, 1),
    "whisper-large-v3": ({"model_type": "whisper", **WHISPER}, 4, 448),
}

SDXL = {
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
# Each with its class, its settings and the shapes of its inputs for an image of 1,024 pixels a side.
DIFFUSION_MODELS = {
    "sdxl-unet": (
        "UNet2DConditionModel",
        SDXL,
        {"sample": (2, 4, 128, 128), "timestep": (2,), "encoder_hidden_states": (2, 77, 2048)}
        | {"added_cond_kwargs": {"text_embeds": (2, 1280), "time_ids": (2, 6)}},
    ),
    "flux.1-schnell": (
        "FluxTransformer2DModel",
        {},
        {"hidden_states": (1, 4096, 64), "encoder_hidden_states": (1, 256, 4096), "pooled_projections": (1, 768)}
        | {"timestep": (1,), "img_ids": (4096, 3), "txt_ids": (256, 3)},
    ),
}


def record_transformer(config: dict, workload: Workload, label: str) -> Recording:
    import transformers

    with tempfile.TemporaryDirectory() as folder:
        transformers.AutoConfig.for_model(**config).save_pretrained(folder)
        return record_model("transformers", folder, workload, label)


def record_diffusion(described: tuple[str, dict, dict], workload: Workload, label: str) -> Recording:
    import diffusers

    kind, settings, shapes = described
    with torch.device("meta"):
        model = getattr(diffusers, kind)(**settings).bfloat16()

    def prepare(device: str) -> Step:
        def made(shape: Any) -> Any:
            if isinstance(shape, dict):
                return {name: made(each) for name, each in shape.items()}
            return torch.empty(shape, dtype=torch.bfloat16, device=device)

        faked, inputs = with_fake_weights(model, device, workload), made(shapes)
        if workload.mode != "train":
            return lambda: faked(**inputs).sample
        noise = made(next(iter(shapes.values())))
        return lambda: torch.nn.functional.mse_loss(faked(**inputs).sample.float(), noise.float())

    return record_faked(prepare, workload, label)


def recordings() -> list[tuple[Callable[..., Recording], Any, Workload, str]]:
    def workload(mode: str, batch: int = 1, length: int = 1) -> Workload:
        return Workload(mode=mode, batch=batch, length=length, dtype="bfloat16")

    modes = ("train", "infer")
    return [
        *(
            (record_diffusion, described, workload(mode), f"{name}/{mode}")
            for name, described in DIFFUSION_MODELS.items()
            for mode in modes
        ),
        *(
            (record_transformer, config, workload(*sizes), f"{name}/{mode}")
            for name, config in LANGUAGE_MODELS.items()
            for mode, sizes in LANGUAGE_WORKLOADS.items()
        ),
        *(
            (record_transformer, config, workload(mode, *sizes), f"{name}/{mode}")
            for name, (config, *sizes) in OTHER_MODELS.items()
            for mode in modes
        ),
    ]


def save(record: Callable[..., Recording], described: Any, workload: Workload, label: str, path: Path) -> None:
    recording = record(described, workload, label)
    recording.save(path)
    print(f"{label}: {len(recording.cases)} cases", flush=True)


def main(out: Path) -> None:
    if not torch.cuda.is_available():
        sys.exit("the suite holds a GPU's operators, so it must be recorded where there is one")
    with tempfile.TemporaryDirectory() as folder, multiprocessing.get_context("spawn").Pool() as pool:
        work = [(*each, Path(folder, f"{number:03}.jsonl")) for number, each in enumerate(recordings())]
        pool.starmap(save, work, chunksize=1)
        write_case_file(read_sources([folder]), out)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if len(sys.argv) > 1 else SUITES["modern"] / "modern.jsonl")
