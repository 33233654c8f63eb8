"""A dial-out worker: it runs jobs for a server, and has no database and no store."""
