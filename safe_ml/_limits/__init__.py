"""What the machine allows. Nothing here knows a framework."""
