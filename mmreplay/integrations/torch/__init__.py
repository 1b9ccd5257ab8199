"""Batches as PyTorch tensors on any device, and a dataset for `DataLoader`."""

from mmreplay._util.imports import needing

with needing("torch>=2.3"):
    import torch  # noqa: F401

from mmreplay.integrations.torch._dataset import ReplayDataset
from mmreplay.integrations.torch._on_device import OnDevice
from mmreplay.integrations.torch._transfer import to_tensors

__all__ = ["OnDevice", "ReplayDataset", "to_tensors"]
