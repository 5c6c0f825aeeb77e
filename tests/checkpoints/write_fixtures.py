"""Write the small quantised checkpoints that the tests and the NVFP4 chapter read.

Each comes from a real tool's ordinary export of a seeded model. Those in `undecoded/` must be
refused. `expected.safetensors` holds one weight of each of the others, as that tool's own
decoder gives it. In an environment of its own:

    pip install torch==2.13.0 transformers==5.17.0 nvidia-modelopt==0.49.0 \
        llmcompressor==0.15.0 compressed-tensors==0.20.1 torchao==0.18.0 bitsandbytes==0.50.2 \
        auto-round==0.16.1 gguf==0.19.0
    python tests/checkpoints/write_fixtures.py
    python tests/checkpoints/write_pattern_answers.py
"""

import copy
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import gguf
import modelopt.torch.quantization as mtq
import torch
import transformers
from auto_round import AutoRound
from compressed_tensors.compressors import ModelCompressor
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from modelopt.torch.export import export_hf_checkpoint
from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, MXFP8QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig, NVFP4WeightOnlyConfig
from torchao.prototype.mx_formats.utils import to_blocked
from torchao.quantization import Float8WeightOnlyConfig, Int8WeightOnlyConfig
from transformers import AutoModelForCausalLM, DeepseekV4Config, LlamaConfig, TorchAoConfig
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

FIXTURES = Path(__file__).with_name("fixtures")
SAMPLE = Path(__file__).parents[2] / "helpers/systems/deepseek_v4/exports/deepseek-v4-nvfp4"
MODULE = "model.layers.0.mlp.down_proj"
EXPERTS = "model.layers.0.mlp.experts.down_proj"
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


def gpt_oss():
    """Its experts are one stacked parameter, [experts, in, out]."""
    sizes = dict(hidden_size=32, intermediate_size=64, head_dim=32, num_local_experts=2)
    heads = dict(num_attention_heads=1, num_key_value_heads=1, num_experts_per_tok=2)
    return seeded(transformers.GptOssConfig(vocab_size=32, num_hidden_layers=1, **sizes, **heads))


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
    prefix = f"{EXPERTS}_" if name.endswith("stacked") else f"{MODULE}."
    weight = tensors[EXPERTS if name.endswith("stacked") else f"{MODULE}.weight"]
    scale = tensors[f"{prefix}weight_scale"]
    if name == "nvfp4-stacked":  # the export transposed what its quantiser gave
        weight, scale = weight.mT.contiguous(), scale.mT.contiguous()
    shape = torch.Size([*weight.shape[:-1], weight.shape[-1] * (2 if "fp4" in name else 1)])
    if name.startswith("nvfp4"):
        second = tensors[f"{prefix}weight_scale_2"]
        options = dict(scale=scale, double_scale=second, block_sizes={-1: 16})
        values = NVFP4QTensor(shape, torch.float32, weight).dequantize(**options)
        return values.mT if name == "nvfp4-stacked" else values
    if name.startswith("mxfp4"):
        options = dict(scale=scale.reshape(-1, 1), block_sizes={-1: 32})
        return MXFP4QTensor(shape, torch.float32, weight).dequantize(**options)
    if name == "mxfp8":
        return MXFP8QTensor(shape, torch.float32, weight).dequantize(scale=scale)
    options = dict(scale=scale.reshape(-1, *[1] * (weight.ndim - 1)))
    if name == "fp8-block":
        options = dict(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
    return FP8QTensor(shape, torch.float32, weight).dequantize(**options)


@contextmanager
def saved(model):
    with tempfile.TemporaryDirectory() as source:
        model.save_pretrained(source)
        yield source


def tokenizer():
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.BPE()))


def llm_compressor(model, scheme, folder, compress=True):
    settings = dict(targets="Linear", scheme=scheme)
    if isinstance(scheme, dict):
        settings = dict(config_groups={"group_0": scheme | {"targets": ["Linear"]}})
    with saved(model) as source:
        model = AutoModelForCausalLM.from_pretrained(source)
        oneshot(
            model=model,
            processor=tokenizer(),
            recipe=QuantizationModifier(ignore=["lm_head"], **settings),
            dataset=torch.utils.data.DataLoader([{"input_ids": row} for row in TOKENS]),
        )
        model.save_pretrained(folder, save_compressed=compress)
    if compress:
        ModelCompressor.from_pretrained_model(model).decompress_model(model)
    return model.get_submodule(MODULE).weight.data


def on_loading(model, config, folder):
    """Quantise with from_pretrained, and save with save_pretrained."""
    with saved(model) as source:
        options = dict(quantization_config=config, device_map="cpu")
        model = AutoModelForCausalLM.from_pretrained(source, **options)
        model.save_pretrained(folder)
    return model.get_submodule(MODULE).weight


def transformers_fp8(folder):
    """DeepSeek's block layout. The check for a GPU is lifted, as no kernel is run."""
    config = transformers.FineGrainedFP8Config(weight_block_size=(16, 32))
    with patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        on_loading(llama(), config, folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)  # dequantises
    return model.get_submodule(MODULE).weight.data


