"""The stages that process one file: analyze, render, verify and export."""
