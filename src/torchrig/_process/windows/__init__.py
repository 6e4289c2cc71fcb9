"""What Windows has in place of process groups, signals and inherited descriptors.

Only Windows imports these files.
"""
