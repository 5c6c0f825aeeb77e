"""The fixes that the chapters end with, ready to import."""
