"""Find live runs, join one, and clear away what old ones left."""
