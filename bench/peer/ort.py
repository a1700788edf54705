"""all-MiniLM-L6-v2 on ONNX Runtime."""

import functools

import huggingface_hub
import numpy as np
import onnxruntime

TAKES_NUMPY = True


@functools.cache
def model_path():
    return huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def start():
    return onnxruntime.InferenceSession(model_path(), providers=["CPUExecutionProvider"])


session = functools.cache(start)


def run(started, ids, mask):
    ids, mask = ids.astype(np.int64), mask.astype(np.int64)
    return started.run(
        None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    )


def minilm(ids, mask):
    return run(session(), ids, mask)


def minilm_from_cold(ids, mask):
    """Starts a session and runs it once. It is freed by the caller, after the clock has stopped."""
    fresh = start()
    return fresh, run(fresh, ids, mask)