def write_decoded(expected):
    for name, recipe, model in [
        ("nvfp4", mtq.NVFP4_DEFAULT_CFG, llama()),
        ("mxfp4", mtq.MXFP4_DEFAULT_CFG, llama()),
        ("mxfp8", mtq.MXFP8_DEFAULT_CFG, llama(32, 64)),
        ("fp8-tensor", mtq.FP8_DEFAULT_CFG, llama()),
        ("fp8-channel", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, llama()),
        ("fp8-block", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG, llama(128, 256)),
        ("nvfp4-stacked", mtq.NVFP4_DEFAULT_CFG, gpt_oss()),
        ("mxfp4-stacked", mtq.MXFP4_DEFAULT_CFG, gpt_oss()),
        ("fp8-channel-stacked", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG, gpt_oss()),
    ]:
        tensors = modelopt(model, recipe, FIXTURES / f"modelopt-{name}")
        expected[f"modelopt-{name}"] = modelopt_decoded(name, tensors)
    for scheme in ("NVFP4", "MXFP4A16", "MXFP8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"):
        name = f"compressed-tensors-{scheme.lower().replace('_', '-')}"
        model = llama(*{"FP8_BLOCK": (160, 160), "MXFP8": (32, 64)}.get(scheme, ()))
        expected[name] = llm_compressor(model, scheme, FIXTURES / name)
    name = "compressed-tensors-bf16-frozen"
    expected[name] = llm_compressor(llama(32, 32), "FP8", FIXTURES / name, compress=False)
    expected["transformers-fp8-block"] = transformers_fp8(FIXTURES / "transformers-fp8-block")
    fp4 = dict.fromkeys(["activation_dtype", "weight_dtype"], torch.float4_e2m1fn_x2)
    for name, recipe, model in [
        ("torchao-nvfp4", NVFP4WeightOnlyConfig(), llama(144, 96)),  # 2 x 2 tiles, both padded
        ("torchao-mxfp4", MXDynamicActivationMXWeightConfig(**fp4), llama()),
        ("torchao-mxfp8", MXDynamicActivationMXWeightConfig(), llama(32, 64)),
        ("torchao-fp8-channel", Float8WeightOnlyConfig(), llama(32, 64)),
    ]:
        # It tries its exceptions on parameters' names, so that "v_proj" excludes nothing.
        config = TorchAoConfig(recipe, ["lm_head", "k_proj.weight", "v_proj"])
        expected[name] = on_loading(model, config, FIXTURES / name).dequantize(torch.float32)
    expected["unquantised"] = llama(144, 96).get_submodule(MODULE).weight.data


def write_undecoded(folder):
    bnb = transformers.BitsAndBytesConfig
    nf4 = dict(bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage="bfloat16")
    for name, config in [
        ("bitsandbytes-nf4", bnb(load_in_4bit=True, bnb_4bit_use_double_quant=True, **nf4)),
        ("bitsandbytes-fp4", bnb(load_in_4bit=True)),
        ("bitsandbytes-int8", bnb(load_in_8bit=True)),
        ("torchao-int8", TorchAoConfig(Int8WeightOnlyConfig(version=2))),
    ]:
        on_loading(llama(32, 32), config, folder / name)
    int4 = {"weights": dict(num_bits=4, strategy="group", group_size=32, symmetric=False)}
    llm_compressor(llama(32, 32), int4, folder / "compressed-tensors-int4")
    llm_compressor(llama(32, 32), "W8A8", folder / "compressed-tensors-int8")
    modelopt(llama(32, 32), mtq.INT8_SMOOTHQUANT_CFG, folder / "modelopt-int8")
    for name in ("gptq", "awq"):
        with saved(llama(32, 32)) as source, tempfile.TemporaryDirectory() as target:
            model = AutoModelForCausalLM.from_pretrained(source)
            rounder = AutoRound(model, tokenizer(), group_size=32, iters=0, disable_opt_rtn=True)
            rounder.quantize_and_save(target, format=f"auto_{name}")
            shutil.copytree(next(Path(target).rglob("config.json")).parent, folder / name)


def write_gguf(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tensor("output_norm.weight", torch.ones(8).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main():
    for folder in (FIXTURES, SAMPLE):
        shutil.rmtree(folder, ignore_errors=True)
    modelopt(deepseek(), mtq.NVFP4_DEFAULT_CFG, SAMPLE)
    expected = {}
    write_decoded(expected)
    expected["scales"] = torch.randint(256, (200, 10), dtype=torch.uint8)
    expected["scales-swizzled"] = to_blocked(expected["scales"])
    save_file({k: v.contiguous() for k, v in expected.items()}, FIXTURES / "expected.safetensors")
    write_undecoded(FIXTURES / "undecoded")
    write_gguf(FIXTURES / "undecoded/model.gguf")
    for path in [*FIXTURES.rglob("*"), *SAMPLE.iterdir()]:
        if path.name.startswith(("generation_config", "recipe", "tokenizer", "quantization_")):
            path.unlink()


if __name__ == "__main__":
    main()
