"""The journal: an SQLite file that holds the truth about a job. Every other file is derived from it."""
