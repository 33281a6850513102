"""The web application: a page to browse, a page to review, and an API."""
