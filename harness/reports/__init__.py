"""Statistics over stored runs, and their forms: tables, JSON, CSV, charts and HTML."""
