"""The pytest plugin. The files here are shared by the controller and its children."""
