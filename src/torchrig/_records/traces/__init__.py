"""Reading a trace: its events, its spans and its memory."""
