"""EAGLE-3's training attention."""
