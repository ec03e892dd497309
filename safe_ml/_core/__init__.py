"""What every fix stands on. Nothing here knows a particular fix."""
