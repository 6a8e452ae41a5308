"""The control socket, through which local clients write, wait and watch."""
