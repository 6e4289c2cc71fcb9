"""torchrig's two small C libraries, which are compiled on first use, and their Python sides."""
