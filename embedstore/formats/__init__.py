"""What embedstore stores: the store, the index, predictions and tags."""
