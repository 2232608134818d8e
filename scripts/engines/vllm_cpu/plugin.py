"""A vLLM plugin that lets its CUDA wheel serve 4-bit checkpoints on an x86 CPU. Every process of a server loads it."""

import os
import sys

import torch


def register() -> None:
    from engines.vllm_cpu import products
    from vllm.model_executor.models import registry
    from vllm.platforms.cpu import CpuPlatform

    products.install()
    torch.cpu._is_amx_tile_supported = lambda: False  # its kernels are not built
    torch.cpu._is_avx512_supported = lambda: True  # it asks before an FP8 cache, whose kernel is built for AVX2 here
    torch.compiler.set_stance("force_eager")  # the sampler compiles even under --enforce-eager
    check = CpuPlatform.check_and_update_config.__func__

    def check_and_update_config(cls, config):
        check(cls, config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # so that nothing is imported twice

    CpuPlatform.check_and_update_config = classmethod(check_and_update_config)
    # Triton for CPUs is on no package index. vLLM has a model runner that does without, which it keeps for other CPUs.
    # That one cannot speculate, so then the GPU's runner has its kernels interpreted.
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda _: "--speculative-config" not in sys.argv)
    registry._run_in_subprocess = lambda inspect: inspect()
