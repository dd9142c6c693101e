"""From a chosen checkpoint to the live state: bind it, plan who reads what, and read it."""
