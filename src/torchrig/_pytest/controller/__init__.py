"""What runs in the user's own process: it starts workers, follows attempts and reports."""
