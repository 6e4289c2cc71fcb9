"""Other plugins' hooks in a child: what they did at the start, print, and do at the end."""
