"""The local web page on which a user reviews and corrects plans, and its server."""
