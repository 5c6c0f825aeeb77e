"""Record how compressed-tensors and ModelOpt themselves treat lists of module names.

Run it in the environment that write_fixtures.py describes, after that script.
"""

import json
import random
from pathlib import Path

import torch
from compressed_tensors.utils.match import is_match, match_targets
from modelopt.torch.export.quant_utils import _prefix_wildcard_summarize_exclude_modules

LAYERS = ("self_attn.o_proj", "mlp.gate", "mlp.gate_proj", "mlp.experts.1.up_proj")
NAMES = ["lm_head", *(f"model.layers.{n}.{layer}" for n in (1, 10) for layer in LAYERS)]
PATTERNS = [
    *("lm_head", "model.lm_head", "o_proj", "self_attn.o_proj", "gate", "experts", "Linear"),
    *("model.layers.1", "model.layers.1.self_attn", "model.layers.1.mlp.gate", "model.layers.1.*"),
    *("layers.1.self_attn.o_proj", "*.o_proj", ".*o_proj", r"model\.layers\.\d+\.mlp", "Embedding"),
    *("re:.*gate", "re:.*gate$", "re:o_proj", "re:model.layers.1", r"re:.*\.10\.", "re:.*experts"),
]


def main():
    random.seed(0)
    linear = torch.nn.Linear(1, 1)
    answers = []
    for pattern in PATTERNS:
        ignored = [name for name in NAMES if not is_match(name, linear, "re:.*", [pattern])]
        answers.append({"ask": "compressed-tensors ignore", "list": [pattern], "left": ignored})
    for _ in range(12):
        targets = random.sample([p for p in PATTERNS if p != "Embedding"], 6)
        best = [next(iter(match_targets(name, linear, targets)), None) for name in NAMES]
        answers.append({"ask": "compressed-tensors targets", "list": targets, "best": best})
    for _ in range(24):
        left = sorted(random.sample(NAMES, random.randrange(1, len(NAMES))))
        summary = _prefix_wildcard_summarize_exclude_modules(left, set(NAMES) - set(left))
        answers.append({"ask": "modelopt exclude", "list": sorted(summary), "left": left})
    lines = [json.dumps(line) for line in ({"names": NAMES, "patterns": PATTERNS}, *answers)]
    Path(__file__).with_name("fixtures").joinpath("patterns.jsonl").write_text(
        "\n".join(lines) + "\n"
    )


if __name__ == "__main__":
    main()
