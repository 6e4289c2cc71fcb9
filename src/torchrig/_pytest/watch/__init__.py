"""`--watch`: hearing of saves, and starting a run for each."""
