"""From samples to estimates and verdicts, with no process involved."""
