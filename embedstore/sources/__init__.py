"""Where images come from: folders, files, manifests and containers."""
