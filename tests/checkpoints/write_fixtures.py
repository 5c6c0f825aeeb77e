"""Write the small quantised checkpoints that the tests and the NVFP4 chapter read.

Each comes from the real tool, with seeded weights. `expected.safetensors`, beside the folders,
holds some of their weights as that tool's own decoder gives them. In an environment of its own:

    pip install torch==2.13.0 transformers==5.17.0 nvidia-modelopt==0.49.0 \
        llmcompressor==0.15.0 torchao==0.18.0
    python tests/checkpoints/write_fixtures.py
"""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import modelopt.torch.quantization as mtq
import torch
from compressed_tensors.compressors import ModelCompressor
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked
from transformers import (
    AutoModelForCausalLM,
    DeepseekV4Config,
    FineGrainedFP8Config,
    LlamaConfig,
    PreTrainedTokenizerFast,
)

FIXTURES = Path(__file__).with_name("fixtures")
SAMPLE = Path(__file__).parents[2] / "helpers/systems/deepseek_v4/exports/deepseek-v4-nvfp4"
MODULE = "model.layers.0.mlp.down_proj"
TOKENS = torch.randint(32, (4, 160), generator=torch.Generator().manual_seed(0))


def seeded(config):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.config.architectures = [type(model).__name__]
    return model


def llama(hidden=32, inner=160):
    """`inner` is no multiple of 128, so block-wise FP8 ends in a partial block."""
    sizes = dict(hidden_size=hidden, intermediate_size=inner, head_dim=32, num_attention_heads=1)
    return seeded(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes))


def deepseek():
    yarn = dict(type="yarn", factor=16, original_max_position_embeddings=65536)
    config = DeepseekV4Config(
        **dict(vocab_size=32, hidden_size=64, num_hidden_layers=3, q_lora_rank=32),
        **dict(
            num_attention_heads=2, head_dim=128, qk_rope_head_dim=16, o_groups=2, o_lora_rank=128
        ),
        **dict(n_routed_experts=2, num_experts_per_tok=2, moe_intermediate_size=16, hc_mult=2),
        **dict(index_n_heads=2, index_head_dim=32, index_topk=8, num_hash_layers=0),
        compress_ratios=[128, 4, 0],
        rope_scaling=yarn | dict(beta_fast=32, beta_slow=1),
    )
    return seeded(config)


def modelopt(model, recipe, folder):
    mtq.quantize(model, copy.deepcopy(recipe), lambda model: model(TOKENS))
    export_hf_checkpoint(model, export_dir=folder)
    return load_file(folder / "model.safetensors")


def modelopt_decoded(name, tensors):
    weight, scale = tensors[f"{MODULE}.weight"], tensors[f"{MODULE}.weight_scale"]
    shape = torch.Size([len(weight), weight.shape[1] * (2 if "fp4" in name else 1)])
    if name == "nvfp4":
        second = tensors[f"{MODULE}.weight_scale_2"]
        options = dict(scale=scale, double_scale=second, block_sizes={-1: 16})
        return NVFP4QTensor(shape, torch.float32, weight).dequantize(**options)
    if name == "mxfp4":
        options = dict(scale=scale.reshape(-1, 1), block_sizes={-1: 32})
        return MXFP4QTensor(shape, torch.float32, weight).dequantize(**options)
    options = dict(scale=scale.reshape(-1, 1))
    if name == "fp8-block":
        options = dict(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return FP8QTensor(shape, torch.float32, weight).dequantize(**options)


def llm_compressor(scheme, folder):
    from tokenizers import Tokenizer, models

    with tempfile.TemporaryDirectory() as source:
        llama(*((160, 160) if scheme == "FP8_BLOCK" else ())).save_pretrained(source)
        model = AutoModelForCausalLM.from_pretrained(source)
        oneshot(
            model=model,
            processor=PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE())),
            recipe=QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"]),
            dataset=torch.utils.data.DataLoader([{"input_ids": row} for row in TOKENS]),
        )
        model.save_pretrained(folder, save_compressed=True)
    ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return model.get_submodule(MODULE).weight.data


def transformers_fp8(folder):
    """DeepSeek's block layout. transformers' quantiser takes only whole blocks."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    config = FineGrainedFP8Config(weight_block_size=(64, 128))
    quantizer = FineGrainedFP8HfQuantizer(config)
    tensors = Fp8Quantize(quantizer).convert({f"{MODULE}.weight": [torch.randn(128, 256)]})
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config.to_dict()}))
    return Fp8Dequantize(quantizer)._dequantize_one(*tensors.values(), output_dtype=torch.float32)


def torchao_nvfp4(folder):
    weight = torch.randn(40, 160)
    packed = NVFP4Tensor.to_nvfp4(
        weight, per_tensor_scale=per_tensor_amax_to_scale(weight.abs().max())
    )
    parts = {
        "qdata": packed.qdata,
        "scale": packed.scale,
        "per_tensor_scale": packed.per_tensor_scale,
    }
    folder.mkdir()
    save_file({f"{MODULE}._weight_{k}": v for k, v in parts.items()}, folder / "model.safetensors")
    return weight, packed.dequantize(torch.float32)


def main():
    for folder in (FIXTURES, SAMPLE):
        shutil.rmtree(folder, ignore_errors=True)
    modelopt(deepseek(), mtq.NVFP4_DEFAULT_CFG, SAMPLE)
    expected = {}
    for name, recipe, sizes in [
        ("nvfp4", mtq.NVFP4_DEFAULT_CFG, ()),
        ("mxfp4", mtq.MXFP4_DEFAULT_CFG, ()),
        ("fp8-tensor", mtq.FP8_DEFAULT_CFG, ()),
        ("fp8-channel", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, ()),
        ("fp8-block", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, (128, 256)),
    ]:
        tensors = modelopt(llama(*sizes), recipe, FIXTURES / f"modelopt-{name}")
        expected[f"modelopt-{name}"] = modelopt_decoded(name, tensors)
    for scheme in ("NVFP4", "MXFP4A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"):
        name = f"compressed-tensors-{scheme.lower().replace('_', '-')}"
        expected[name] = llm_compressor(scheme, FIXTURES / name)
    expected["transformers-fp8-block"] = transformers_fp8(FIXTURES / "transformers-fp8-block")
    expected["unquantised"], expected["torchao-nvfp4"] = torchao_nvfp4(FIXTURES / "torchao-nvfp4")
    expected["scales"] = torch.randint(256, (200, 10), dtype=torch.uint8)
    expected["scales-swizzled"] = to_blocked(expected["scales"])
    save_file({k: v.contiguous() for k, v in expected.items()}, FIXTURES / "expected.safetensors")
    for path in [*FIXTURES.glob("*/*"), *SAMPLE.iterdir()]:
        if path.name in ("generation_config.json", "recipe.yaml"):
            path.unlink()


if __name__ == "__main__":
    main()
