"""The files in hosted/, which pass the calls of a database without the extension to a limiter."""
