"""Holds one module for each public function or class. A job checks its arguments and calls the layers below."""
