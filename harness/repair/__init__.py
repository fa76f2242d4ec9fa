"""From a diagnosis to a patch that is shown to work."""
