"""Workers read, decode and encode batches of images. They never touch the store."""
