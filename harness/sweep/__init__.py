"""From overrides to run specs, and from run specs to results."""
