"""vLLM's command line, ready to be forked."""

import os
from importlib import import_module

from engines.forks import answer

PRELOADED = """entrypoints.cli.serve v1.engine.core v1.executor.multiproc_executor v1.worker.cpu_worker
v1.worker.cpu.standalone_model_runner model_executor.models.deepseek_v2"""


def main() -> None:
    if file := os.environ.get("SAVE_MODEL") or os.environ.get("SAVE_DRAFT"):
        import_module("engines.vllm_cpu.loading").save(file, draft="SAVE_DRAFT" in os.environ)
    else:
        import_module("vllm.entrypoints.cli.main").main()


import_module("vllm.plugins").load_general_plugins()
for name in PRELOADED.split():
    import_module(f"vllm.{name}")
answer(main)
