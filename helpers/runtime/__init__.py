"""What every tool needs of the operating system: files and processes."""
