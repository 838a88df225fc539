"""The engine's options, their flags, and the one way to check and refuse a value."""
