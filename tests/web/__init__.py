"""Guards on tables, and requests through PostgREST."""
