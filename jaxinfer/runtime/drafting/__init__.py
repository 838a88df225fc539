"""The drafters. Each writes its guesses into the seats' tokens, past their ends, for the model to check."""
