"""Putting the engine into the methods of a host, or into the middle of one."""
