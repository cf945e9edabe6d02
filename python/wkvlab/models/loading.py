"""`wkvlab.load`: from a name to a model."""

import os

from wkvlab.core.request import Precision
from wkvlab.models.checkpoint import read_checkpoint
from wkvlab.models.formats.common import Progress, no_progress
from wkvlab.models.model import Model
from wkvlab.models.model.weights import checked_precision
from wkvlab.models.placement import Placement


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: object = "cpu",
    dtype: object = None,
    framework: str | None = None,
    precision: Precision = "default",
    norm_eps: float | None = None,
    group_norm_eps: float | None = None,
    state_tuning: str | os.PathLike[str] | None = None,
    entry: str | None = None,
    revision: str | None = None,
    progress: Progress = no_progress,
) -> Model:
    """Read an RWKV-4, 5, 6 or 7 checkpoint. No code from it is ever run.

    Args:
        path_or_hub_id: A `.pth`, `.safetensors`, GGUF or rwkv.cpp file, a shard index, a folder,
            or a Hugging Face id ("owner/name" or "owner/name/file").
        device: "cpu", or a GPU as torch names it.
        dtype: By default float32 on the CPU and bfloat16 on a GPU.
        framework: "numpy" or "torch"; by default NumPy on the CPU and torch on a GPU.
        precision: What the WKV is given, as for `wkv7`, unless a call names another.
        norm_eps: Of the layer norms; by default what `config.json` says, or else 1e-5.
        group_norm_eps: Of the head norm; by default what `config.json` implies, or else 64e-5.
        state_tuning: A file of `time_state` tensors, which every sequence then starts from.
        entry: Which weights to take from a file that holds several sets, such as "ema".
        revision: The branch, tag or commit of a Hugging Face id.
        progress: Called with (stage, done, total).
    """
    Placement.choose(device, dtype, framework)  # refuse bad options before any download
    checked_precision(precision)
    checkpoint = read_checkpoint(
        path_or_hub_id,
        norm_eps=norm_eps,
        group_norm_eps=group_norm_eps,
        state_tuning=state_tuning,
        entry=entry,
        revision=revision,
        progress=progress,
    )
    model = Model(
        checkpoint.tensors,
        device=device,
        dtype=dtype,
        framework=framework,
        precision=precision,
        progress=progress,
        **vars(checkpoint.epsilons),
    )
    model.source, model.files = checkpoint.files[0], tuple(checkpoint.files)
    return model
