"""Another commit or environment: its checkout, its imports, and proof of what ran."""
