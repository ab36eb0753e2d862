"""Speech to words, with Kaldi's models: see docs/recognition.md."""
