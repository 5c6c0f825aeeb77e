"""Compare a checkpoint's names and shapes with those of the model that its config describes.

Where that model cannot be built, layers and experts are still checked by their numbers.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from helpers.checkpoints.audit_report import AuditFinding
from helpers.checkpoints.formats import Shape, Unpacked
from helpers.checkpoints.loader import (
    MOST_LAYERS,
    Target,
    build,
    convert,
    layer_count,
    prefixed_names,
    sections,
    stacks_experts,
    targets_of,
)
from helpers.checkpoints.reader import ADAPTER, INDEX, NUMBERED, Checkpoint, read_index
from helpers.numerics.report import Skip
from helpers.runtime.text import counted, some_of

NUMBER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
# Published checkpoints often lack these, which a model's usual outputs do not depend on.
OPTIONAL = re.compile(r"(num_batches_tracked|masked_spec_embed|\bpooler\.dense\.\w+)$")
# What quantisers add to a model. The audit's other checks cover these.
QUANTISER_STATE = re.compile(r"(scale|zero_point|amax|weight_shape|\.[kv]_bias)$")
# A numbered block with modules inside it. An nn.Sequential leaves gaps, but has no such depth.
LAYER = re.compile(r"((?:.*?\.)??(?:layers?|h|blocks?))\.(\d{1,4})\.\w+\.")
EXPERT = re.compile(r"(.*\.experts)\.(\d{1,4})\.(.+)")
TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")
DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_modules", "mtp_num_layers", "num_mtp_layers")
Keys = dict[str, list[str]]  # stored names, by the source pattern of the converter that takes them


def against_model(
    checkpoint: Checkpoint, tensors: Mapping[str, Unpacked]
) -> tuple[list[AuditFinding], list[str]]:
    """Return the findings, and a sentence for each check that could not be made."""
    if _is_a_part(checkpoint):
        return [], ["whether the model is complete, as this file is only a part of one"]
    try:
        model = build(checkpoint.config)
    except Skip as reason:
        why = str(reason)
    else:
        placement = _Placement(model, tensors, checkpoint)
        if not placement.has_other_names():
            return placement.result()
        why = f"the tensors do not have the names that {type(model).__name__} uses"
    findings = list(_misnumbered(tensors, checkpoint.config))
    return findings, [f"shapes, and which tensors a layer needs, as {why}"]


def _is_a_part(checkpoint: Checkpoint) -> bool:
    """Return whether it is an adapter, or one file that was named out of several."""
    if checkpoint.shards == [ADAPTER]:
        return True
    if checkpoint.is_folder or checkpoint.index:
        return False
    (name,), index = checkpoint.shards, checkpoint.folder / INDEX
    listed = set(read_index(index).values()) if index.is_file() else set()
    return bool(NUMBERED.fullmatch(name)) or listed > {name}


class _Placement:
    """The stored tensors, placed in a model as `from_pretrained` would place them."""

    def __init__(self, model: Any, tensors: Mapping[str, Unpacked], checkpoint: Checkpoint) -> None:
        self.model, self.tensors, self.settings = model, tensors, checkpoint.config
        self.state = model.state_dict(keep_vars=True)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.targets = targets_of(tensors, model, self.state)
        self.unplaced = {k: t.name for k, t in self.targets.items() if t.name not in self.state}
        self.source = f"config.json's {type(model).__name__}"
        # Whether the files are for another loader, which may lay out a module in its own way.
        usual = all(shard.rpartition("/")[2].startswith("model") for shard in checkpoint.shards)
        self.foreign = "auto_map" in self.settings or not usual
        self.filled: set[str] = set()
        self.unshaped: list[str] = []

    def has_other_names(self) -> bool:
        """Return whether most tensors are named for another loader."""
        return self.foreign and 2 * len(self.unplaced) > len(self.tensors)

    def result(self) -> tuple[list[AuditFinding], list[str]]:
        """Return the findings, and a sentence for each check that could not be made."""
        findings = list(self._shapes())
        extra = {key: block for key in self.unplaced if (block := self._extra_block(key))}
        for block, count in Counter(extra.values()).items():
            message = f"{counted(count, 'tensor')} stored, but {self.source} has no such layer"
            findings.append(AuditFinding(block, "extra-layer", message))
        unused = [k for k in self.unplaced if k not in extra and not QUANTISER_STATE.search(k)]
        absent = self._absent()
        doubtful = self._laid_out_otherwise(absent, unused)
        optional = [name for name in absent if OPTIONAL.search(name)]
        findings += self._missing([n for n in absent if n not in doubtful and n not in optional])
        gaps = {
            "the shapes of {}, whose packing or conversion is not known": self.unshaped,
            "{} of the model, which may be stored in another layout": list(doubtful),
            "{} of the model, absent but not needed for its usual outputs": optional,
            f"the names and shapes of {{}} that {type(self.model).__name__} does not load": unused,
        }
        if doubtful:
            findings += [f for f in _misnumbered(unused, {}) if f.code == "missing-tensor"]
        return findings, [
            f"{what.format(counted(len(names), 'tensor'))}: {some_of(names, 2)}"
            for what, names in gaps.items()
            if names
        ]

    def _shapes(self) -> Iterator[AuditFinding]:
        """Yield what is wrong with the tensors that have a place, and note the places filled."""
        converted: dict[str, Keys] = defaultdict(lambda: defaultdict(list))
        for key, target in self.targets.items():
            if key in self.unplaced:
                continue
            self.filled.add(target.name)
            if target.converter:
                converted[target.name][target.pattern].append(key)
            else:
                yield from self._shape(key, self.tensors[key].shape, target.name)
        for keys in converted.values():
            target = self.targets[next(iter(keys.values()))[0]]
            check = self._stacked if stacks_experts(target.converter) else self._converted
            yield from check(target, keys)

    def _shape(self, key: str, shape: Shape | None, name: str) -> Iterator[AuditFinding]:
        wanted = tuple(self.state[name].shape)
        owner = self.modules[name.rpartition(".")[0]]
        # Quantisers transpose stacked experts and GPT-2's Conv1D weights to suit their kernels.
        either_way = self.tensors[key].quantised and (len(wanted) > 2 or hasattr(owner, "nf"))
        if shape is None:
            self.unshaped.append(key)
        elif shape != wanted and not (either_way and (*shape[:-2], *shape[:-3:-1]) == wanted):
            loaded = "" if shape == self.tensors[key].shape else f" as part of {name}"
            message = f"{key} gives {list(shape)}{loaded}, but {self.source} has {list(wanted)}"
            yield AuditFinding(_module(key), "wrong-shape", message)

    def _stacked(self, target: Target, keys: Keys) -> Iterator[AuditFinding]:
        """Yield each expert that is absent, surplus or unlike the rest, and check one's shape."""
        count, typical = len(self.state[target.name]), {}
        for pattern, group in keys.items():
            by_number = {_expert_number(key): key for key in group}
            for number in (n for n in range(count) if n not in by_number):
                message = f"{self.source} has {count:,} experts, but this one's tensor is absent"
                yield AuditFinding(
                    _module(_renumbered(group[0], number)), "missing-tensor", message
                )
            for key in (key for number, key in by_number.items() if number >= count):
                message = f"it is stored, but {self.source} has {count:,} experts"
                yield AuditFinding(_module(key), "extra-layer", message)
            shapes = {key: shape for key in group if (shape := self.tensors[key].shape) is not None}
            self.unshaped += [key for key in group if key not in shapes]
            for usual, _ in Counter(shapes.values()).most_common(1):
                typical[pattern] = [next(key for key in shapes if shapes[key] == usual)]
                for key in (key for key in shapes if shapes[key] != usual):
                    message = f"{key} is {list(shapes[key])}, but other experts have {list(usual)}"
                    yield AuditFinding(_module(key), "wrong-shape", message)
        if len(typical) == len(keys):
            yield from self._converted(target, typical, experts=count)

    def _converted(self, target: Target, keys: Keys, experts: int = 0) -> Iterator[AuditFinding]:
        """Run the loader's conversion on meta tensors. With `experts`, one stands for them all."""
        converter, stored = target.converter, [key for group in keys.values() for key in group]
        first, *others = converter.target_patterns
        self.filled.update(target.name.replace(first, other) for other in others)
        shapes = {key: shape for key in stored if (shape := self.tensors[key].shape) is not None}
        lacking = [pattern for pattern in converter.source_patterns if pattern not in keys]
        if lacking and any(type(op).__name__ == "Concatenate" for op in converter.operations):
            message = f"{target.name} is made of {stored[0]} and {lacking[0]}, which is absent"
            yield AuditFinding(_module(target.name), "missing-tensor", message)
            return
        if len(shapes) < len(stored):
            self.unshaped += stored
            return
        try:
            outputs = convert(
                converter,
                target.name,
                self.model,
                keys,
                lambda key: torch.empty(shapes[key], device="meta"),
            )
        except NotImplementedError:  # it needs values
            self.unshaped += stored
            return
        except (RuntimeError, ValueError, LookupError):
            listed = some_of(f"{key} is {list(shape)}" for key, shape in shapes.items())
            message = f"the loader cannot make {target.name}, as {listed}"
            yield AuditFinding(_module(stored[0]), "wrong-shape", message)
            return
        self.filled.update(outputs)
        for name in outputs.keys() & self.state.keys():
            shape = (experts, *outputs[name].shape[1:]) if experts else tuple(outputs[name].shape)
            yield from self._shape(stored[0], shape, name)

    def _extra_block(self, key: str) -> str | None:
        """Return the layer that a tensor is in, if that lies past the end of the model's list."""
        name = self.unplaced[key]
        if _matches(self.model._keys_to_ignore_on_load_unexpected, name):
            return None
        for match in NUMBER.finditer(name):
            path = name[: match.start() - 1]
            for spelling in prefixed_names(path, self.model.base_model_prefix):
                blocks = self.modules.get(spelling)
                if isinstance(blocks, torch.nn.ModuleList) and int(match[0]) >= len(blocks):
                    drafts = _draft_layers(self.settings) if path.endswith("layers") else 0
                    return None if int(match[0]) < len(blocks) + drafts else name[: match.end()]
        return None

    def _absent(self) -> list[str]:
        """Return the model's tensors that nothing fills. Tied ones need one stored copy."""
        tied = self.model.all_tied_weights_keys
        filled = {id(self.state.get(tied.get(n, n))) for n in self.filled & self.state.keys()}
        excused = self.model._keys_to_ignore_on_save or ()
        return [
            name
            for name, tensor in self.state.items()
            if name not in self.filled
            and id(self.state.get(tied.get(name, name), tensor)) not in filled
            and name not in excused
            and not _matches(self.model._keys_to_ignore_on_load_missing, name)
        ]

    def _laid_out_otherwise(self, absent: list[str], unused: list[str]) -> dict[str, None]:
        """Return the absent tensors beside which a quantiser or another loader has put its own."""
        quantised = any(tensor.quantised for tensor in self.tensors.values())
        if not (quantised or self.foreign):
            return {}
        weights = (key for key in unused if len(self.tensors[key].shape or (0, 0)) > 1)
        places = {self._nearest_module(self.unplaced[key]) for key in weights} - {""}
        if not self.foreign:  # a quantiser rearranges only the inside of a layer
            places = {place for place in places if NUMBER.search(f"{place}.")}
        return {n: None for n in absent if {_parent(n), _parent(_parent(n))} & places}

    def _nearest_module(self, name: str) -> str:
        while name := _parent(name):
            for spelling in prefixed_names(name, self.model.base_model_prefix):
                if spelling in self.modules:
                    return spelling
        return ""

    def _missing(self, names: list[str]) -> Iterator[AuditFinding]:
        """Yield a finding for each tensor, or one for a whole layer."""
        present = {block for name in self.filled for block in _blocks(name)}
        layers: Counter[str] = Counter()
        for name in names:
            if block := next((block for block in _blocks(name) if block not in present), None):
                layers[block] += 1
            else:
                message = f"{self.source} needs {name}, which no file holds"
                yield AuditFinding(_module(name), "missing-tensor", message)
        for block, count in layers.items():
            message = f"{self.source} has this layer, but no file holds its {count:,} tensors"
            yield AuditFinding(block, "missing-layer", message)


