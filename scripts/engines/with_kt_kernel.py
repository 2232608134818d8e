"""What kt-kernel's own loader and CPU kernel make of one layer's routed experts."""

import json
import os
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import torch
from kt_kernel.utils.amx import NativeMoEWrapper


def _unpinned(zeros, *shape, pin_memory=False, **options):
    return zeros(*shape, **options)


def run(folder: str, method: str, layer: int, batch: str, environment: dict[str, str]) -> torch.Tensor:
    config = json.loads(Path(folder, "config.json").read_text())
    experts, (inputs, routes, weights) = config["n_routed_experts"], torch.load(batch)
    tokens, chosen = routes.shape
    NativeMoEWrapper.force_release_loader()  # a failed load leaves the last checkpoint open
    # Pinning memory needs a GPU.
    with patch("torch.zeros", partial(_unpinned, torch.zeros)), patch.dict(os.environ, environment):
        wrapper = NativeMoEWrapper(
            layer_idx=layer,
            num_experts=experts,
            num_experts_per_tok=chosen,
            hidden_size=config["hidden_size"],
            moe_intermediate_size=config["moe_intermediate_size"],
            gpu_experts_mask=None,
            cpuinfer_threads=1,
            threadpool_count=1,
            weight_path=folder,
            chunked_prefill_size=tokens,
            method=method,
        )
        # The AVX2 INT4 kernel crashes once the wrapper has let go of the tensors that it loaded.
        wrapper.loader.load_experts = kept = cache(wrapper.loader.load_experts)
        placement = torch.arange(experts)
        wrapper.load_weights(placement)
    # The wrapper's own forward waits on a CUDA stream. The task takes addresses, so each tensor needs a name.
    count, outputs = torch.tensor([tokens], dtype=torch.int32), torch.full_like(inputs, torch.nan)
    addresses = [tensor.data_ptr() for tensor in (routes, weights, inputs, outputs)]
    wrapper.cpu_infer.submit(wrapper.moe.forward_task(count.data_ptr(), chosen, *addresses, False))
    wrapper.cpu_infer.sync()
    kept.cache_clear()
    return outputs
