"""Pretrained weights from the Hugging Face hub, which caches them."""

import functools
import pathlib
import sys

import huggingface_hub
import jax
import numpy as np
from safetensors.numpy import load_file

FILES = ["*config.json", "special_tokens_map.json", "tokenizer.json", "model.safetensors"]


@functools.cache
def folder(repository):
    return huggingface_hub.snapshot_download(repository, allow_patterns=FILES)


def derived(name, write):
    """The path of a model file that `write` makes, once. It is kept beside the peers' packages."""
    path = pathlib.Path(sys.prefix, "models", name)
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_stem(f"{path.stem}-unfinished")
        write(unfinished)
        unfinished.rename(path)
    return path


@functools.cache
def load(repository):
    """Float weights by name, laid out as JAX libraries keep them: {in, out} and HWIO."""
    stored = load_file(f"{folder(repository)}/model.safetensors")
    return {
        name: jax.device_put(np.ascontiguousarray(lay_out(name, value)))
        for name, value in stored.items()
        if value.dtype == np.float32
    }


def lay_out(name, value):
    # Tables are looked up by row, and GPT-2 already stores its matrices as {in, out}.
    if (
        value.ndim < 2
        or "embeddings" in name
        or "embed_" in name
        or name.startswith("transformer.")
    ):
        return value
    return value.transpose(*range(2, value.ndim), 1, 0)
