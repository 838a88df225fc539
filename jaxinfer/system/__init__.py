"""What the rest needs of the operating system: threads, files and a command's exit."""
