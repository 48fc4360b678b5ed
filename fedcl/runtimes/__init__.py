"""Where clients run: in this process, on Ray, or at real sites."""
