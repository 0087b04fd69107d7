"""Printers from graphs to source text. None needs the device that it prints for."""
