"""Compiling programs, and keeping them on disk."""
