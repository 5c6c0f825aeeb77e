"""NVFP4 decoding on a CPU, beside the three libraries that write it.

Run it in the environment that tests/checkpoints/write_fixtures.py describes.
"""

import torch
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from modelopt.torch.quantization.qtensor import NVFP4QTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor

from helpers import compare
from helpers.checkpoints.fp4 import encode
from helpers.performance.timing import time_calls

SIZE, FLOAT = 4096, torch.float32
weight = encode(torch.randn(SIZE, SIZE))
codes, scales, overall = weight.codes, weight.scales, weight.global_scale


def compressed_tensors():
    values = unpack_fp4_from_uint8(codes, SIZE, SIZE, dtype=FLOAT)
    return values.view(SIZE, -1, 16).mul_((scales.float() * overall)[..., None]).view(SIZE, SIZE)


decoders = {
    "casebook": weight.decode,
    "ModelOpt": lambda: NVFP4QTensor(torch.Size([SIZE, SIZE]), FLOAT, codes).dequantize(
        scale=scales, double_scale=overall, block_sizes={-1: 16}
    ),
    "compressed-tensors": compressed_tensors,
    "torchao": lambda: NVFP4Tensor(codes, scales, 16, FLOAT, overall).dequantize(FLOAT),
}
for name, decode in decoders.items():
    assert compare(decode(), weight.decode()).equal, name
for threads in (1, 2):
    torch.set_num_threads(threads)
    times = time_calls(decoders, repeats=7)
    for name, time in times.items():
        print(f"{threads} thread(s), {name}: {time}, {time.median / times['casebook'].median:.1f}x")
