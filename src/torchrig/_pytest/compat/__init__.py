"""pytest's private API, and what other plugins need of torchrig."""
