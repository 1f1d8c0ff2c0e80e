"""A real llama.cpp server with a small model, as the session fixtures `llama_server` and `llama_embedder`."""

import json
import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest
from filelock import FileLock

from streamflow.providers.weights import download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SLOTS, SLOT_CONTEXT = 4, 1024
TOOLS = Path(__file__).resolve().parent.parent / ".tools"
INSTALL = "micromamba create -y -p .tools/llama -c conda-forge 'llama.cpp=*=cpu*'"


@pytest.fixture(scope="session")
def llama_server(tmp_path_factory):
    """The server's base URL, ending in /v1. It answers to any model name."""
    yield from serving(tmp_path_factory)


@pytest.fixture(scope="session")
def llama_embedder(tmp_path_factory):
    """Another such server, for embeddings: the mean of the same model's states."""
    yield from serving(tmp_path_factory, "--embeddings", "--pooling", "mean")


def serving(tmp_path_factory, *more_flags):
    program = shutil.which("llama-server", path=f"{os.environ['PATH']}{os.pathsep}{TOOLS / 'llama' / 'bin'}")
    if program is None:
        pytest.fail(f"llama-server is missing: put it on PATH, or run {INSTALL}")
    weights = converted_model()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = {"--model": weights, "--host": "127.0.0.1", "--port": port, "--parallel": SLOTS}
    # On a busy machine, several threads spend their time spinning in wait for one another.
    flags |= {"--ctx-size": SLOTS * SLOT_CONTEXT, "--threads": 1}
    command = [program, *(str(word) for pair in flags.items() for word in pair), "--metrics", *more_flags]
    log = tmp_path_factory.mktemp("llama") / "server.log"
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as server:
        try:
            while not is_healthy(port):
                if server.poll() is not None:
                    pytest.fail(f"llama-server exited:\n{log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_healthy(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with suppress(OSError), direct.open(f"http://127.0.0.1:{port}/health"):
        return True
    return False


def converted_model():
    target = TOOLS / "smollm2.gguf"
    TOOLS.mkdir(exist_ok=True)
    with FileLock(target.with_suffix(".lock")):
        if not target.exists():
            write_gguf(download(MODEL), partial := target.with_suffix(".partial"))
            partial.rename(target)
    return target


def write_gguf(folder, target):
    """Convert a Llama checkpoint that has SmolLM's tokenizer."""
    import gguf

    config = json.loads((folder / "config.json").read_text())
    writer = gguf.GGUFWriter(target, arch="llama")
    for add, key in {
        writer.add_block_count: "num_hidden_layers",
        writer.add_context_length: "max_position_embeddings",
        writer.add_embedding_length: "hidden_size",
        writer.add_feed_forward_length: "intermediate_size",
        writer.add_head_count: "num_attention_heads",
        writer.add_head_count_kv: "num_key_value_heads",
        writer.add_layer_norm_rms_eps: "rms_norm_eps",
        writer.add_rope_freq_base: "rope_theta",
    }.items():
        add(config[key])

    _, tokens, kinds = zip(*sorted(vocabulary(folder)), strict=True)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_add_bos_token(False)
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, values in tensors(folder, config["hidden_size"] // config["num_attention_heads"]):
        writer.add_tensor(names.get_name(name.removesuffix(".weight")) + ".weight", values)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()


def vocabulary(folder):
    from gguf import TokenType

    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    markers = {added["content"] for added in tokenizer["added_tokens"]}
    for token, number in tokenizer["model"]["vocab"].items():
        yield number, token, TokenType.CONTROL if token in markers else TokenType.NORMAL


def tensors(folder, head_size):
    import numpy as np
    import safetensors

    # For rotary embeddings, the checkpoint pairs row i of a head with row i + half; llama.cpp pairs neighbours.
    paired = np.arange(head_size).reshape(2, -1).T.ravel()
    for name, stored in safetensors.deserialize((folder / "model.safetensors").read_bytes()):
        assert stored["dtype"] == "BF16"  # which is the upper half of a float32
        bits = np.frombuffer(stored["data"], np.uint16).astype(np.uint32) << 16
        values = bits.view(np.float32).reshape(stored["shape"])
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            rows = np.arange(len(values))
            values = values[rows - rows % head_size + paired[rows % head_size]]
        yield name, values if values.ndim == 1 else values.astype(np.float16)
