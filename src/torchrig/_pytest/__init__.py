"""The pytest plugin: its controller, template and worker sides."""
