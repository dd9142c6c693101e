"""The share of wall time that goes into useful training while ranks are killed."""
