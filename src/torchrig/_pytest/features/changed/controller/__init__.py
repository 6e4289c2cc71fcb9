"""`--changed`: choosing tests by what has changed since they passed."""
