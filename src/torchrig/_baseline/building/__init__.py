"""`--build`: what a build is made from, running it, and keeping what it made."""
