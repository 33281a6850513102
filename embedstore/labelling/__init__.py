"""The page on which a user confirms and corrects answers."""
