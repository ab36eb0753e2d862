"""The work behind `score` and `features`: on audio, and on archives of features."""
