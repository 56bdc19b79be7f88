"""What a workspace keeps on disk or in a database."""