def _blocks(name: str) -> list[str]:
    """Return the numbered modules around a tensor that hold further modules, outermost first."""
    return [name[: m.end()] for m in NUMBER.finditer(name) if name[m.end() :].count(".") > 1]


def _expert_number(key: str) -> int:
    return int(NUMBER.findall(key)[-1])


def _renumbered(key: str, number: int) -> str:
    *_, last = NUMBER.finditer(key)
    return f"{key[: last.start()]}{number}{key[last.end() :]}"


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())


def _module(name: str) -> str:
    return name.removesuffix(".weight").removesuffix(".bias")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _draft_layers(settings: Mapping[str, Any]) -> int:
    """Return how many layers for multi-token prediction may follow the model's own."""
    counts = (section.get(key) for section in sections(settings) for key in DRAFT_COUNTS)
    return max((count for count in counts if type(count) is int), default=0)


def _misnumbered(names: Collection[str], settings: Mapping[str, Any]) -> Iterator[AuditFinding]:
    """Yield the gaps in each list of layers or experts, and what the config's counts rule out."""
    text = next((settings[k] for k in TEXT_SECTIONS if isinstance(settings.get(k), dict)), settings)
    if "block_configs" not in text:  # there, a layer may be a no-op with no tensors
        yield from _layer_gaps(names, layer_count(text), _draft_layers(settings))
    count = next((text[key] for key in EXPERT_COUNTS if type(text.get(key)) is int), 0)
    yield from _expert_gaps(names, min(count, MOST_LAYERS))


