"""From a path, a URL or a name in a zoo to files on this machine."""
