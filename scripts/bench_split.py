"""Time `split` beside `cp -r` of the same checkpoint, which is as many bytes as a linked split writes. Linux only."""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from shutil import rmtree

import psutil

from mlaquant import split


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    options, process = parser.parse_args(), psutil.Process()
    with tempfile.TemporaryDirectory() as name:
        output, before = Path(name, "output"), process.memory_info().rss
        copy = ["cp", "-rL", options.checkpoint, output]
        jobs = {
            "cp -r": lambda: subprocess.run(copy, check=True),
            "cp -r, then sync": lambda: (subprocess.run(copy, check=True), os.sync()),
            "split, which syncs": lambda: split(options.checkpoint, output, ranks=options.ranks),
        }
        times = {job: [] for job in jobs}
        for _ in range(options.repeats):
            for job, work in jobs.items():
                os.sync()
                began = time.perf_counter()
                work()
                times[job].append(time.perf_counter() - began)
                rmtree(output)
    for job, seconds in times.items():
        print(f"{job}: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    print(f"Peak memory over that of the imports: {(peak - before) / 2**20:.0f} MiB")


if __name__ == "__main__":
    main()
