"""SmolLM2-135M-Instruct on llama.cpp, from the safetensors that Bumblebee reads.

The F32 model also judges how far a narrower model's results are from the exact ones.
"""

import ctypes
import functools
import json
import os
import pathlib

import gguf
import llama_cpp
import numpy as np
from safetensors.numpy import load_file

from . import weights

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
THREADS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# Room for a prompt of 512 and what follows it.
POSITIONS = 768

silence = llama_cpp.llama_log_callback(lambda *_message: None)
llama_cpp.llama_log_set(silence, None)
llama_cpp.llama_backend_init()


def write_f32(path):
    folder = pathlib.Path(weights.folder(REPOSITORY))
    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    # Both sides are given token ids.
    writer.add_tokenizer_model("none")

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, value in load_file(folder / "model.safetensors").items():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp rotates neighbours, where the checkpoint pairs the two halves of a head.
            halves = value.reshape(-1, 2, head_size // 2, value.shape[1])
            value = halves.swapaxes(1, 2).reshape(value.shape)
        writer.add_tensor(names.get_name(name, [".weight"]), value.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_narrow(encoding, path):
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{encoding}")
    if llama_cpp.llama_model_quantize(bytes(model_file("F32")), bytes(path), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not write the model in {encoding}")


def model_file(encoding):
    write = write_f32 if encoding == "F32" else functools.partial(write_narrow, encoding)
    return weights.derived(f"smollm2-{encoding}.gguf", write)


@functools.cache
def model(encoding):
    options = llama_cpp.llama_model_default_params()
    options.n_gpu_layers = 0
    loaded = llama_cpp.llama_model_load_from_file(bytes(model_file(encoding)), options)
    if not loaded:
        raise RuntimeError(f"llama.cpp could not load {model_file(encoding)}")
    return loaded


class Context:
    """Sequences that advance together, with llama.cpp's default settings."""

    def __init__(self, encoding, sequences):
        options = llama_cpp.llama_context_default_params()
        options.n_ctx = options.n_batch = sequences * POSITIONS
        options.n_seq_max = sequences
        options.n_threads = options.n_threads_batch = THREADS
        self.handle = llama_cpp.llama_init_from_model(model(encoding), options)
        if not self.handle:
            raise RuntimeError("llama.cpp could not make a context")
        self.batch = llama_cpp.llama_batch_init(options.n_batch, 0, 1)
        vocabulary = llama_cpp.llama_model_get_vocab(model(encoding))
        self.words = llama_cpp.llama_vocab_n_tokens(vocabulary)

    def start(self, ids, wanted=1):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.handle), False)
        self.position = 0
        return self.feed(ids, wanted)

    def feed(self, ids, wanted=1):
        """The logits after each sequence's last `wanted` tokens. The next call overwrites them."""
        batch, length = self.batch, ids.shape[1]
        batch.n_tokens = ids.size
        for at, token in enumerate(ids.ravel().tolist()):
            sequence, step = divmod(at, length)
            batch.token[at], batch.pos[at] = token, self.position + step
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
            batch.logits[at] = step >= length - wanted
        if status := llama_cpp.llama_decode(self.handle, batch):
            raise RuntimeError(f"llama_decode gave status {status}")
        self.position += length
        logits = llama_cpp.llama_get_logits(self.handle)
        return np.ctypeslib.as_array(logits, (len(ids), wanted, self.words))


context = functools.cache(Context)


def next_logits(ids, _mask, encoding):
    return context(encoding, len(ids)).start(ids)[:, 0].copy()


def new_tokens(ids, _mask, encoding, count):
    sequences = context(encoding, len(ids))
    tokens = [sequences.start(ids).argmax(-1)]
    while len(tokens) < count:
        tokens.append(sequences.feed(tokens[-1]).argmax(-1))
    return np.concatenate(tokens, 1)


def weight_bytes(encoding, **_options):
    return llama_cpp.llama_model_size(model(encoding))


next_logits.weight_bytes = new_tokens.weight_bytes = weight_bytes


def log_softmax(logits):
    shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def picked(scores, tokens):
    return np.take_along_axis(scores, tokens[..., None].astype(np.int64), -1)[..., 0]


@functools.cache
def exact_scores(prompts):
    return log_softmax(next_logits(np.array(prompts), None, "F32"))


def divergence(ids, _mask, logits):
    """The mean Kullback-Leibler divergence of the next token from F32's, in nats."""
    exact = exact_scores(tuple(map(tuple, ids.tolist())))
    return (np.exp(exact) * (exact - log_softmax(logits))).sum(-1).mean()


def shortfall(ids, _mask, tokens):
    """How much less likely F32 finds each token than its own choice there, in nats on average."""
    fed = np.concatenate([ids, tokens[:, :-1].astype(ids.dtype)], 1)
    logits = context("F32", len(ids)).start(fed, tokens.shape[1])
    return (logits.max(-1) - picked(logits, tokens)).mean()


def surprise(windows, encoding):
    """The negative log-likelihood of each token but the first of its window."""
    sequence, predicted = context(encoding, 1), windows.shape[1] - 1
    return np.concatenate(
        [
            -picked(log_softmax(sequence.start(window[:, :-1], predicted)), window[:, 1:])
            for window in windows[:, None]
        ]
    )
