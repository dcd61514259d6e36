"""The HTTP routes. They are private to the page in `static/`, and not a public API."""
