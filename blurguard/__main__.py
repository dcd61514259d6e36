"""The entry point of `python -m blurguard`."""

from blurguard.cli.app import main

main()
