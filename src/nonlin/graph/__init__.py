"""Expression graphs: nodes, tracing, derivatives and row passes. Knows no activation and no target."""
