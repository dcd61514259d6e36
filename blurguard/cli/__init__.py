"""The command line: the only package that prints or exits.

Commands import the library inside their functions, so that `--help` loads no heavy dependency.
"""
