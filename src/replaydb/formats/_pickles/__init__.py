"""Reading pickles without running their code."""
