"""Seeded language models of six architectures, small enough to run hundreds of times."""

import copy

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

VOCABULARY = 256
COMMON = dict(vocab_size=VOCABULARY, hidden_size=64, num_hidden_layers=2, initializer_range=0.1)
COMMON |= dict(pad_token_id=0, bos_token_id=1, eos_token_id=2)
ATTENTION = dict(num_attention_heads=4, num_key_value_heads=2, head_dim=16, intermediate_size=64)
ARCHITECTURES = {
    "Llama": ATTENTION,
    "GPT2": dict(num_attention_heads=4),
    "Gemma2": ATTENTION | dict(sliding_window=6, attn_logit_softcapping=None),
    "Mixtral": ATTENTION | dict(num_local_experts=8),
    "Glm4Moe": ATTENTION
    | dict(n_routed_experts=16, num_experts_per_tok=4, moe_intermediate_size=32)
    | dict(first_k_dense_replace=0),
    "Mamba2": dict(num_heads=8, head_dim=16, state_size=8, n_groups=1, chunk_size=8),
}
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


class Small:
    """`model` in the dtype, and `trusted`: the same weights in float32, with eager attention."""

    def __init__(self, architecture, dtype, seed):
        torch.manual_seed(seed)
        config = getattr(transformers, f"{architecture}Config")
        config = config(**COMMON | ARCHITECTURES[architecture])
        self.model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
        self.trusted = copy.deepcopy(self.model).float()
        self.recurrent = architecture == "Mamba2"
        if not self.recurrent:
            self.trusted.set_attn_implementation("eager")
        self.dtype, self.seed = dtype, seed
        self.requests = [torch.randint(3, VOCABULARY, (n,)) for n in (9, 3, 6)]
        self.ids = torch.randint(3, VOCABULARY, (2, 16))

    def layer(self):
        """The name of a linear layer inside a block, chosen by the seed."""
        kinds = torch.nn.Linear | transformers.pytorch_utils.Conv1D
        names = [name for name, m in self.model.named_modules() if isinstance(m, kinds)][:-1]
        return names[torch.randint(len(names), (), generator=torch.manual_seed(self.seed))]

    def after(self, name, change):
        """Pass what a module returns through `change`."""
        module = self.model.get_submodule(name)
        forward = module.forward
        module.forward = lambda *args, **kwargs: change(forward(*args, **kwargs))

    def oracle(self, ids):
        return self.trusted(ids[None], use_cache=False).logits[0]

    def serve(self, batch):
        side = "right" if self.recurrent else "left"
        ids = pad_sequence(batch, True, padding_side=side)
        mask = pad_sequence([torch.ones_like(r) for r in batch], True, padding_side=side)
        positions = {} if self.recurrent else {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        logits = self.model(ids, attention_mask=mask, use_cache=False, **positions).logits
        return [row[keep.bool()] for row, keep in zip(logits, mask, strict=True)]

    def full(self, tokens, prompt):
        return self.model(tokens, use_cache=False).logits[:, prompt - 1 : -1].unbind(1)

    def cached(self, tokens, prompt):
        name, cache, steps = "cache_params" if self.recurrent else "past_key_values", None, []
        for part in (tokens[:, :prompt], *tokens[:, prompt:-1].split(1, dim=1)):
            result = self.model(part, use_cache=True, **{name: cache})
            cache = result[name]
            steps.append(result.logits[:, -1])
        return steps