def _layer_gaps(names: Collection[str], count: int | None, drafts: int) -> Iterator[AuditFinding]:
    lists: dict[str, Counter[int]] = defaultdict(Counter)
    for match in filter(None, map(LAYER.match, names)):
        lists[match[1]][int(match[2])] += 1
    decoder = None  # the list that the config's count is about
    if count and lists:
        fitting = [name for name, seen in lists.items() if count <= max(seen) + 1 <= count + drafts]
        decoder = max(fitting or lists, key=lambda name: lists[name].total())
    for name, seen in lists.items():
        wanted, why = range(min(seen), max(seen)), "the layers around it are stored"
        if count and name == decoder:
            wanted, why = range(min(count, MOST_LAYERS)), f"config.json has {count:,} layers"
            for number in sorted(n for n in seen if n >= count + drafts):
                yield AuditFinding(f"{name}.{number}", "extra-layer", f"it is stored, but {why}")
        for number in (n for n in wanted if n not in seen):
            yield AuditFinding(f"{name}.{number}", "missing-layer", f"it has no tensor, but {why}")


def _expert_gaps(names: Collection[str], count: int) -> Iterator[AuditFinding]:
    lists: dict[str, dict[str, set[int]]] = defaultdict(lambda: defaultdict(set))
    for match in filter(None, map(EXPERT.fullmatch, names)):
        if match[3].endswith(".weight"):
            lists[match[1]][match[3].removesuffix(".weight")].add(int(match[2]))
    for name, parts in lists.items():
        total = max(count, 1 + max(map(max, parts.values())))
        for part, seen in parts.items():
            for number in (n for n in range(total) if n not in seen):
                message = f"its weight is absent, though {len(seen):,} other experts have theirs"
                yield AuditFinding(f"{name}.{number}.{part}", "missing-tensor", message)
