"""Put our attention into a SpecForge model."""

from torch import nn

from helpers.systems.eagle3.attention import Eagle3Attention


def swap_attention(model: nn.Module, kind: type[Eagle3Attention] = Eagle3Attention) -> None:
    """Give SpecForge's EAGLE-3 model our backend, on the very same weights.

    Args:
        model: The `OnlineEagle3Model` that trains, so that it learns which mask to pass. A draft
            model alone will do, if its trainer is then built with `attention_backend="fa"`.
        kind: A subclass to use in its place.

    Raises:
        ValueError: The model has no draft layer, or one that we cannot run. It is then unchanged.
    """
    configured = [module for module in model.modules() if hasattr(module, "attention_backend")]
    layers = [module for module in configured if hasattr(module, "self_attn")]
    if not layers:
        raise ValueError(f"{type(model).__name__} holds no draft layer of SpecForge's")
    if any(module.attention_backend == "usp" for module in configured):
        raise ValueError("this backend does not share a sequence among GPUs, as usp does")
    olds = [layer.get_submodule("self_attn") for layer in layers]
    news = [old if type(old) is kind else kind(old.config) for old in olds]
    for layer, old, new in zip(layers, olds, news, strict=True):
        for name, _ in list(new.named_children()):
            new.set_submodule(name, old.get_submodule(name))
        layer.set_submodule("self_attn", new.train(old.training))
    for module in configured:
        vars(module)["attention_backend"] = "fa"
