"""A plugin that stands for a torch whose allocator is laid out differently."""

from torchrig._probes import allocator

allocator.LIST_OFFSET = 72  # It holds a float there, so the pointer is wild.
