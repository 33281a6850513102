"""Vector search: compressed codes find candidates, and the store's own vectors give their true scores."""
