"""all-MiniLM-L6-v2 on ONNX Runtime, in f32 and with its dynamic int8 quantisation."""

import functools
import os

import huggingface_hub
import numpy as np
import onnxruntime

from . import weights


@functools.cache
def model_path(int8=False):
    if int8:
        return weights.derived("minilm-int8.onnx", write_int8)
    return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def write_int8(path):
    from onnxruntime import quantization

    quantization.quantize_dynamic(model_path(), path, weight_type=quantization.QuantType.QInt8)


def start(int8=False):
    return onnxruntime.InferenceSession(model_path(int8), providers=["CPUExecutionProvider"])


session = functools.cache(start)


def run(started, ids, mask):
    ids, mask = ids.astype(np.int64), mask.astype(np.int64)
    return started.run(
        None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    )


def minilm(ids, mask, int8=False):
    return run(session(int8), ids, mask)


minilm.weight_bytes = lambda int8=False: os.path.getsize(model_path(int8))


def minilm_from_cold(ids, mask):
    """Starts a session and runs it once. It is freed by the caller, after the clock has stopped."""
    fresh = start()
    return fresh, run(fresh, ids, mask)


def cosine_distance(ids, mask, hidden):
    """One less the least cosine between a text's mean-pooled embedding and its f32 one."""
    a, b = ((x.astype(np.float64) * mask[..., None]).sum(1) for x in (hidden, *minilm(ids, mask)))
    return 1 - np.min((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
