"""Disks, buckets, locks, and the tables that users type."""
