"""Functions with their own stable derivatives, and the recipes that expand them into polynomials."""
