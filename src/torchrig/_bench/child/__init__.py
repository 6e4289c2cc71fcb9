"""What runs in a benchmark file's collector, and in the workers that time its cases."""
