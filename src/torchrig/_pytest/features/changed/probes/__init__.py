"""Recording what code, files and variables each test depends on."""
