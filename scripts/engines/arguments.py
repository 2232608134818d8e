"""An engine's own argument parser, in its own environment: `python -m engines.arguments ENGINE FILE`.

FILE holds a list of commands, each a list of words. For each, it gets an error or how a model would be divided.
"""

import argparse
import io
import json
import sys
from collections.abc import Callable
from contextlib import redirect_stderr
from importlib import import_module
from pathlib import Path
from unittest.mock import Mock

from engines.absent import StandIns

Parse = Callable[[list[str]], dict]


def vllm() -> Parse:
    from vllm.entrypoints.common import cli_args
    from vllm.model_executor.layers.fused_moe import config
    from vllm.reasoning import ReasoningParserManager
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = cli_args.make_arg_parser(FlexibleArgumentParser())
    config.get_dp_group, config.get_tensor_model_parallel_rank = lambda: Mock(rank_in_group=0), lambda: 0

    def parse(words: list[str]) -> dict:
        args = parser.parse_args(words[2:])
        args.subparser, args.mori_ep_v2 = "serve", False  # the second is a field of its config that has no flag
        cli_args.validate_parsed_serve_args(args)
        cli_args.validate_api_server_args(args)
        if args.reasoning_parser:
            ReasoningParserManager.get_reasoning_parser(args.reasoning_parser)
        tp, dp = args.tensor_parallel_size, args.data_parallel_size
        moe = config.FusedMoEParallelConfig.make(tp, 1, dp, 1, args)
        return {"tp": tp, "ep": moe.ep_size, "expert_tp": moe.tp_size, "eplb": moe.enable_eplb, "nodes": args.nnodes}

    return parse


def _sglang_parser() -> argparse.ArgumentParser:
    sys.modules["kernels"] = None  # ours is newer than the engines' transformers can use
    import_module("transformers")  # before it could take a stand-in for an installed package
    StandIns("sglang", "sgl_kernel")
    parser = argparse.ArgumentParser(allow_abbrev=False)
    import_module("sglang.srt.server_args").ServerArgs.add_cli_args(parser)
    return parser


def sglang() -> Parse:
    parser, context = _sglang_parser(), import_module("sglang.srt.runtime_context")

    def parse(words: list[str]) -> dict:
        args = parser.parse_args(words[3:])
        widths = context.parallel_widths_of(args)
        sizes = {"tp": widths["attn_tp_size"], "ep": widths["moe_ep_size"], "expert_tp": widths["moe_tp_size"]}
        return sizes | {"eplb": args.enable_eplb, "nodes": args.nnodes}

    return parse


def ktransformers() -> Parse:
    sys.modules["sglang.srt.configs.utils"] = Mock()  # it registers image processors, which need torchvision
    parser = _sglang_parser()

    def parse(words: list[str]) -> dict:
        args = parser.parse_args(words[3:])
        return {"tp": args.tensor_parallel_size, "cores": args.kt_cpuinfer}

    return parse


def main(engine: str, file: str) -> None:
    parse, found = {"vllm": vllm, "sglang": sglang, "ktransformers": ktransformers}[engine](), []
    for words in json.loads(Path(file).read_text()):
        try:
            with redirect_stderr(printed := io.StringIO()):
                found.append(parse(words))
        except (Exception, SystemExit) as error:
            found.append({"error": (printed.getvalue().splitlines() or [repr(error)])[-1][:200]})
    Path(file).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
