"""Reports as pages that work offline."""
