"""What runs in the user's own process: it starts collectors and workers, and paces them."""
