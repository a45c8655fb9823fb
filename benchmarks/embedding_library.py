"""Embeds texts with sentence-transformers, or with fastembed in its own environment.

Its arguments are a hub id, a count of threads and, for fastembed, an ONNX file. For each line of JSON with
texts and a batch size, it writes a line with their float32 vectors in base64.
"""

import base64
import json
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

Embed = Callable[[list[str], int], Any]


def with_sentence_transformers(model: str, threads: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    loaded = SentenceTransformer(model, device="cpu")
    return lambda texts, batch_size: loaded.encode(texts, batch_size=batch_size)


def with_fastembed(model: str, threads: int, file: str) -> Embed:
    from fastembed import TextEmbedding  # type: ignore[import-not-found]
    from fastembed.common import model_description  # type: ignore[import-not-found]
    from huggingface_hub import hf_hub_download

    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", file):
        folder = hf_hub_download(model, name).removesuffix(name)
    source, pooling = model_description.ModelSource(hf=model), model_description.PoolingType.MEAN
    TextEmbedding.add_custom_model(
        model, pooling, normalization=True, sources=source, dim=384, model_file=file
    )
    loaded = TextEmbedding(model, threads=threads, specific_model_path=folder)
    return lambda texts, batch_size: list(loaded.embed(texts, batch_size=batch_size))


def main(model: str, threads: str, file: str | None = None) -> None:
    embed = (
        with_fastembed(model, int(threads), file) if file else with_sentence_transformers(model, int(threads))
    )
    for line in sys.stdin:
        vectors = np.asarray(embed(*json.loads(line)), np.float32)
        print(base64.b64encode(vectors.tobytes()).decode(), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
