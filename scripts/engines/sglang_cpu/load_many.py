"""Reads commands by the names of files, and stores in each what SGLang's loader left the model with, or its error."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch
from engines.parameters import TOWER, held_by, poison, saving_errors
from engines.server import HOST
from engines.sglang_cpu import launch

FLAGS = ["--disable-radix-cache", "--skip-tokenizer-init", "--host", HOST]


def stop_after_loading(file: str) -> None:
    from engines.sglang_cpu.loading import DefaultModelLoader, _in_stored_order

    def load(model, weights, device, *_, **__):
        poison(model)
        DefaultModelLoader.load_weights_only(
            model, ((name, x) for name, x in weights if not TOWER.search(name)), device
        )
        torch.save(held_by(model) | dict(_in_stored_order(model)), file)
        os._exit(0)

    DefaultModelLoader.load_weights_and_postprocess = staticmethod(load)


def allow_mistral_large() -> list[str]:
    """It is built only with the GPU's indexer and attention backend. Neither is run."""
    from sglang.srt.layers.attention.dsa import dsa_indexer

    indexer, on_a_gpu = dsa_indexer.Indexer, mock.patch.object(dsa_indexer, "_is_cuda", True)
    indexer._can_use_dsa_indexer_fusion = on_a_gpu(indexer._can_use_dsa_indexer_fusion)
    return ["--attention-backend=dsa"]


def load_each(_: object) -> None:
    """As its own benchmark builds a model, without a scheduler or a server. Each gets a fork."""
    from sglang.benchmark.model_batch import _load_rank_model
    from sglang.srt.server_args import PortArgs, prepare_server_args

    for file, words in json.load(sys.stdin).items():
        if child := os.fork():
            os.waitpid(child, 0)
            continue
        stop_after_loading(file)
        with saving_errors(file):
            sparse = allow_mistral_large() if Path(words[1], "params.json").exists() else []
            arguments = prepare_server_args([*words, *FLAGS, *sparse])
            arguments.resolve_once()
            _load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, set_cpu_affinity=False)
        os._exit(0)


if __name__ == "__main__":
    launch.answer = load_each
    launch.main("engines.sglang_cpu.patches")
