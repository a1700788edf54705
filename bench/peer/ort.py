"""all-MiniLM-L6-v2 on ONNX Runtime."""

import functools

import huggingface_hub
import numpy as np
import onnxruntime

TAKES_NUMPY = True


@functools.cache
def session():
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])


def minilm(ids, mask):
    ids, mask = ids.astype(np.int64), mask.astype(np.int64)
    return session().run(
        None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    )
