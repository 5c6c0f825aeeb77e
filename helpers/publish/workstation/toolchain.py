"""Refuse a build that cannot work, before it has cost any time."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import torch

from helpers.runtime.errors import InputError

ADVICE = "activate the environment from environment.yml, which has it"


def check_compilers() -> None:
    from torch.utils.cpp_extension import CUDA_HOME

    if torch.version.cuda is None:
        raise InputError(f"the kernels need a CUDA build of torch, not this one; {ADVICE}")
    nvcc = Path(CUDA_HOME or os.devnull, "bin", "nvcc")
    if not nvcc.is_file():
        raise InputError(f"nvcc, the CUDA compiler, is not on the path or in CUDA_HOME; {ADVICE}")
    said = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    major = torch.version.cuda.partition(".")[0]
    if not re.search(rf"release {major}\.", said):
        raise InputError(f"torch needs the compiler of CUDA {major}, and {nvcc} is not; {ADVICE}")
    if not shutil.which(os.environ.get("CXX", "c++").split()[0]):
        raise InputError(f"there is no C++ compiler; {ADVICE}")


def this_card() -> str:
    """The compute capability of the card that the chapters will use, such as "9.0"."""
    if not torch.cuda.is_available():
        raise InputError("torch sees no GPU to build for; name one with --arch, such as 9.0")
    return "{}.{}".format(*torch.cuda.get_device_capability())
