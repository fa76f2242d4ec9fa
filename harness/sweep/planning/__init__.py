"""From overrides and scenario files to a checked list of runs."""
