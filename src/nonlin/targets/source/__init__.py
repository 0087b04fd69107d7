"""What the printers of source text share. Each primitive becomes one helper function, printed from its recipe."""
