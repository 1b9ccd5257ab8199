"""Batches as PyTorch tensors on any device, and a dataset for `DataLoader`."""

from mmreplay._base.extras import needing

with needing("torch>=2.3"):
    import torch  # noqa: F401

from mmreplay.integrations.torch._cargo import to_tensors
from mmreplay.integrations.torch._dataset import ReplayDataset
from mmreplay.integrations.torch._on_device import OnDevice

__all__ = ["OnDevice", "ReplayDataset", "to_tensors"]
