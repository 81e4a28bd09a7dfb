"""Starts one rank of an Eggroll job: joins the process group, then runs the job's script.

Usage: python THIS SCRIPT [ARGUMENT...]
"""

import os
import runpy
import sys

import torch
import torch.distributed as dist


def main() -> None:
    del sys.argv[0]
    backend = os.environ.get("EGGROLL_DEEPSPEED_BACKEND") or ("nccl" if torch.cuda.is_available() else "gloo")
    os.environ["EGGROLL_DEEPSPEED_BACKEND"] = backend
    # The environment leads torch's own store client to the first node's proxy.
    dist.init_process_group(backend)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
    # Not after a failure: that could wait for ranks which wait for this one.
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
