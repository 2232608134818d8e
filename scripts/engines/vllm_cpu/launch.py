"""What a CPU adds to a `vllm serve` command. Run as a program, it stands for `vllm`."""

import os
import sys

from engines.environment import environment
from engines.server import HOST

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": HOST,
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",  # so that it keeps Triton without a GPU
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a single rank runs in the engine's process
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
CPU_FLAGS = [
    "--enforce-eager",
    '-cc.custom_ops=["none"]',
    "--kv-cache-memory-bytes=64M",
    "--max-model-len=512",
]


if __name__ == "__main__":
    program = environment("vllm") / "bin/vllm"
    os.execve(program, [program, *sys.argv[1:], *CPU_FLAGS, "--host", HOST], os.environ | ENVIRONMENT)
