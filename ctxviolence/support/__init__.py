"""Errors, array types, files, tables and other code that every part of the package uses."""
