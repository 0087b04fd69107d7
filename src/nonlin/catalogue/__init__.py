"""What we compute. Each activation is one short formula, with its documentation and its error bound."""
