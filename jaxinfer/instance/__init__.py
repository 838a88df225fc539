"""One loaded model behind every API. None of it is public."""
