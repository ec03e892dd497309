"""Framework code that two fixes need. It lives here because no fix imports another."""
