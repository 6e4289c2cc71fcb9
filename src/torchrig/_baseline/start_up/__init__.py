"""On the path of the interpreters that a compared case starts."""
