"""Finds clusters and near duplicates among stored vectors."""
