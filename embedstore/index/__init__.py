"""INDEX: from class names and templates to prototypes, and from prototypes to answers."""
