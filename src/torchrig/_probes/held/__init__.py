"""Installed modules that a fork server has imported ahead, and hides until they are asked for.

The server notes what each import depended on, and what it did besides defining its module. When a
fork comes to the same import, it checks the first and repeats the second, at that very moment. So a
variable that a conftest has just set counts, and a module that a run never imports is not there.
"""
