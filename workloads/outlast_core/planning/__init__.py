"""From a spec to a resolved job and a layout."""
