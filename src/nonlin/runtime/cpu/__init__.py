"""Compile programs for this processor, and run them on its cores."""
