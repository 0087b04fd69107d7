"""Compile what the targets print, and launch it."""
