"""Reads commands by the names of files, and stores in each what SGLang's loader left the model with, or its error."""

import json
import os
import sys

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
            arguments = prepare_server_args([*words, *FLAGS])
            arguments.resolve_once()
            _load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, set_cpu_affinity=False)
        os._exit(0)


if __name__ == "__main__":
    launch.answer = load_each
    launch.main("engines.sglang_cpu.patches")
