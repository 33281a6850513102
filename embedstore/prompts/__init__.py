"""From class names and templates to prototypes."""
