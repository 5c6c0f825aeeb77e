"""Carry to another process the settings by which PyTorch chooses a kernel."""

from dataclasses import dataclass

import torch
from torch.backends import cuda, cudnn

SDPA_BACKENDS = ("flash", "mem_efficient", "math", "cudnn", "overrideable")


@dataclass(frozen=True)
class TorchSettings:
    sdpa_enabled: dict[str, bool]
    sdpa_order: list[int]
    tf32: bool
    cudnn_flags: dict[str, bool]
    deterministic: tuple[bool, bool]
    autocast: dict[str, torch.dtype]
    default_dtype: torch.dtype
    default_device: torch.device
    current_gpu: int | None

    @classmethod
    def current(cls) -> "TorchSettings":
        autocasting = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return cls(
            {name: getattr(torch._C, f"_get_{name}_sdp_enabled")() for name in SDPA_BACKENDS},
            torch._C._get_sdp_priority_order(),
            cuda.matmul.fp32_precision == "tf32",
            {name: getattr(cudnn, name) for name in ("enabled", "benchmark", "deterministic")},
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            {device: torch.get_autocast_dtype(device) for device in autocasting},
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        )

    def apply(self) -> None:
        """Change this process for good."""
        for name, enabled in self.sdpa_enabled.items():
            getattr(torch._C, f"_set_sdp_use_{name}")(enabled)
        torch._C._set_sdp_priority_order(self.sdpa_order)
        cuda.matmul.allow_tf32 = self.tf32
        for name, value in self.cudnn_flags.items():
            setattr(cudnn, name, value)
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        for device, dtype in self.autocast.items():
            torch.set_autocast_enabled(device, True)
            torch.set_autocast_dtype(device, dtype)
            torch.set_autocast_cache_enabled(False)  # no context would end, and clear it
        torch.set_default_dtype(self.default_dtype)
        if self.default_device.type != "cpu":
            torch.set_default_device(self.default_device)
        if self.current_gpu is not None:
            torch.cuda.set_device(self.current_gpu)
