"""Reads, writes and locks files on disks, buckets and web servers."""
