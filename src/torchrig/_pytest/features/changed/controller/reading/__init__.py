"""What the project, its packages and the environment are like now."""
