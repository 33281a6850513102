"""What lies behind the browsing page: lists of images, their counts and their downloads."""
