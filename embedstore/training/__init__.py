"""Trains an image-text model from images and their captions."""
