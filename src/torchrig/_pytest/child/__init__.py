"""What runs in the collector and in workers."""
