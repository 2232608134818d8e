"""Reads commands by the names of files, and stores in each what vLLM's loader left the model with, or its error."""

import json
import sys

from engines.parameters import saving_errors
from vllm.plugins import load_general_plugins


def main() -> None:
    load_general_plugins()
    from engines.vllm_cpu.loading import Group, parallel_state, save

    for file, words in json.load(sys.stdin).items():
        sys.argv = words
        with saving_errors(file):
            save(file, draft=False)
        vars(parallel_state).update({name: None for name, x in vars(parallel_state).items() if isinstance(x, Group)})


if __name__ == "__main__":
    main()
