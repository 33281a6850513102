"""Workers turn batches of images into vectors. They never touch the store."""
